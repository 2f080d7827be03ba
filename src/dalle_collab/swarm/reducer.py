"""The reducer's side of a round: take one share from every trainer, agree on who counts, and average."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dalle_collab import spans
from dalle_collab.config.run import AveragingSettings
from dalle_collab.records import Author
from dalle_collab.swarm.channel import Bytes, CallFailed
from dalle_collab.swarm.conduct import Conduct
from dalle_collab.swarm.layout import Chunk, Share, decode_chunk, encode_chunk
from dalle_collab.swarm.messages import MAX_SPANS, Plan, Receipt, Tally, Work
from dalle_collab.swarm.quantizer import Floats
from dalle_collab.swarm.screening import screen
from dalle_collab.swarm.tasks import Signal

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
        self, round_id: bytes, plan: Plan, share: Share, settings: AveragingSettings, conduct: Conduct
    ) -> None:
        self._round_id, self._plan, self._share, self._settings, self._conduct = (
            round_id,
            plan,
            share,
            settings,
            conduct,
        )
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
        trainers, late = set(self._plan.trainers), self._conduct.late_to_send
        while self._awaited:
            elapsed = time.monotonic() - started
            samples = sum(contribution.work.samples for contribution in self._received.values())
            if deadline is None and 2 * samples >= self._settings.target_batch_size:
                deadline = max(2 * elapsed, self._plan.patience), elapsed + self._settings.matchmaking_time
            limit = None if deadline is None else deadline[0] if self._awaited <= late.current() else max(deadline)
            if limit is not None and elapsed >= limit:
                break
            await self._changed.wait(None if limit is None else limit - elapsed)
        late.forgive(trainers - self._awaited)
        late.add(self._awaited)
        self._awaited = set()
        allowed = self._conduct.allow({item.author: item.work.samples for item in self._received.values()})
        self._received = {peer: self._received[peer] for peer in sorted(allowed) if allowed[peer]}
        return Receipt(
            works={peer: item.work for peer, item in self._received.items()},
            allowances={peer: allowed[peer] for peer in self._received},
            gram=await asyncio.to_thread(self._gram),
        )

    def judge(self, parent: str, receipts: Sequence[Receipt]) -> Tally:
        """Given the same receipts, every reducer comes to the same tally."""
        senders = [
            peer
            for peer, item in self._received.items()
            if all(other.works.get(peer) == item.work for other in receipts)
        ]
        works = {peer: self._received[peer].work for peer in senders}
        samples = np.array([min(receipt.allowances.get(peer, 1) for receipt in receipts) for peer in senders], float)
        gram = sum((_gram_of(receipt, senders) for receipt in receipts), np.zeros((len(senders),) * 2))
        invites = [self._received[peer].author.invite for peer in senders]
        rejected = screen(gram, np.maximum(samples, 1), invites, self._settings.aggregation == "robust")
        for index, work in enumerate(works.values()):
            if not work.samples <= spans.count(spans.union(work.spans)) <= _POSITIONS_PER_SAMPLE * work.samples:
                rejected[index] = f"it claims {work.samples} samples from {spans.count(work.spans)} rows of the data"
        kept = [index for index in range(len(senders)) if index not in rejected]
        tally = Tally(
            round=self._round_id, parent=parent, counted={}, rejected={senders[i]: why for i, why in rejected.items()}
        )
        if 2 * samples[kept].sum() < self._settings.target_batch_size:
            return tally
        weights = samples[kept] / samples[kept].sum()
        counted = [works[senders[index]] for index in kept]
        return tally.model_copy(
            update={
                "counted": {senders[index]: int(samples[index]) for index in kept},
                # Plain Python sums, since BLAS may round differently from one reducer's CPU to the next.
                "loss": min(1e4, sum(float(w) * work.loss for w, work in zip(weights, counted, strict=True))),
                "norm": max(0.0, sum((gram[np.ix_(kept, kept)] * np.outer(weights, weights)).ravel().tolist())) ** 0.5,
                "spans": spans.cover(spans.union(*(work.spans for work in counted)), MAX_SPANS),
            }
        )

    def average(self, tally: Tally) -> bytearray:
        """The encoded, sample-weighted mean of this share."""
        senders = {peer: self._received[peer] for peer in tally.counted}
        weights = np.array([samples / tally.samples for samples in tally.counted.values()], np.float32)
        result = bytearray(self._share.size if senders else 0)
        for chunk in self._share.chunks if senders else ():
            encode_chunk(chunk, weights @ self._decoded(chunk, senders), self._round_id, self._share.cut(result, chunk))
        self._received = {}
        return result

    def _gram(self) -> bytes:
        gram = np.zeros((len(self._received),) * 2)
        with np.errstate(all="ignore"):
            for chunk in self._share.chunks:
                rows = self._decoded(chunk, self._received)
                gram += rows @ rows.T
            return gram.astype("<f4").tobytes()

    def _decoded(self, chunk: Chunk, senders: Mapping[str, Contribution]) -> Floats:
        rows = np.empty((len(senders), chunk.length), np.float32)
        for row, (peer, item) in zip(rows, senders.items(), strict=True):
            decode_chunk(chunk, self._share.cut(item.data, chunk), sender_seed(self._round_id, peer), row)
        return rows


def _gram_of(receipt: Receipt, senders: Sequence[str]) -> np.ndarray:
    size, order = len(receipt.works), {peer: index for index, peer in enumerate(receipt.works)}
    if len(receipt.gram) != 4 * size * size:
        raise CallFailed("a malformed receipt")
    rows = [order[peer] for peer in senders]
    return np.frombuffer(receipt.gram, "<f4").reshape(size, size)[np.ix_(rows, rows)].astype(float)
