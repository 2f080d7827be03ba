"""Which contributions to leave out of the mean, judged from their inner products alone.

A healthy trainer's gradient is the true one plus noise that shrinks with its samples, so `samples * distance ** 2` from
the centre is about the same for all of them, however fast or slow. Whoever is far above that is left out. Nobody else
is clipped or reweighted, so a healthy round gives exactly the sample-weighted mean.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MIN_VOTERS = 3
SPREAD_LIMIT = 8.0
OPPOSITION_LIMIT = -0.25

Array = NDArray[np.float64]


def screen(gram: Array, samples: Array, invites: Sequence[str], robust: bool) -> dict[int, str]:
    """The senders to reject, by index, each with the evidence."""
    finite = np.isfinite(np.diag(gram))
    rejected = {int(index): "its gradient is not finite" for index in np.flatnonzero(~finite)}
    kept = np.flatnonzero(finite)
    if robust and len({invites[index] for index in kept}) >= MIN_VOTERS:
        # An invite has one vote, however many identities it uses.
        names = [invites[index] for index in kept]
        votes = np.array([1 / names.count(name) for name in names])
        outliers = _outliers(gram[np.ix_(kept, kept)], samples[kept], votes)
        rejected |= {int(kept[index]): evidence for index, evidence in outliers.items()}
    return rejected


def _outliers(gram: Array, samples: Array, votes: Array) -> dict[int, str]:
    squares = np.diag(gram)
    # For two healthy senders, this is an estimate of the variance of one sample's gradient.
    spreads = np.maximum(squares[:, None] + squares - 2 * gram, 0) / (1 / samples[:, None] + 1 / samples)
    spread = np.array([_median(row, votes) for row in spreads])
    # Quantization alone parts two equal gradients by a fraction of their length.
    typical = max(_median(spread, votes), 0.01 * _median(squares * samples, votes), 1e-30)
    return {
        int(index): f"its gradient lies {np.sqrt(spread[index] / typical):.3g} times as far out as its samples allow"
        for index in np.flatnonzero(spread > SPREAD_LIMIT * typical)
    }


def _median(values: Array, votes: Array) -> float:
    """The lowest value that more than half of the votes do not exceed."""
    order = np.argsort(values, kind="stable")
    return float(values[order][np.searchsorted(np.cumsum(votes[order]), votes.sum() / 2 + 1e-9)])
