"""Keeping what one test leaves behind, above all one that fails, away from the next."""

from django_redislock.backends import retire_backends
from django_redislock.core import process
from django_redislock.utils import threads


def silence_what_is_left():
    """Else a leftover lock is put back on a shared server, or is logged as lost in a later test."""
    retire_backends()
    for keeper in process._keepers:
        if keeper.stopped:
            continue
        for ticket in list(keeper.table.tickets.values()):
            if hold := ticket.owner():
                hold.lose()
        keeper.stopped = True
        keeper.wake()
    threads.finish_calls(seconds=1)
