from collections import Counter

import pytest

from dalle_collab.replica.layout import Layout
from dalle_collab.swarm.averaging.planning import FAN_OUT, choose_bits, divide, source_of
from dalle_collab.swarm.averaging.wire import Wire


def wire_of(values):
    return Wire(Layout({"matrix": (values, 1)}), 8)


def test_shares_follow_upload_speed():
    shares = divide(wire_of(90 * 2**17), 4, {"slow": 1e4, "usual": 1e6, "unknown": 0, "fast": 4e6})
    assert shares == (("fast", 60), ("usual", 15), ("unknown", 15))


def test_a_small_fragment_is_shared_out_only_on_slow_links():
    wire = wire_of(2**18)
    assert divide(wire, 4, dict.fromkeys("abcd", 1e8)) == (("a", 64),)
    assert divide(wire, 4, dict.fromkeys("abcd", 1e6)) == tuple((peer, 16) for peer in "abcd")


def test_a_reducer_is_replaced_only_if_that_saves_more_than_finding_the_new_one_costs():
    speeds = {"old": 2e5, "new": 4e6, "other": 2e5}
    assert dict(divide(wire_of(2**14), 128, speeds)).keys() == {"new"}
    assert dict(divide(wire_of(2**14), 128, speeds, incumbents=["old"])).keys() == {"old"}
    assert dict(divide(wire_of(2**14), 128, speeds | {"old": 1e4}, incumbents=["old"])).keys() == {"new"}


@pytest.mark.parametrize(("trainers", "spare_seconds", "bits"), [(4, 0.1, 2), (4, 5, 4), (4, 100, 8), (1, 0.1, 8)])
def test_a_round_takes_the_most_bits_that_it_has_time_for(trainers, spare_seconds, bits):
    assert choose_bits([8, 4, 2], trainers, float, spare_seconds) == bits


@pytest.mark.parametrize(("members", "reachable"), [(2, 1), (17, 4), (128, 32), (1000, 250), (1000, 3)])
def test_every_member_is_a_few_hops_from_the_reducer_and_no_relay_serves_many(members, reachable):
    peers = [f"peer {number}" for number in range(members)]
    relays, served = peers[1 : 1 + reachable], Counter()
    for share in range(8):
        sources = {peer: source_of(peer, peers, relays, peers[0], share) for peer in peers[1:]}
        assert set(sources.values()) <= {peers[0], *relays}
        assert max(Counter(sources.values()).values()) <= max(FAN_OUT, members / (1 + reachable))
        served.update(sources.values())
        for peer in sources:
            for _ in range(3):
                peer = sources.get(peer, peer)
            assert peer == peers[0]
    assert max((served[peer] for peer in relays), default=0) <= 8 * max(FAN_OUT / 2, members / (1 + reachable))
