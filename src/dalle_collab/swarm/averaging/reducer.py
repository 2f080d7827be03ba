"""The reducer's side of a round: take one share from every trainer, agree on who counts, and average."""

import asyncio
import math
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dalle_collab.config.run import AveragingSettings
from dalle_collab.records import MAX_LOSS, Author, Credit, add_credit
from dalle_collab.replica.rules import UpdateRule
from dalle_collab.replica.work import MAX_SPANS, Work
from dalle_collab.swarm.averaging.messages import Gram, Plan, Receipt, Tally
from dalle_collab.swarm.averaging.quantizer import Floats
from dalle_collab.swarm.averaging.reputation import Reputation
from dalle_collab.swarm.averaging.screening import MIN_VOTERS, Sender, overstated, screen
from dalle_collab.swarm.averaging.wire import Chunk, Share
from dalle_collab.swarm.net.channel import Bytes, bulk_buffer
from dalle_collab.swarm.net.tasks import Signal
from dalle_collab.util import spans
from dalle_collab.util.files import derive_seed

PANEL_SIZE = 64
# The 2021 layout's filter can drop most of the rows that a trainer reads.
_POSITIONS_PER_SAMPLE = 100


@dataclass(frozen=True)
class Contribution:
    author: Author
    work: Work
    data: Bytes


def sender_seed(round_id: bytes, peer: str) -> bytes:
    """Each sender rotates differently, so that their quantization errors average out."""
    return round_id + peer.encode()


