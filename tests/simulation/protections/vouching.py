"""Each clause of the rules for vouching."""

from django_redislock.core.epoch import EpochTracker, _Downtime

_vouch = EpochTracker.can_vouch_for
_subscription_rule, _silence_rule = EpochTracker._subscription_rule, EpochTracker._silence_rule
_replica_rule = EpochTracker._replica_rule

PROTECTIONS = {
    "vouching": (
        "two-flushes-in-one-stall",
        _vouch,
        "if not self._lease_rule(kept_until):\n        return False",
        "return True",
    ),
    "epoch-is-known": ("work-ends-as-a-flush-is-announced", _vouch, "if not new.id:", "if False:"),
    "lease-rule": (
        "flush-after-an-offer-ran-out",
        _vouch,
        "not self._lease_rule(kept_until)",
        "False",
    ),
    "nobody-can-subscribe": (
        "flush-where-nobody-can-subscribe",
        _vouch,
        "not new.announced",
        "False",
    ),
    "unbroken-subscription": (
        "long-restart",
        _vouch,
        " and subscription.open and subscription is self._learned_on",
        "",
    ),
    "same-server": ("two-flushes-without-a-subscription", _vouch, "not same_server and ", ""),
    "announcements-are-in": (
        "second-flush-that-is-announced-late",
        _subscription_rule,
        " or heard.latest < self.epoch.id",
        "",
    ),
    "missed-roll-call": (
        "two-flushes-in-one-stall",
        _subscription_rule,
        "heard.ended_earlier <= session.epoch.id",
        "True",
    ),
    "long-silence": (
        "away-while-redis-forgets-twice",
        _silence_rule,
        "unknown_until < unknown_from + SURE_FOR",
        "True",
    ),
    "seen-down": ("long-restart", _silence_rule, "if old.address", "if False and 0"),
    "down-at-that-address": (
        "knocking-at-an-address-that-was-given-up",
        _silence_rule,
        "old.address == new.address == down.address and",
        "",
    ),
    "down-from-the-start": (
        "waking-in-a-second-outage",
        _silence_rule,
        " and down.since < unknown_from + SURE_FOR",
        "",
    ),
    "down-without-a-gap": (
        "waking-in-a-second-outage",
        _Downtime.extend,
        " or now - self.until >= SURE_FOR",
        "",
    ),
    "records-taken-over": (
        "failover-in-a-stall-that-nobody-notices",
        _silence_rule,
        "0 < new.previous <= old.id",
        "False",
    ),
    "some-records": (
        "another-primary-in-between",
        _silence_rule,
        "0 < new.previous",
        "new.previous",
    ),
    "no-later-records": (
        "another-primary-in-between",
        _silence_rule,
        "new.previous <= old.id",
        "new.previous",
    ),
    "running-all-along": (
        "old-snapshot-after-others-have-come",
        _silence_rule,
        "new.server_started",
        "-math.inf",
    ),
    "replica-rule": (
        "flush-that-the-next-primary-missed",
        _silence_rule,
        " and self._replica_rule(session)",
        "",
    ),
    "old-primary-seen-down": (
        "failover-long-after-a-crash",
        _replica_rule,
        "if down.address",
        "if False and 0",
    ),
}
