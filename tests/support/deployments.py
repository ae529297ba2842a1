"""Sentinel and Cluster, made of `RedisServer`s."""

import contextlib
import shutil
import socket
import subprocess

from redis.crc import key_slot

from .servers import free_port, require
from .waiting import wait_until

FAST_SYNC = "repl-diskless-sync-delay 0"


def start_with_tls(start_redis, folder):
    """Returns the server, its port for TLS, and the certificate to trust."""
    key, certificate, port = folder / "key.pem", folder / "cert.pem", free_port()
    openssl = require(shutil.which("openssl"), "openssl")
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [openssl, *command.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    files = f"tls-cert-file {certificate}", f"tls-key-file {key}"
    return start_redis(f"tls-port {port}", *files, "tls-auth-clients no"), port, certificate


def start_replica(start_redis, primary, port=None):
    """`port` is that of a proxy before the primary."""
    replica = start_redis(f"replicaof 127.0.0.1 {port or primary.port}", FAST_SYNC)
    wait_until(lambda: replica.client.info("replication")["master_link_status"] == "up")
    return replica


def await_replicas(primary, count):
    with primary.client.pipeline(transaction=False) as pipe:
        assert pipe.publish("sync", "").wait(count, 9000).execute()[1] >= count


class SentinelSet:
    url = "redis://main/0"

    def __init__(self, start_redis, replicas=2, sentinels=1):
        first = start_redis(FAST_SYNC)
        self.servers = [first, *(start_replica(start_redis, first) for _ in range(replicas))]
        await_replicas(first, replicas)
        config = (
            f"sentinel monitor main 127.0.0.1 {first.port} {sentinels // 2 + 1}",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 3000",
        )
        self.sentinels = [start_redis(*config, sentinel=True) for _ in range(sentinels)]
        self.sentinel = self.sentinels[0]
        wait_until(lambda: all(map(self._knows_the_others, self.sentinels)), pause=0.05)
        self.options = {
            "CLIENT_CLASS": "django_redis.client.SentinelClient",
            "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
            "SENTINELS": [("127.0.0.1", one.port) for one in self.sentinels],
        }

    def _knows_the_others(self, sentinel):
        links = [one["master-link-status"] for one in sentinel.client.sentinel_slaves("main")]
        peers = sentinel.client.sentinel_sentinels("main")
        return links == ["ok"] * (len(self.servers) - 1) and len(peers) == len(self.sentinels) - 1

    def primary(self):
        port = self.sentinel.client.sentinel_get_master_addr_by_name("main")[1]
        return next(server for server in self.servers if server.port == int(port))


class Cluster:
    """Three primaries, each with a replica."""

    options = {"CONNECTION_FACTORY": "django_redislock.cluster.ClusterConnectionFactory"}

    def __init__(self, start_redis):
        config = ("cluster-enabled yes", "cluster-node-timeout 2000", FAST_SYNC)
        self.nodes = [start_redis(*config, port=_port_with_free_bus()) for _ in range(6)]
        self.urls = [node.url for node in self.nodes]
        primaries, replicas = self.nodes[:3], self.nodes[3:]
        for n, node in enumerate(self.nodes):
            node.id = _cluster(node, "MYID").decode()
            _cluster(node, "SET-CONFIG-EPOCH", n + 1)
        for n, node in enumerate(primaries):
            _cluster(node, "ADDSLOTS", *range(n * 5462, min((n + 1) * 5462, 16384)))
        for n, node in enumerate(self.nodes):
            for other in self.nodes[:n]:
                _cluster(node, "MEET", "127.0.0.1", other.port)
        self._await_everywhere(lambda view: all(node.id in view for node in self.nodes))
        for primary, replica in zip(primaries, replicas, strict=True):
            _cluster(replica, "REPLICATE", primary.id)
        self._await_everywhere(lambda view: view.count("slave") == 3)
        for primary in primaries:
            await_replicas(primary, 1)
        for node in self.nodes:
            wait_until(lambda: b"cluster_state:ok" in _cluster(node, "INFO"))  # noqa: B023

    def _await_everywhere(self, holds):
        wait_until(lambda: all(holds(_cluster(node, "NODES").decode()) for node in self.nodes))

    def _has_settled(self):
        """If a slot moves before this, two nodes can each name the other as its owner for good."""
        [view, *others] = map(_epochs_and_slots, self.primaries())
        epochs = {epoch for epoch, _ in view.values()}
        return len(epochs) == len(view) and all(other == view for other in others)

    def primaries(self):
        alive = [node for node in self.nodes if node.process.poll() is None]
        return [node for node in alive if node.client.info("replication")["role"] == "master"]

    def find(self, name):
        """The primary that has a lock's key, and the key's slot."""
        for node in self.primaries():
            for key in node.client.scan_iter("lock:*}" + name):
                return node, key_slot(key)
        return None

    def move_slot(self, slot, source, target):
        self.move_keys(slot, source, target)
        for node in dict.fromkeys([target, source, *self.primaries()]):
            _cluster(node, "SETSLOT", slot, "NODE", target.id)

    def move_keys(self, slot, source, target):
        """This leaves the slot half-moved."""
        wait_until(self._has_settled)
        _cluster(target, "SETSLOT", slot, "IMPORTING", source.id)
        _cluster(source, "SETSLOT", slot, "MIGRATING", target.id)
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 1):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)


def start_lone_node(start_redis):
    """A Cluster of one node."""
    node = start_redis("cluster-enabled yes", port=_port_with_free_bus())
    give_every_slot_to(node)
    return node


def give_every_slot_to(node):
    _cluster(node, "ADDSLOTS", *range(16384))
    wait_until(lambda: b"cluster_state:ok" in _cluster(node, "INFO"))


def _cluster(node, *args):
    return node.client.execute_command("CLUSTER", *args)


def _epochs_and_slots(node):
    """What this node believes of each primary."""
    rows = map(bytes.split, _cluster(node, "NODES").splitlines())
    return {row[0]: (row[6], row[8:]) for row in rows if b"master" in row[2]}


def _port_with_free_bus():
    """A node also listens 10,000 ports higher."""
    while True:
        if (port := free_port() - 10_000) > 1024:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
