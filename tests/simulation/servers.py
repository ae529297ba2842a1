"""Redis servers that run the product's own Lua, and replicate, forget and restart."""

import functools
import importlib.util
from pathlib import Path

from django_redislock.backends.redis import scripts
from django_redislock.redis_client import errors
from django_redislock.redis_client.script import by_sha

from .checks.order import Order

ADDRESS = "redis"
REGISTRY = b"lock:"
EVERYONE = b"lock:0:all"  # the channel
LUAS = ("lua51", "lua54", "luajit21")
# LuaJIT speaks Redis's Lua 5.1, and takes two fifths off a run. Not every system has it.
QUICKEST_LUA = "luajit21" if importlib.util.find_spec("lupa.luajit21") else "lua51"
_REPLICA_TIMEOUT = 60
_UNIX_TIME = 1_800_000_000


class ReadOnly(Exception):
    pass


def refusal(text, command):
    return errors.sort(errors.from_reply(text), ADDRESS, command)


@functools.cache
def interpreter(version):
    lua = importlib.import_module(f"lupa.{version}").LuaRuntime(encoding=None)
    store = lua.execute(Path(__file__).with_name("store.lua").read_bytes())
    return lua, store[b"run"], store[b"peek"], store[b"copy"], functools.cache(store[b"compile"])


def _from_lua(value):
    if type(value) in (bytes, int):
        return value
    if hasattr(value, "values"):
        return [_from_lua(item) for item in value.values()]
    return int(value) if isinstance(value, float) else value


