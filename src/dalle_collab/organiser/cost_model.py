"""What a round costs in bytes and seconds. docs/protocol.md derives it, and `scripts/bench scale` checks it."""

import math

from dalle_collab.swarm.averaging.messages import MAX_REDUCERS
from dalle_collab.swarm.averaging.planning import FAN_OUT
from dalle_collab.swarm.membership.roster import PEERS_AT_FULL_RATE
from dalle_collab.swarm.net.board import POLLS_PER_LOOKUP, REPLICAS

# With packet headers, and both ways together.
CALL_BYTES, HEARTBEAT_BYTES, MEMBER_BYTES = 1800, 1150, 300


def control_bytes(peers: int, reducers: int, round_seconds: float, heartbeat_period: float) -> float:
    """A round's, for a volunteer in client mode."""
    beats = round_seconds / (heartbeat_period * max(1, peers / PEERS_AT_FULL_RATE))
    lookups = beats / POLLS_PER_LOOKUP  # of each of two keys, and each asks twice as many nodes as hold it
    calls = 1 + 2 * reducers + REPLICAS * (1 + beats) + 1.5 * beats + 4 * REPLICAS * lookups
    readings = beats + REPLICAS * lookups
    return calls * CALL_BYTES + (readings * HEARTBEAT_BYTES + MEMBER_BYTES) * peers


def auxiliary_egress(update_bytes: float, peers: int, reachable: int, share: float = 1.0) -> float:
    """A round's, if it reduces `share` of the update and `reachable` volunteers pass that on."""
    return share * update_bytes * min(peers, max(FAN_OUT, math.ceil(peers / (1 + reachable))))


def round_seconds(update_bytes: float, peers: int, reachable: int, uplink: float) -> float:
    """With the auxiliary peer's uplink no faster than a volunteer's. `uplink` is in bytes a second."""
    senders = 1 + reachable
    hops = max(1, math.ceil(math.log(max(peers, 2), FAN_OUT)))
    passing_on = max(peers / senders, hops * min(peers, FAN_OUT) / min(senders, MAX_REDUCERS))
    return update_bytes / uplink * (1 + passing_on)


def local_speedup(trainers: int, steps_between_rounds: float) -> float:
    """How much sooner than one card they reach a loss. A fit to `scripts/bench speedup`, so to a small model."""
    overlap = min(1.0, 0.06 + 0.035 * math.sqrt(steps_between_rounds))  # of what one trainer learns with another's
    return trainers / (1 + (trainers - 1) * overlap)
