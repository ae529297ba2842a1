"""Passing a lease to another process, with a token that any message can carry."""

from __future__ import annotations

import hashlib
import secrets
from typing import NamedTuple

from django.core import signing

from ..exceptions import LockLost
from ..names import Names
from ..utils.clock import monotonic
from .options import Options
from .state import LeaseState

_FORMAT = 1
_OPTIONS = ("ttl", "max_hold", "until_commit", "using", "on_lost", "fenced", "stuck_after")
# Only a checksum, so that the processes need not share SECRET_KEY. What makes a token
# unforgeable is its random part, whose hash Redis keeps.
_SIGNER = signing.Signer(key="django_redislock", salt="hand-over", fallback_keys=[])


class HandOver(NamedTuple):
    names: Names  # as they are stored, with their namespace
    ids: list[str]
    options: Options
    key: str
    proof: str

    @property
    def adopts(self) -> list[tuple[str, str]]:
        return [(id_, self.proof) for id_ in self.ids]


def write_token(state: LeaseState, within: float) -> str:
    """The resumed lease has the sender's options, and what is left of its `min_hold`."""
    holds = state.holds
    options = state.options
    fields = {
        "format": _FORMAT,
        "secret": secrets.token_urlsafe(16),
        "names": [hold.name for hold in holds],
        "ids": [hold.ticket.id for hold in holds],
        "key": holds[0].ticket.terms.key,
        "mode": holds[0].ticket.terms.mode,
        "within": within,
        "min_hold": max(holds[0].ticket.granted_at + state.min_hold - monotonic(), 0),
        "replica_reads": options.replica_reads,
        **{name: getattr(options, name) for name in _OPTIONS},
    }
    return _SIGNER.sign_object(fields, compress=len(holds) > 1)  # slower than a round trip


def proof_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()[:32]


def read_token(token: object) -> HandOver:
    try:
        if not isinstance(token, str):
            raise TypeError(f"it is a {type(token).__name__}, not text")
        fields = _SIGNER.unsign_object(token)
        if fields["format"] != _FORMAT:
            raise ValueError("a later release has made it")
        options = Options(
            wait=fields["within"],  # for the sender's transaction
            on_busy="raise",
            min_hold=fields["min_hold"],
            mode=fields["mode"],
            replica_reads=fields.get("replica_reads", False),  # earlier tokens lack it
            **{name: fields[name] for name in _OPTIONS},
        )
        return HandOver(
            names=tuple(fields["names"]),
            ids=fields["ids"],
            options=options,
            key=fields["key"],
            proof=proof_of(token),
        )
    except (signing.BadSignature, LookupError, TypeError, ValueError) as error:
        reason = "it has been changed" if isinstance(error, signing.BadSignature) else error
        raise LockLost(f"This is not a token that hand_over() gave: {reason}.") from None
