"""The Lua scripts on a real server, called by hand and with a clock that the test moves."""

import functools

from django_redislock.backends.redis import protocol, scripts
from django_redislock.contract.messages import Shard

TTL_MS = 3000
ABOUT = '["host",1,"label",null,true]'
START_SECONDS = 4_000_000_000  # so far ahead that Redis itself expires nothing


def intent_text(
    id_, state="waiting", mode="exclusive", fence=0, restore=False, lease=TTL_MS, about=ABOUT
):
    return f"{id_} {state} {mode} {lease} 1 {fence} 0 {restore:d} {about}"


class Scripts:
    process = "p"  # that calls

    def __init__(self, client, edits=()):
        """It flushes the server. `edits` are pairs of a text in the scripts and its substitute."""
        self.client, self.seconds, self.epoch, self.server = client, START_SECONDS, 0, "server"
        self.edits, self.expiries = edits, []
        client.flushall()
        self.begin_epoch()
        self.seconds += 3

    def begin_epoch(self):
        self.epoch = int(self.run(scripts.RENEW, [], "0 0").split()[1])

    def rest(self, name, id_, seconds, mode="exclusive", about=ABOUT):
        """Take a lock and let it rest, as `min_hold` and a hand-over do."""
        fence = self.run(scripts.ACQUIRE, [name], "try", intent_text(id_, mode=mode))
        resting = intent_text(id_, "resting", mode, fence, lease=seconds * 1000, about=about)
        assert self.run(scripts.RENEW, [name], "0 0", resting) == b"1"

    def fields(self, kind):
        """The registry's fields of one kind, such as "ticket", without that word."""
        found = self.client.hscan_iter("lock:", f"{kind} *", count=1000)
        return {field.decode().split(" ", 1)[1]: value.decode() for field, value in found}

    def run(self, script, names, *args, client=None):
        keys = ["lock:", *(f"lock:{name}" for name in names)]
        args = [
            f"{self.epoch} {self.server}",
            f"0 0 0 {self.process} channel:",
            *args,
            self.seconds,
        ]
        sha = _load(self.client, script, self.edits)
        result = (client or self.client).evalsha(sha, len(keys), *keys, *args)
        return protocol.report_expiries(result, Shard(b"lock:"), self._saw_expiry)

    def _saw_expiry(self, name, holder):
        self.expiries.append((name, holder.id))


@functools.lru_cache(32)
def _load(client, script, edits):
    source = script.source
    for old, new in [(b"redis.call('TIME')", b"{SECONDS, 0}"), *edits]:
        source = source.replace(old, new)
    return client.script_load(b"local SECONDS = table.remove(ARGV) " + source)
