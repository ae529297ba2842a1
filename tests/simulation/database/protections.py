"""The protections, each as an edit that takes it out. The simulation must notice every one."""

import contextlib

from django_redislock.backends.database.exchange import Exchange
from django_redislock.backends.database.link import Link
from django_redislock.backends.database.poller import Poller
from django_redislock.backends.database.rules import Lock
from django_redislock.backends.database.stored import StoredLock
from django_redislock.backends.database.table import Table

from ..protections import _in_function

# For each: the plot that soon shows its absence, where it is, its text, and what takes its place.
PROTECTIONS = {
    "grace": ("hidden_failover", Table._begin_epoch, "int(GRACE * SECOND)", "0"),
    "grace-without-an-epoch-row": (
        "standby_has_nothing",
        Table._begin_epoch,
        "self._in_tests and not",
        "not",
    ),
    "short-cut-waits-for-the-grace": (
        "hidden_failover",
        Table._take_statement,
        "is_open=True",
        "is_open=False",
    ),
    "writes-check-the-server": (
        "hidden_failover",
        Table._in_epoch,
        "AND server = {self._access.server}",
        "",
    ),
    "short-cut-keeps-the-line": (
        "crowd",
        Table._take_statement,
        "NOT EXISTS ({waiters})",
        "EXISTS ({waiters}) IS NOT NULL",
    ),
    "holders-come-back": (
        "hidden_failover",
        Lock._put_back,
        "ticket or self.is_recovering",
        "ticket",
    ),
    "only-in-the-grace": (
        "away_and_forgotten",
        Lock._put_back,
        "ticket or self.is_recovering",
        "1",
    ),
    "release-only-in-the-grace": ("ends_while_away", Lock.unlock, "self.is_recovering and ", ""),
    "released-locks-stay-free": (
        "release_is_lost",
        StoredLock._load,
        "not in (0, self._epoch_id)",
        "< 0",
    ),
    "a-grant-drops-the-unconfirmed": (
        "away_and_remembered",
        Lock._make_holder,
        "self.unconfirmed.clear()",
        "pass",
    ),
    "used-token-gives-way": (
        "adoption_is_lost",
        Lock._gives_way,
        "not is_at_work",
        "not ticket.proof",
    ),
    "a-loser-joins-the-line": (
        "far_asker",
        Exchange._try,
        "lock in changed if lock in beaten",
        "lock in ()",
    ),
    "readers-bring-others-along": ("far_asker", Lock._offer, "expires = min(", "return; ("),
    "renewal-is-an-edit": ("far_reader", Exchange._settle, "may_edit=True", "may_edit=False"),
    "tombstone-is-an-edit": (
        "far_reader_gets_no_reply",
        StoredLock._add_tombstone,
        "not self.written_at",
        "True",
    ),
    "an-outage-is-accounted-for": ("long_outage", Link.exchange, "isinstance(error, Down)", "0"),
    "poller-waits-for-recovery": (
        "hidden_failover",
        Poller._look_at_holders,
        "epoch_id == table.epoch.id and ",
        "",
    ),
}


@contextlib.contextmanager
def without(protection):
    with contextlib.ExitStack() as stack:
        if protection:
            edits = _in_function(*PROTECTIONS[protection][1:])
            assert edits, f"{protection} no longer matches the code"
            stack.enter_context(*edits)
        yield
