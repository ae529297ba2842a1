from .backend import RedisBackend

__all__ = ["RedisBackend"]