class Node:
    """One run of a server process."""

    def __init__(self, world, *, age=0.0, keys=None, may_evict=False, address=None):
        self.world, self.clockwork, chance = world, world.clockwork, world.chance
        self.name = f"server{next(world.node_numbers)}"
        # Without Sentinel, the one address moves to whichever server is the primary.
        self.address = address or (self.name if world.sentinel else ADDRESS)
        self._lua, self._run, self._peek, self._copy, self._compile = interpreter(world.lua)
        self.started = self.primary_since = self.clockwork.now - age
        self.running, self.promoted, self.superseded, self.may_evict = True, False, False, may_evict
        self.replica, self.replica_since, self.lagging = None, 0.0, False
        self.failing_over = False
        self._offset_written = self._offset_acknowledged = 1
        self.connections, self.subscribers = {}, {}
        self.stalled_until = self.busy_until = self.lagging_since = 0.0
        self._order = Order(self)
        self._is_new = self._forgot = hasattr(world, "primary")  # until its next script
        self._rate, self._offset = 1 + chance.uniform(-0.002, 0.002), chance.uniform(-0.1, 0.1)
        info = {
            b"stats": b"\nevicted_keys:0",
            b"memory": b"\nmaxmemory:%d\nmaxmemory_policy:allkeys-lru" % may_evict,
        }
        refuses = dict.fromkeys(world.refused, True)
        self.state = self._lua.table_from(
            {b"keys": {}, b"listeners": {}, b"info": info, b"refuses": refuses}, recursive=True
        )
        if keys:
            self.load(keys)

    def time_us(self, at=None):
        at = self.clockwork.now if at is None else at
        return int((_UNIX_TIME + self._offset + at * self._rate) * 1e6)

    # Data.

    def snapshot(self):
        return self._copy(self.state[b"keys"])

    def load(self, keys):
        self.state[b"keys"] = self._copy(keys)

    def roll_back(self, keys):
        self.load(keys)
        self._offset_written += 1
        self._forget()

    def flush(self):
        self.roll_back(self._lua.table())
        self.world.safety.saw_forgetting()

    def delete(self, key):
        self.state[b"keys"][key] = None
        self._offset_written += 1
        if key == REGISTRY:
            self._forget()
            self.world.safety.saw_forgetting()

    def _forget(self):
        self._forgot = True
        self._order.forget()

    def value_of(self, name):
        value = self._peek(self.state, self.time_us(), REGISTRY + name.encode())
        return value and value.decode()

    def has_ticket(self, id_):
        return bool(self._peek(self.state, 0, REGISTRY, b"ticket " + id_.encode()))

    def is_calling_the_roll(self):
        return bool(self._peek(self.state, 0, REGISTRY, b"roll"))

    def live_tickets(self, in_seconds=0.0):
        """The state of each ticket that has not expired by then, by id."""
        registry, now = self.state[b"keys"][REGISTRY], self.time_us() / 1000 + in_seconds * 1000
        return {
            field.decode().split()[1]: record.split()[0].decode()
            for field, record in (sorted(registry[b"fields"].items()) if registry else ())
            if field.startswith(b"ticket ") and int(record.split()[2]) >= now
        }

    def become_replica(self):
        self.state[b"replica"], self.replica = True, None

    def promote(self):
        self.state[b"replica"], self.promoted = False, True
        self.primary_since, self._is_new = self.clockwork.now, True
        self._forget()

    def lag(self):
        """Its replica gets no more, and still counts as online."""
        if not self.lagging:
            self.lagging, self.lagging_since = True, self.clockwork.now

    def replicate(self):
        """Returns whether the replica has everything now."""
        if linked := bool(self.running and self.replica and not self.lagging):
            if self._offset_acknowledged < self._offset_written:
                self.replica.load(self.state[b"keys"])
            self._offset_acknowledged = self._offset_written
        return linked

    def attach(self, replica):
        replica.become_replica()
        replica.superseded = replica.lagging = replica.failing_over = False
        self.replica, self.replica_since = replica, self.clockwork.now
        self._offset_written += 1
        self.replicate()

    def lists_replica(self):
        return bool(self.replica) and self._replica_silent_for() < _REPLICA_TIMEOUT

    def _replica_silent_for(self):
        return self.clockwork.now - self.lagging_since if self.lagging else 0

    def wait(self, command):
        if self.world.proxied and not self.world.placeholder:
            return refusal("ERR unknown command 'WAIT'", command)
        return int(self.replicate())

    def stop(self):
        self.running = False
        for connection in list(self.connections):
            connection.reset()

    # Commands.

    def execute(self, command):
        name = command[0]
        if name == b"EVALSHA":
            return self._evaluate(command)
        if name in self.world.refused:
            return refusal("NOPERM no permission", command)
        if name == b"TIME":
            return list(divmod(self.time_us(), 10**6))
        if name == b"PUBSUB":
            return [command[2], len(self.subscribers.get(command[2], ()))]
        assert name == b"INFO", command
        if command[1] == b"server":
            uptime = self.time_us() // 10**6 - self.time_us(self.started) // 10**6
            text = (
                f"run_id:{self.name}\nserver_time_usec:{self.time_us()}\nuptime_in_seconds:{uptime}"
            )
        else:
            text = self._describe_replication()
        return text.encode()

    def _describe_replication(self):
        lag, acknowledged = int(self._replica_silent_for()), self._offset_acknowledged
        replica = f"ip=replica,port=6379,state=online,offset={acknowledged},lag={lag}"
        count, written = int(self.lists_replica()), self._offset_written
        if self.world.placeholder:
            replica, count, written = "ip=0.0.0.0,port=0,state=online,offset=0", 1, 0
        return (
            f"role:{'slave' if self.state[b'replica'] else 'master'}\n"
            f"connected_slaves:{count}\nslave0:{replica}\n"
            f"master_repl_offset:{written}\nsecond_repl_offset:{1 if self.promoted else -1}"
        )

    def _evaluate(self, command):
        script = by_sha[command[1]]
        self._offset_written += 1
        ok, result, *events = self._run(
            self._compile(script.source), self.state, self.time_us(), int(command[2]), *command[3:]
        )
        if not ok and result == b"READONLY":
            raise ReadOnly
        assert ok, f"a script failed: {result!r}"
        if self._forgot and script not in (scripts.FORCE_UNLOCK, scripts.INSPECT):
            self.world.progress.saw_first_script(self, self._is_new)
            self._forgot = self._is_new = False
        if events:
            changes = []
            for channel, text in zip(events[::2], events[1::2], strict=True):
                if channel:
                    self._publish(channel, text)
                else:
                    changes.append(text.decode().split())
            brings_holders = script is scripts.RENEW or b" proof-" in b"".join(command)
            self._order.saw(sorted(changes), brings_holders)
        reply = _from_lua(result)
        if script is scripts.UNLOCK:  # an offer to the caller's own process is in the reply
            text = reply[1] if isinstance(reply, list) else reply
            for offer in text.split(b"\n")[1:] if isinstance(text, bytes) else ():
                self.world.progress.saw_offer(self, offer.split()[1].decode())
        return reply

    def _publish(self, channel, text):
        world, (kind, subject, *_) = self.world, text.split()
        if kind == b"offer":
            world.progress.saw_offer(self, subject.decode())
        elif kind == b"lost":
            world.safety.saw_revocation(subject.decode())
        elif kind == b"roll" and subject != b"0":
            world.safety.saw_roll_call(self, subject)
        elif kind == b"open":
            world.safety.saw_end_of_roll_call(self)
        # A replica passes messages on to its own subscribers, who aren't counted here.
        for node in filter(None, [self, not self.lagging and self.replica]):
            for connection in node.subscribers.get(channel, ()):
                connection.push(text)

    def subscribe(self, connection, channels, on):
        for channel in channels:
            subscribers = self.subscribers.setdefault(channel, {})
            if on:
                subscribers[connection] = None
            else:
                subscribers.pop(connection, None)
            self.state[b"listeners"][channel] = len(subscribers) or None
        if not on and EVERYONE in channels:
            self.world.safety.saw_unsubscription(self, connection.host)

    def listeners(self):
        return {connection.host for connection in self.subscribers.get(EVERYONE, ())}
