import time

import pytest

from tests.support.synthetic import SyntheticPeer


class Swarm:
    """Peers with real daemons and a real DHT, as threads of the test."""

    def __init__(self, folder):
        self.folder, self.peers, self.common = folder, [], {}

    def add(self, name=None, prepare=lambda peer: None, **options):
        options = {"initial_peers": [peer.address for peer in self.peers[:1]]} | self.common | options
        peer = SyntheticPeer(self.folder / (name or f"peer{len(self.peers)}"), **options)
        prepare(peer)
        self.peers.append(peer)
        return peer.start()

    def auxiliary(self, **options):
        return self.add(role="auxiliary", **options)

    def until(self, condition, seconds=240):
        """The wait must outlast the launchers' tests, whose many processes leave these threads little of the CPU."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, [(p.step, p.peer.activity, p.error) for p in self.peers]
            time.sleep(0.02)
        return result

    def together(self, *peers, steps=1):
        """Wait for `steps` further steps in which the work of every one of `peers` that trains has counted."""
        trainers, first = [peer for peer in peers if peer.worker], max(peer.step for peer in peers)

        def shared_steps():
            heads = [{o.head for o in peer.outcomes[:] if o.own_samples or not peer.worker} for peer in peers]
            return [head for head in set.intersection(*heads) if head.step > first]

        assert trainers
        self.until(lambda: len(shared_steps()) >= steps)

    def settle(self, *peers):
        """Pause them, and wait until they hold the same bytes."""
        for peer in peers:
            peer.optimizer.pause(True)

        def state(peer):
            with peer.replica.lock:
                return peer.replica.head, b"".join(part for piece in peer.replica.pieces for part in piece)

        self.until(lambda: len({peer.replica.head for peer in peers}) == 1 and len(set(map(state, peers))) == 1)


@pytest.fixture
def swarm(tmp_path):
    swarm = Swarm(tmp_path)
    yield swarm
    for peer in reversed(swarm.peers):
        peer.stop()
