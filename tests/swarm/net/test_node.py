"""A node offers strangers nothing, finds members by their id, and lets go of what it opens."""

import asyncio
import signal
from contextlib import suppress
from functools import partial, wraps
from types import SimpleNamespace

import psutil
import pytest
from hivemind.dht.node import DHTNode
from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.p2p import PeerID

from dalle_collab.config.peer import PeerSettings
from dalle_collab.swarm.net import board, neighbours
from dalle_collab.swarm.net.addresses import AddressBook
from dalle_collab.swarm.net.channel import CallFailed
from dalle_collab.swarm.net.handshake import check_version_and_clock
from dalle_collab.swarm.net.locator import Locator
from dalle_collab.swarm.net.neighbours import Neighbours
from dalle_collab.swarm.net.node import Node
from dalle_collab.swarm.net.transport import P2P, ControlFailure, Request
from dalle_collab.trust.keys import Key
from dalle_collab.trust.passes import Gate


def make_node(folder, *initial_peers, **settings):
    settings = PeerSettings(output_dir=folder, **settings)
    gate = Gate(Key.load_or_create(settings.identity_of("auxiliary")), "auxiliary", folder.name)
    return Node(settings, gate, initial_peers)


def test_the_daemon_is_no_relay_and_no_dht_server_as_a_stock_one_is(tmp_path):
    services = {"/ipfs/kad/1.0.0", "/libp2p/circuit/relay/0.2.0/hop", "/libp2p/autonat/1.0.0"}

    async def offered(caller, peer, addresses):
        assert await caller.dial(peer.to_base58(), [str(address).rpartition("/p2p/")[0] for address in addresses])
        found = set()
        for service in services:
            request = Request(type=Request.STREAM_OPEN, streamOpen={"peer": peer.to_bytes(), "proto": [service]})
            with suppress(ControlFailure):
                async with caller._ask_daemon(request):
                    found.add(service)
        return found

    async def compare(caller, ours):
        stock = await P2P.create(nat_port_map=False)
        try:
            return [await offered(caller, one.peer_id, await one.get_visible_maddrs()) for one in (stock, ours)]
        finally:
            await stock.shutdown()

    with make_node(tmp_path / "node") as node, make_node(tmp_path / "stranger") as stranger:
        ours = SimpleNamespace(
            peer_id=node.transport.peer_id, get_visible_maddrs=partial(asyncio.sleep, 0, node.addresses)
        )
        assert stranger.run(compare(stranger.transport, ours)) == [services, set()]


def test_peers_that_know_only_the_first_find_each_other(tmp_path):
    with (
        make_node(tmp_path / "first") as first,
        make_node(tmp_path / "second", *first.addresses) as second,
        make_node(tmp_path / "third", *first.addresses) as third,
    ):
        third.run(check_version_and_clock(third.transport, second.name))
        assert not third.run(third.transport.dial(Key().name, []))


def test_a_guide_that_is_busy_is_waited_for(tmp_path, monkeypatch):
    answer = Locator._answer

    async def answer_late(self, channel):
        await asyncio.sleep(2)
        await answer(self, channel)

    monkeypatch.setattr(Locator, "_answer", answer_late)
    with (
        make_node(tmp_path / "first") as first,
        make_node(tmp_path / "second", *first.addresses) as second,
        make_node(tmp_path / "client", *first.addresses, client_mode=True) as client,
    ):
        client.transport.silence = 60
        assert client.run(client.transport.dial(second.name, []))


def test_a_holder_that_is_always_late_is_given_longer(tmp_path, monkeypatch):
    """Otherwise a newcomer to a jam would never hear of the crowd, and would keep calling at the pace of a few."""
    find = DHTProtocol.rpc_find

    @wraps(find)
    async def find_late(self, request, context):
        await asyncio.sleep(0.5)
        return await find(self, request, context)

    async def is_answered():
        client.board("run").pace(0)
        return await client.dht.protocol.call_find(PeerID.from_base58(first.name), [DHTID.generate()]) is not None

    monkeypatch.setattr(DHTProtocol, "rpc_find", find_late)
    monkeypatch.setattr(board, "_ANSWER_SECONDS", 0.1)
    with (
        make_node(tmp_path / "first") as first,
        make_node(tmp_path / "client", *first.addresses, client_mode=True) as client,
    ):
        client.transport.latency = 0.0
        assert not client.run(is_answered())
        assert any(client.run(is_answered()) for _ in range(10))


@pytest.mark.parametrize("daemon", ["refuses", "is frozen"])
def test_a_failed_request_closes_its_connection(tmp_path, monkeypatch, daemon):
    stranger, writers = Key.load_or_create(tmp_path / "stranger").name, []

    async def fail(transport):
        connector, caller = transport._client.control.daemon_connector, asyncio.current_task()
        open_connection = connector.open_connection

        async def open_and_record():
            reader, writer = await open_connection()
            if asyncio.current_task() is caller:
                writers.append(writer)
            return reader, writer

        monkeypatch.setattr(connector, "open_connection", open_and_record)
        assert not await transport.dial(stranger, [])
        with pytest.raises(CallFailed):
            async with transport.call(stranger, "hello"):
                pass
        return [writer.is_closing() for writer in writers]

    with make_node(tmp_path / "node") as node:
        if daemon == "is frozen":
            node.transport.silence = 0.3
            node.transport._child.send_signal(signal.SIGSTOP)
        try:
            assert node.run(fail(node.transport)) == [True, True]
        finally:
            node.transport._child.send_signal(signal.SIGCONT)


def test_a_node_that_has_left_holds_no_descriptors(swarm, tmp_path):
    before = psutil.Process().num_fds()
    with make_node(tmp_path / "node") as node:
        pass
    swarm.until(lambda: psutil.Process().num_fds() <= before, seconds=20)
    node.soon(pytest.fail, "a late callback is dropped")


def test_a_peer_that_misses_all_its_neighbours_greets_a_few_at_the_crowds_pace(swarm, tmp_path, monkeypatch):
    """They may only be busy, and a crowd that greets all of them at once keeps them so."""
    remembered, greeted = {Key().name: ["/ip4/127.0.0.1/tcp/1"] for _ in range(20)}, []
    AddressBook(tmp_path / "auxiliary.peers.json").remember(0, remembered)

    async def reconnect(_, dht, peer, places):
        greeted.append(peer)

    monkeypatch.setattr(Neighbours, "_reconnect", reconnect)
    monkeypatch.setattr(neighbours, "RECONNECT_PERIOD", 0.01)
    monkeypatch.setattr(DHTNode, "create", partial(DHTNode.create, wait_timeout=600))
    with make_node(tmp_path) as node:
        swarm.until(lambda: greeted)
        node.run(asyncio.sleep(0.5))
    assert 0 < len(greeted) < 5


def test_a_client_joins_without_meeting_every_reachable_peer(tmp_path):
    with (
        make_node(tmp_path / "first") as first,
        make_node(tmp_path / "second", *first.addresses) as second,
        make_node(tmp_path / "client", *first.addresses, client_mode=True) as client,
    ):
        assert list(client.run(client.transport.connections([first.name, second.name]))) == [first.name]
