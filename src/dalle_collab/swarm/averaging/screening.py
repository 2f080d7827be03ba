"""Which contributions to leave out of the mean, judged from their inner products alone.

A healthy trainer's gradient is the true one plus noise that shrinks with its samples. So any two healthy gradients have
about the same inner product, however fast or slow their trainers are, and the rest of each one's length is its noise.
Outliers are left out whole, so a healthy round gives exactly the sample-weighted mean.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MIN_VOTERS = 3
LENGTH_LIMIT = 3.0
COSINE_NOISE = 0.15
"""About three standard deviations of the cosine between two healthy gradients."""
QUANTIZATION_NOISE = 0.2
"""More than the share of a gradient's squared length that even two bits turn into noise."""
LARGE_CLAIM = 4.0
LONGER_WALK, STRAIGHT_WALK = 1.7, 0.75
"""Local steps wander. After so many times the usual ones, each adds under this share of the usual squared length.
After four times as many again, it adds under half of that."""

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Sender:
    invite: str
    samples: int
    age: int
    """Gradients of different weights may rightly point different ways."""


def screen(gram: Array, senders: Sequence[Sender], robust: bool, memory: float = 0.0) -> dict[int, str]:
    """The senders to reject, by index, each with the evidence. `memory` is the update rule's."""
    rejected = {
        index: "its gradient is not finite" if square else "its gradient is zero"
        for index, square in enumerate(np.diag(gram))
        if not 0 < square < np.inf
    }
    for test in (_too_long, _astray, _too_noisy) if robust else ():
        kept = [index for index in range(len(senders)) if index not in rejected]
        if test is not _too_long and kept:
            usual_age = Counter(senders[index].age for index in kept).most_common(1)[0][0]
            kept = [index for index in kept if senders[index].age == usual_age]
        if len({senders[index].invite for index in kept}) >= MIN_VOTERS:
            found = test(gram[np.ix_(kept, kept)], *_samples_and_votes([senders[index] for index in kept]), memory)
            rejected |= {kept[index]: evidence for index, evidence in found}
    return rejected


def overstated(gram: Array, senders: Sequence[Sender], memory: float, rejected: Container[int] = ()) -> dict[int, int]:
    """Senders of local changes that are too straight for their samples, each with the usual count to take instead.

    Taken at their word, they would carry the replica many times further than any trainer went, and it would diverge.
    It is no offence, since a fast trainer's change looks so too while the learning rate rises.
    """
    kept = np.array([index for index in range(len(senders)) if index not in rejected], int)
    if len({senders[index].invite for index in kept}) < MIN_VOTERS:
        return {}
    (samples, votes), squares = _samples_and_votes([senders[index] for index in kept]), np.diag(gram)[kept]
    usual = _median(samples, votes)
    longer = (samples + memory) / (LONGER_WALK * (usual + memory))
    is_straight = squares * np.sqrt(longer) > STRAIGHT_WALK * _median(squares, votes)
    return dict.fromkeys(kept[(longer >= 1) & is_straight].tolist(), int(usual))


def _samples_and_votes(senders: Sequence[Sender]) -> tuple[Array, Array]:
    """An invite has one vote."""
    identities = Counter(sender.invite for sender in senders)
    return np.array([s.samples for s in senders], float), np.array([1 / identities[s.invite] for s in senders])


def _too_long(gram: Array, samples: Array, votes: Array, memory: float) -> Iterator[tuple[int, str]]:
    lengths = np.sqrt(np.diag(gram))
    for index, length in enumerate(lengths):
        expected = _median(lengths * np.sqrt(np.maximum(1, samples / samples[index])), votes)
        if length > LENGTH_LIMIT * expected > 0:
            yield index, f"its gradient is {length / expected:.3g} times as long as the others'"


def _astray(gram: Array, samples: Array, votes: Array, memory: float) -> Iterator[tuple[int, str]]:
    usual, cosines = _agreement(_cosines(gram), votes)
    # A gradient of fewer samples is mostly noise, so it has less in common with the others, and varies more.
    # So does a change of more local steps, which has gone round bends that the others have not reached.
    ratios = _median(samples, votes) / samples
    fewer = np.sqrt(np.maximum(1 / ratios if memory else 1, ratios))
    for index in np.flatnonzero((cosines < usual / fewer / 2 - COSINE_NOISE * fewer) & (usual > COSINE_NOISE)).tolist():
        yield index, f"its gradient's cosine with the others' is {cosines[index]:.2f}, and theirs {usual:.2f}"


def _too_noisy(gram: Array, samples: Array, votes: Array, memory: float) -> Iterator[tuple[int, str]]:
    """Whoever claims many times the usual samples must show less than the usual noise."""
    squares, usual_samples = np.diag(gram), _median(samples, votes)
    signal, alignments = _agreement(gram, votes)
    noises = squares - 2 * alignments + signal
    times_usual = (samples + memory) / (usual_samples + memory)
    allowed = _median(noises, votes) * (2 / times_usual + 0.25) + QUANTIZATION_NOISE * squares
    for index in np.flatnonzero((times_usual >= LARGE_CLAIM) & (noises > allowed)).tolist():
        yield (
            index,
            f"it claims {samples[index]:.0f} samples, but its gradient is as noisy as one of {usual_samples:.0f}",
        )


def _agreement(gram: Array, votes: Array) -> tuple[float, Array]:
    """The mean inner product within the majority that agrees best, and each sender's mean with that majority."""
    order = np.argsort([-_median(-row, votes) for row in _cosines(gram)], kind="stable")[::-1]
    majority = order[: np.searchsorted(np.cumsum(votes[order]), votes.sum() / 2 + 1e-9) + 1]
    weights = np.zeros_like(gram)
    weights[:, majority] = votes[majority]
    np.fill_diagonal(weights, 0)
    alignments = (gram * weights).sum(axis=1) / weights.sum(axis=1)
    return float(alignments[majority].mean()), alignments


def _cosines(gram: Array) -> Array:
    lengths = np.maximum(np.sqrt(np.diag(gram)), 1e-30)
    return gram / np.outer(lengths, lengths)


def _median(values: Array, votes: Array) -> float:
    """The lowest value that more than half of the votes do not exceed."""
    order = np.argsort(values, kind="stable")
    return float(values[order][np.searchsorted(np.cumsum(votes[order]), votes.sum() / 2 + 1e-9)])
