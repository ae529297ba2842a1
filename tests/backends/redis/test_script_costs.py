"""The scripts' short cuts change nothing but the cost, and a crowd makes no script long."""

import pytest

from django_redislock.backends.redis import scripts

from ...support.locks import calls
from ...support.scripts import Scripts, intent_text

NO_FAST_PATHS = ((b"local function short_cut()", b"local function short_cut() do return end"),)
READERS = 10_000
MOST_COMMANDS = 1000  # in one script


@pytest.fixture(scope="module")
def client(nursery):
    with nursery.take() as server:
        yield server.client


def stored(client):
    """Each key with the second in which it expires, and the registry."""
    now = client.time()
    keys = {
        key: (client.get(key), round(now[0] + now[1] / 1e6 + client.pttl(key) / 1000))
        for key in client.keys("lock:?*")
    }
    registry = client.hgetall("lock:")
    registry.pop(b"touched", None)  # the fence has the same time
    return keys, registry


def commands_run(client):
    return sum(one["calls"] for one in client.info("commandstats").values())


@pytest.mark.parametrize("names", ["a", "abc"], ids=["one key", "several keys"])
@pytest.mark.parametrize("mode", ["exclusive", "shared", "2"])
@pytest.mark.parametrize("how", ["try", "queue"])
def test_the_fast_paths_store_what_the_general_paths_do(client, how, mode, names):
    def take_and_free(edits):
        # To tell the paths apart, the general one is made to send a command of its own.
        marked = (b"local REGISTRY = KEYS[1]", b"local REGISTRY = KEYS[1] redis.call('ECHO', '')")
        lua, steps, general = Scripts(client, (marked, *edits)), [], []

        def step(script, names, *args):
            client.config_resetstat()
            reply = lua.run(script, names, *args)
            general.append(calls(client, "echo"))
            steps.append((reply, stored(client)))
            return reply

        lua.run(scripts.ACQUIRE, ["other"], "try", intent_text("p-other"))  # ends the roll call
        for turn in range(2):  # in one microsecond, so the second fence follows the first
            ids = [f"p-{name}{turn}" for name in names]
            fence = step(scripts.ACQUIRE, names, how, *[intent_text(id_, mode=mode) for id_ in ids])
            if mode == "exclusive":
                assert step(scripts.ACQUIRE, "a", "try", intent_text("p-late")).startswith(b"busy ")
                lua.seconds += turn
                renewal = intent_text(ids[0], "holding", fence=fence)
                assert step(scripts.RENEW, "a", f"{fence} 0", renewal) == b"1"
            step(scripts.UNLOCK, names, *ids)
        return steps, set(general)

    (fast, fast_paths), (general, general_paths) = take_and_free(()), take_and_free(NO_FAST_PATHS)
    assert (fast_paths, general_paths) == ({0}, {1})
    assert fast == general
    assert len(fast[0][1][0]) == len(names) + 1


class Crowd(Scripts):
    """Ten thousand readers of "a", who hold it or wait behind the writer "p-writer"."""

    _saved = {}

    def __init__(self, client, waiting=False):
        super().__init__(client)
        self.ids = [f"p-{n}" for n in range(READERS)]
        if waiting not in self._saved:
            if waiting:
                self.run(scripts.ACQUIRE, "a", "try", intent_text("p-writer"))
            pipe = client.pipeline(transaction=False)
            for id_ in self.ids:
                self.run(
                    scripts.ACQUIRE, "a", "queue", intent_text(id_, mode="shared"), client=pipe
                )
            pipe.execute()
            self._saved[waiting] = {key: client.dump(key) for key in client.keys("*")}
        for key, value in self._saved[waiting].items():
            client.restore(key, 0, value, replace=True)

    def bounded(self, script, *args):
        self.client.config_resetstat()
        reply = self.run(script, "a", *args)
        assert commands_run(self.client) < MOST_COMMANDS
        return reply

    def holders(self):
        return int((self.client.hget("lock:", "lock lock:a") or b"- - - 0").split()[3])

    def write(self):
        """Ask as a writer, for as long as the script says that ended tickets are left."""
        for _ in range(READERS // 100):
            if (reply := self.bounded(scripts.ACQUIRE, "queue", intent_text("p-new"))) != b"again":
                break
        return reply


FIRST_TO_COME = {
    "writer": lambda crowd: crowd.bounded(scripts.ACQUIRE, "queue", intent_text("p-new")),
    "renewal": lambda crowd: crowd.bounded(
        scripts.RENEW, "0 0", intent_text("p-9", "holding", "shared", 2**52)
    ),
    "release": lambda crowd: crowd.bounded(scripts.UNLOCK, "p-9"),
    "listing": lambda crowd: crowd.bounded(scripts.INSPECT),
    "forced release": lambda crowd: crowd.bounded(scripts.FORCE_UNLOCK, "p-9"),
}


@pytest.mark.parametrize("first", FIRST_TO_COME)
@pytest.mark.parametrize("ending", ["deleted by hand", "expired"])
def test_a_crowd_that_has_ended_is_cleared_in_short_steps(client, ending, first):
    crowd = Crowd(client)
    client.delete("lock:a")
    crowd.seconds += 10 * (ending == "expired")
    FIRST_TO_COME[first](crowd)
    if first == "writer":
        assert isinstance(crowd.write(), int)
        assert crowd.holders() == 1


def test_the_last_of_a_crowd_is_released_by_force_in_one_short_step(client):
    crowd = Crowd(client)
    assert crowd.bounded(scripts.FORCE_UNLOCK, crowd.ids[-1]) == 1
    assert crowd.holders() == READERS - 1


def test_a_writer_waits_for_a_crowd_in_short_steps(client):
    crowd = Crowd(client)
    assert crowd.write() == b"queued"
    assert crowd.bounded(scripts.RENEW, "0 0", intent_text("p-new")) == b"1"
    assert crowd.bounded(scripts.UNLOCK, crowd.ids[-1]) == 1
    assert crowd.holders() == READERS - 1


@pytest.mark.slow
def test_a_crowd_that_waited_for_a_writer_is_admitted_in_short_steps(client):
    crowd = Crowd(client, waiting=True)
    crowd.bounded(scripts.UNLOCK, "p-writer")
    for _ in range(READERS // 100):
        if crowd.holders() < READERS:
            crowd.bounded(scripts.RENEW, "0 0", intent_text(crowd.ids[-1], mode="shared"))
    assert crowd.holders() == READERS


def test_a_writer_is_put_back_over_a_snapshot_of_a_crowd_in_short_steps(client):
    crowd = Crowd(client)
    crowd.server = "restarted"
    crowd.begin_epoch()
    writer = intent_text("p-new", "holding", fence=2**52, restore=True)
    verdicts = [crowd.bounded(scripts.RENEW, "0 0", writer) for _ in range(READERS // 100)]
    assert b"".join(verdicts).lstrip(b"a").strip(b"1") == b""
    assert crowd.holders() == 1
    assert client.get("lock:a") == b"p-new"
