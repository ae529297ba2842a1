"""The processes of one workload, and the server that they use."""

import contextlib

from tests.support.children import Child
from tests.support.servers import cache_settings


class Bench:
    def __init__(self, stack, server, rounds):
        self.stack, self.server, self.rounds, self.url = stack, server, rounds, server.url
        self.options = {}  # of the cache

    def start(self, job, *args):
        # The peers need a connection for each waiter, and no timeout while they block.
        pool = {"max_connections": 2000, "socket_timeout": None}
        caches = cache_settings(self.url, CONNECTION_POOL_KWARGS=pool, **self.options)
        child = Child(job, *args, CACHES=caches, REDISLOCK={})
        self.stack.callback(child.kill)
        return child

    def run(self, job, *args):
        with self.alone() as bench:
            return bench.start(job, *args).recv(300)

    @contextlib.contextmanager
    def alone(self):
        """Leaves no process and no key behind."""
        with contextlib.ExitStack() as stack:
            bench = Bench(stack, self.server, self.rounds)
            bench.url, bench.options = self.url, self.options
            yield bench
        self.server.client.flushall()