class Reducer:
    def __init__(
        self,
        round_id: bytes,
        plan: Plan,
        share: Share,
        rule: UpdateRule,
        settings: AveragingSettings,
        reputation: Reputation,
    ) -> None:
        self._round_id, self._plan, self._share, self._rule = round_id, plan, share, rule
        self._settings, self._reputation = settings, reputation
        self._received: dict[str, Contribution] = {}
        self._awaited = set(plan.trainers)
        self._changed = Signal()

    def expects(self, peer: str) -> bool:
        return peer in self._awaited

    def deliver(self, peer: str, contribution: Contribution | None) -> None:
        """None means that `peer` has nothing, or that its upload broke off."""
        if peer in self._awaited and contribution:
            self._received[peer] = contribution
        self._awaited.discard(peer)
        self._changed.fire()

    async def gather(self) -> Receipt:
        """Wait for the uploads. Once most are in, the time that they took says how long the rest may take."""
        started, deadline = time.monotonic(), None
        trainers, late = set(self._plan.trainers), self._reputation.late_to_send
        while self._awaited:
            elapsed = time.monotonic() - started
            if deadline is None and self._has_most():
                deadline = max(2 * elapsed, self._plan.patience), elapsed + self._grace(elapsed)
            limit = None if deadline is None else deadline[0] if self._awaited <= late.current() else max(deadline)
            if limit is not None and elapsed >= limit:
                break
            await self._changed.wait(None if limit is None else limit - elapsed)
        late.forgive(trainers - self._awaited)
        late.add(self._awaited)
        self._awaited = set()
        claimed = {item.author: item.work.samples for item in self._received.values()}
        allowed = self._reputation.allow(claimed, len(self._rule.fragments))
        self._received = {peer: self._received[peer] for peer in sorted(allowed) if allowed[peer]}
        return Receipt(
            works={peer: item.work for peer, item in self._received.items()},
            allowances={peer: allowed[peer] for peer in self._received},
            accounts={peer: (item.author.invite, item.author.name) for peer, item in self._received.items()},
            grams=tuple([await asyncio.to_thread(self._gram, panel) for panel in self._panels(self._received)]),
        )

    def judge(self, parent: str, receipts: Sequence[Receipt]) -> Tally:
        """Given the same receipts, every reducer comes to the same tally."""
        grams = [{peer: gram for gram in receipt.grams for peer in gram.peers} for receipt in receipts]
        works = {
            peer: item.work
            for peer, item in self._received.items()
            if all(
                receipt.works.get(peer) == item.work and peer in one
                for receipt, one in zip(receipts, grams, strict=True)
            )
            and len({receipt.accounts.get(peer) for receipt in receipts}) == 1
        }
        samples = {peer: max(1, min(receipt.allowances.get(peer, 1) for receipt in receipts)) for peer in works}
        rejected = {peer: why for peer, work in works.items() if (why := _implausible(work, len(self._rule.fragments)))}
        senders = {
            peer: Sender(self._received[peer].author.invite, work.samples, work.age) for peer, work in works.items()
        }
        is_robust, memory = self._settings.aggregation == "robust", self._rule.memory
        for panel in self._panels(works.keys() - rejected.keys()):
            gram, members = _whole_gram(grams, panel), [senders[peer] for peer in panel]
            outliers = screen(gram, members, is_robust, memory)
            rejected |= {panel[index]: why for index, why in outliers.items()}
            if is_robust and self._rule.is_local:
                for index, usual in overstated(gram, members, memory, outliers).items():
                    samples[panel[index]] = min(samples[panel[index]], usual)
        counted = {peer: samples[peer] for peer in works if peer not in rejected}
        total = sum(counted.values())
        if not self._is_enough(total):
            return Tally(round=self._round_id, parent=parent, bits=self._plan.bits, counted={}, rejected=rejected)
        panels = self._panels(counted)
        weights = [np.array([counted[peer] for peer in panel]) / total for panel in panels]
        square = _square_of_mean([_whole_gram(grams, panel) for panel in panels], weights)
        authors = {peer: self._received[peer].author for peer in counted}
        credit = add_credit(Credit(authors[peer].invite, authors[peer].name, counted[peer]) for peer in counted)
        return Tally(
            round=self._round_id,
            parent=parent,
            bits=self._plan.bits,
            counted=counted,
            rejected=rejected,
            credit=tuple(one._replace(steps=1) for one in credit),
            loss=mean_loss([(works[peer].loss, counted[peer]) for peer in counted]),
            norm=math.sqrt(square) if 0 < square < math.inf else 0.0,
            spans=spans.cover(spans.union(*(works[peer].spans for peer in counted)), MAX_SPANS),
        )

    def average(self, tally: Tally) -> memoryview:
        """The encoded, sample-weighted mean of this share."""
        panels = self._panels(tally.counted)
        weights = [np.array([tally.counted[peer] / tally.samples for peer in panel], np.float32) for panel in panels]
        result = bulk_buffer(self._share.size if panels else 0)
        for chunk in self._share.chunks if panels else ():
            first, *others = (own @ self._decoded(chunk, panel) for panel, own in zip(panels, weights, strict=True))
            chunk.encode(sum(others, first), self._round_id, self._share.cut(result, chunk))
        self._received = {}
        return result

    def _is_enough(self, samples: int) -> bool:
        """A gradient of few samples would take a whole step. A change from few samples is only a small one."""
        return samples > 0 if self._rule.is_local else 2 * samples >= self._settings.target_batch_size

    def _has_most(self) -> bool:
        has_answers = not self._rule.is_local or 2 * len(self._awaited) <= len(self._plan.trainers)
        return has_answers and self._is_enough(sum(item.work.samples for item in self._received.values()))

    def _grace(self, elapsed: float) -> float:
        """How much longer a trainer that is usually in time may take. With local steps, long rounds cost everyone."""
        longest = self._settings.matchmaking_time
        return min(longest, 2 * elapsed + self._settings.heartbeat_period) if self._rule.is_local else longest

    def _panels(self, peers: Collection[str]) -> list[list[str]]:
        """These senders, in the groups within which they are compared. Comparing all pairs would cost the square of
        their number. The groups are drawn anew for each round, and every reducer draws the same."""
        drawn = sorted(self._plan.trainers, key=lambda peer: derive_seed(self._round_id, peer))
        count = -(-len(drawn) // PANEL_SIZE)
        panels = (sorted(peer for peer in drawn[number::count] if peer in peers) for number in range(count))
        return [panel for panel in panels if panel]

    def _gram(self, panel: Sequence[str]) -> Gram:
        gram = np.zeros((len(panel),) * 2)
        with np.errstate(all="ignore"):
            for chunk in self._share.chunks:
                rows = self._decoded(chunk, panel)
                gram += rows @ rows.T
            return Gram(peers=tuple(panel), products=gram.astype("<f4").tobytes())

    def _decoded(self, chunk: Chunk, panel: Sequence[str]) -> Floats:
        rows = np.empty((len(panel), chunk.length), np.float32)
        for row, peer in zip(rows, panel, strict=True):
            chunk.decode(self._share.cut(self._received[peer].data, chunk), sender_seed(self._round_id, peer), row)
        return rows


def mean_loss(losses: Sequence[tuple[float, int]]) -> float:
    """The sample-weighted mean of the plausible losses, so that no one trainer can have the run rolled back."""
    usual = statistics.median_low(loss for loss, _ in losses)
    kept = [
        (loss, samples) for loss, samples in losses if len(losses) < MIN_VOTERS or abs(loss - usual) <= usual / 2 + 1
    ]
    return min(MAX_LOSS, math.fsum(loss * samples for loss, samples in kept) / sum(samples for _, samples in kept))


def _implausible(work: Work, fragments: int) -> str | None:
    """A trainer that chooses its own data names no rows."""
    rows = spans.count(spans.union(work.spans))
    if not rows or work.samples <= rows <= _POSITIONS_PER_SAMPLE * fragments * work.samples:
        return None
    return f"it claims {work.samples} samples from {rows} rows of the data"


def _whole_gram(grams: Sequence[Mapping[str, Gram]], panel: Sequence[str]) -> np.ndarray:
    """The inner products of whole contributions, which are the sums of those that each reducer has for its share."""
    whole = np.zeros((len(panel), len(panel)))
    for gram in (by_peer[panel[0]] for by_peer in grams):
        order = {peer: index for index, peer in enumerate(gram.peers)}
        rows = [order.get(peer, 0) for peer in panel]  # a reducer that draws other panels could misstate them anyway
        with np.errstate(invalid="ignore"):
            whole += np.frombuffer(gram.products, "<f4").reshape(len(order), len(order))[np.ix_(rows, rows)]
    return whole


def _square_of_mean(grams: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> float:
    """Pairs from two panels are taken to be like pairs from one. It adds with fsum, since BLAS may round differently
    from one reducer's CPU to the next."""
    own = pairs = own_weight = pairs_weight = 0.0
    for gram, shares in zip(grams, weights, strict=True):
        products, is_own = np.outer(shares, shares), np.eye(len(shares), dtype=bool)
        own, own_weight = own + math.fsum((gram * products)[is_own]), own_weight + math.fsum(products[is_own])
        pairs, pairs_weight = pairs + math.fsum((gram * products)[~is_own]), pairs_weight + math.fsum(products[~is_own])
    return own + (pairs * (1 - own_weight) / pairs_weight if pairs_weight else 0.0)
