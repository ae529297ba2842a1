"""The "Locks" page. For another site: `site.register(Lock, LockAdmin)`."""

from django.contrib.admin import site

from ..models import Lock
from .options import LockAdmin

__all__ = ["Lock", "LockAdmin"]

site.register(Lock, LockAdmin)
