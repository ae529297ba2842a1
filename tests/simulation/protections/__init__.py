"""The protections, each as an edit that takes it out. The simulation must notice every one."""

import contextlib
import functools
import inspect
import sys
import textwrap
from unittest import mock

from django_redislock.redis_client.script import by_sha

from . import core, presence, queue, scripts, servers, vouching

# For each: the plot that soon shows its absence, or None if chance does, where it is, its text,
# and what takes its place.
PROTECTIONS = {
    name: protection
    for module in (core, presence, queue, scripts, servers, vouching)
    for name, protection in module.PROTECTIONS.items()
}
# Where a search from 1 would be long: a seed that shows its absence. A search goes on from there.
FIRST_SEEDS = {
    "stale-reply": 7,
    "repeated-unlock": 17,
    "both-verdicts": 79,
    "release-in-doubt": 7,
    "grant-counts-from-request": 18,
    "renewal-counts-from-request": 7,
    "answer-again": 10,
    "rejoin-before-asking": 10,
    "renew-before-asking": 21,
    "put-back-carried": 7,
    "tombstone-left": 17,
    "tombstone-revoked": 34,
    "fence-from-clock": 15,
    "pause-without-info": 13,
    "look-up": 17,
    "look-up-is-fresh": 7,
    "going-on-alone": 15,
    "busy-is-no-refusal": 25,
    "lease-rule": 12,
    "missed-roll-call": 25,
    "long-silence": 8,
    "some-records": 10,
}


@contextlib.contextmanager
def without(protection):
    with contextlib.ExitStack() as stack:
        if protection:
            _, where, old, new = PROTECTIONS[protection]
            edits = _in_function(where, old, new) if where else _in_lua(old.encode(), new.encode())
            assert edits, f"{protection} no longer matches the code"
            for edit in edits:
                stack.enter_context(edit)
        yield


def _in_lua(old, new):
    scripts = [script for script in by_sha.values() if old in script.source]
    return [mock.patch.object(one, "source", one.source.replace(old, new)) for one in scripts]


def _in_function(function, old, new):
    module, source = sys.modules[function.__module__], textwrap.dedent(inspect.getsource(function))
    made = {}
    exec("from __future__ import annotations\n" + source.replace(old, new), vars(module), made)
    *classes, name = function.__qualname__.split(".")
    owner = functools.reduce(getattr, classes, module)
    return [mock.patch.object(owner, name, made[name])] * (old in source)
