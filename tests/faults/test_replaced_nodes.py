"""A Cluster node's id is in the names of its channels, and must not outlive the node."""

import pytest

from django_redislock.cluster import ClusterConnectionFactory

from ..support.deployments import Cluster, give_every_slot_to, start_lone_node
from ..support.jobs import GO_ON, STALL, hold, start_newcomer, try_when_told
from ..support.locks import calls
from ..support.waiting import wait_until

pytestmark = pytest.mark.slow


def hold_later(parent):
    try_when_told(parent)
    return hold(parent, "a", {"wait": 60})


@pytest.mark.parametrize("how", ["restart", "reset"])
def test_a_flush_after_a_node_was_replaced_lets_no_second_holder_in(
    start_redis, use_redis, spawn, how
):
    node = start_lone_node(start_redis)
    ClusterConnectionFactory._clients.clear()
    use_redis([node.url], **Cluster.options)
    holder = spawn(hold_later)
    holder.recv()
    assert holder.ask("other") != "busy"
    if how == "restart":
        node.kill()
        (node.folder / "nodes.conf").unlink()
        assert node.start()
    else:
        node.client.flushall()
        node.client.execute_command("CLUSTER", "RESET", "HARD")
    give_every_slot_to(node)
    holder.ask(None)
    everyone = b"lock:%b:all" % node.client.execute_command("CLUSTER", "MYID")
    wait_until(lambda: node.client.pubsub_numsub(everyone)[0][1], 15, pause=0.05)

    newcomer = start_newcomer(spawn)
    assert newcomer.ask("a") == "busy"
    holder.ask(STALL)  # so that only its subscription can speak for it
    node.client.flushall()
    node.client.config_resetstat()
    newcomer.send("a")
    wait_until(lambda: newcomer.has_sent() or calls(node.client, "evalsha") > 8)
    holder.send(GO_ON)
    assert newcomer.recv() == "busy"
    assert holder.ask() == "released"
