"""Asking a holder's process for its stack, and answering.

The request goes to the process's channel as `stack <ticket> <nonce>`. It only names a ticket,
and the answer can go nowhere but to the channel `stack <nonce>` beside it.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Callable

from ...contract.stacks import Stack, stack_of
from ...exceptions import LockUnavailable
from ...redis_client.server import Server
from ...redis_client.subscriber import Subscriber
from ...utils.clock import monotonic
from ...utils.text import to_bytes
from ...utils.threads import call_soon

STACK_REQUEST = b"stack "
_REQUEST = re.compile(STACK_REQUEST + rb"([0-9a-f-]{1,100}) ([0-9a-f]{32})")

# From a ticket's id to a weak reference to its runner, or to None if there is no such ticket.
FindRunner = Callable[[str], Callable[[], object] | None]


def ask_for_stack(server: Server, key_prefix: str, holder_id: str, timeout: float) -> Stack:
    give_up_at = monotonic() + timeout
    channels = server.channels(key_prefix)
    nonce = secrets.token_hex(16).encode()
    process = to_bytes(holder_id.partition("-")[0])
    with contextlib.closing(server.connect()) as connection:
        subscriber = Subscriber(connection, channels + STACK_REQUEST + nonce)
        request = b"%b%b %b" % (STACK_REQUEST, to_bytes(holder_id), nonce)
        listeners = server.command("PUBLISH", channels + process, request)
        if not listeners:
            return Stack("gone")
        while (left := give_up_at - monotonic()) > 0:
            if text := subscriber.read(left):
                return Stack.from_json(json.loads(text))
    return Stack("silent")


def answer_stack_request(
    server: Server, channels: bytes, find_runner: FindRunner, text: bytes
) -> None:
    """On another thread, so that the listener misses no offer meanwhile."""
    request = _REQUEST.fullmatch(text)
    if not request:
        return
    ticket_id, nonce = request.groups()

    def answer() -> None:
        runner = find_runner(ticket_id.decode())
        stack = stack_of(runner()) if runner else Stack("released")
        with contextlib.suppress(LockUnavailable):
            channel = channels + STACK_REQUEST + nonce
            server.command("PUBLISH", channel, json.dumps(stack.as_json()))

    with contextlib.suppress(RuntimeError):  # no thread to be had
        call_soon(answer)
