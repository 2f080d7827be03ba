"""Fitting a round to the links and cards that are there: its precision, who reduces how much, and who passes it on."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from dalle_collab.config.run import AveragingSettings
from dalle_collab.replica.rules import UpdateRule
from dalle_collab.swarm.averaging.messages import MAX_REDUCERS
from dalle_collab.swarm.averaging.wire import Wire

FAN_OUT = 16
# A further reducer costs every member a call. It is worth one for this many bytes, or to save this much sending.
_SHARE_BYTES, _SHARE_SECONDS = 2**20, 0.1
_LEAST_BYTES = 2**15  # below which a link's delay would pass for slowness
_MEETING_SECONDS = 0.05  # a new reducer must be found by every member, and shake hands with each


def precisions(rule: UpdateRule, settings: AveragingSettings) -> list[int]:
    """The bits that a round may use, most first."""
    return [bits for bits in (8, 4, 2) if rule.is_local and bits > settings.wire_bits] + [settings.wire_bits]


def choose_bits(choices: list[int], trainers: int, round_seconds: Callable[[int], float], spare_seconds: float) -> int:
    """The most bits that do not make rounds rarer. A single trainer drifts from nobody, so it need not hurry."""
    return next((bits for bits in choices if trainers == 1 or round_seconds(bits) <= spare_seconds), choices[-1])


def divide(
    wire: Wire, members: int, bandwidths: Mapping[str, float], incumbents: Collection[str] = ()
) -> tuple[tuple[str, int], ...]:
    """Share out the chunks in proportion to upload speed, among the peers that would be done soonest.
    Earlier peers win ties."""
    usual = statistics.median([rate for rate in bandwidths.values() if rate] or [1e12])
    # Speeds within a factor of two are taken as equal, since that is about how well one round measures them.
    rates = {peer: usual * 4.0 ** round(math.log((rate or usual) / usual, 4)) for peer, rate in bandwidths.items()}
    sent = wire.size * min(members - 1, FAN_OUT)
    seconds_for_one = sent / max(rates.values())
    count = max(1, wire.size // _SHARE_BYTES, min(int(seconds_for_one / _SHARE_SECONDS), wire.size // _LEAST_BYTES))
    count = min(count, len(rates), MAX_REDUCERS)

    def seconds(peer: str) -> float:
        return sent / count / rates[peer] + (0 if peer in incumbents else members * _MEETING_SECONDS)

    fastest = sorted(rates, key=seconds)[:count]
    ends = np.cumsum([rates[peer] for peer in fastest])
    counts = np.diff(np.round(ends / ends[-1] * len(wire.chunks)).astype(int), prepend=0)
    return tuple((peer, int(count)) for peer, count in zip(fastest, counts, strict=True) if count)


def source_of(member: str, members: Collection[str], relays: Sequence[str], reducer: str, share: int) -> str:
    """From whom a member gets a share of the mean. Each share goes down a tree of its own, with other relays in it."""
    relays = [peer for peer in relays if peer != reducer]
    fan_out = max(FAN_OUT, math.ceil((len(members) - 1) / (1 + len(relays))))
    first = share * ((len(members) - 2) // fan_out) % max(1, len(relays))
    tree = [reducer, *relays[first:], *relays[:first]]
    tree += sorted(set(members) - set(tree))
    return tree[max(0, tree.index(member) - 1) // fan_out]
