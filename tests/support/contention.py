"""Processes that fight over one lock, and a check of what they did."""

import itertools
import time

from django_redislock import distributed_lock


def contend(parent, options):
    """Take the lock over and over until told to stop. Any error fails the test."""
    turns = []
    while not parent.poll():
        with distributed_lock(**{"wait": 30, **options}) as lease:
            entered = time.monotonic()
            time.sleep(0.002)
            turns.append((entered, time.monotonic(), lease.fence))
        if len(turns) == 1:
            parent.send("started")
    return turns


class Contention:
    def __init__(self, spawn, *options):
        self._children = [spawn(contend, each) for each in options]
        for child in self._children:
            child.recv()

    def finish(self):
        """Each child's turns, as (entered, left, fence)."""
        for child in self._children:
            child.send()
        return [child.recv() for child in self._children]


def assert_one_at_a_time(*turns_of_children):
    turns = sorted(itertools.chain(*turns_of_children))
    for (_, left, fence), (entered, _, next_fence) in itertools.pairwise(turns):
        assert left <= entered, "two holders overlapped"
        assert fence < next_fence, "the fence did not rise"
    return turns
