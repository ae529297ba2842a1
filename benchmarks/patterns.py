"""How production takes locks: now and then, once, with a replica, and beside `cache.clear()`."""

import time

from tests.support.deployments import FAST_SYNC, start_replica, start_with_tls
from tests.support.servers import RedisServer

from . import interfaces as rows
from . import jobs
from .contenders import CACHE_LOCK, OURS

PAIR = (OURS, CACHE_LOCK)
FAR = 0.010  # each way
NEAR = 0.0005
NOW_AND_THEN = "A lock every 1.5 s, 20 ms from Redis, ms"
FIRST_LOCK = "A new process's first lock, 20 ms from Redis, ms"


def _port_with_delay(bench, port, delay):
    return bench.start(jobs.delay_traffic, port, delay).recv()


def _starter(bench):
    return lambda *config: bench.stack.enter_context(RedisServer(*config))


def now_and_then(bench):
    bench.url = f"redis://127.0.0.1:{_port_with_delay(bench, bench.server.port, FAR)}/0"
    measures = {
        NOW_AND_THEN: jobs.take_and_free,
        "The same in an async task, ms": jobs.take_and_free_on_loop,
    }
    children = {
        (measure, name): bench.start(job, name)
        for measure, job in measures.items()
        for name in PAIR
    }
    for round_ in range(3 * bench.rounds + 1):
        for (measure, name), child in children.items():
            next_at = time.monotonic() + 1.5 / len(children)
            cost = child.ask(1)
            if round_:  # the first connects
                yield measure, name, cost / 1000
            time.sleep(max(next_at - time.monotonic(), 0))


def first_lock(bench):
    secure, tls_port, certificate = start_with_tls(_starter(bench), bench.server.folder)
    secure.grown_up().client.acl_setuser(
        "app", enabled=True, passwords="+secret", keys=["*"], channels=["*"], categories=["+@all"]
    )
    plain = _port_with_delay(bench, bench.server.port, FAR)
    tls = _port_with_delay(bench, tls_port, FAR)
    urls = {
        FIRST_LOCK: f"redis://127.0.0.1:{plain}/0",
        "The same with TLS, a password and database 1, ms": (
            f"rediss://app:secret@127.0.0.1:{tls}/1?ssl_ca_certs={certificate}"
        ),
    }
    for measure, bench.url in urls.items():
        for round_ in range(3 * bench.rounds + 1):
            for name in PAIR:
                child = bench.start(jobs.take_first_lock, name)
                cost = child.recv()
                child.process.join()
                if round_:  # the first loads the scripts
                    yield measure, name, cost / 1000


def replicated(bench, turns=50):
    """We wait for the replica, and redis-py's lock does not."""
    primary = _starter(bench)(FAST_SYNC)
    behind_a_delay = _port_with_delay(bench, primary.port, NEAR)
    start_replica(_starter(bench), primary, port=behind_a_delay)
    bench.url = f"redis://127.0.0.1:{_port_with_delay(bench, primary.grown_up().port, NEAR)}/0"
    children = {name: bench.start(rows.time_rows, name) for name in PAIR}
    for title in ("with", "Inside a transaction"):
        for round_ in range(3 * bench.rounds + 1):
            for name, child in children.items():
                cost = child.ask((title, turns))
                if round_:
                    yield f"{title}, 1 ms from Redis and its replica, ms", name, cost / 1000


def flushed(bench, seconds=1.5):
    children = {name: bench.start(jobs.clear_the_cache_in_jobs, name) for name in PAIR}
    for round_ in range(3 * bench.rounds + 1):
        for name, child in children.items():
            cost = child.ask(20)
            if round_:
                yield "20 locked jobs that each clear the cache, ms", name, 20 * cost / 1000

    team = [bench.start(jobs.contend, OURS) for _ in range(4)]

    def grants(between):
        start = time.monotonic() + 0.05
        for child in team:
            child.send((start, start + seconds))
        while time.monotonic() < start + seconds:
            between()
            time.sleep(0.1)
        return sum(child.recv()[1] for child in team)

    grants(lambda: None)
    for _ in range(bench.rounds):
        share = grants(bench.server.client.flushall) / grants(lambda: None)
        yield "A contended lock's grants under ten flushes a second, against none", OURS, share


ALL = (now_and_then, first_lock, replicated, flushed)
