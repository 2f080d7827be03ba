"""What a trainer makes of its gradients for a round: their mean, or the change that its own steps with them made."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from dalle_collab.device import host_zeros
from dalle_collab.records import MAX_LOSS
from dalle_collab.replica.accumulator import GradientAccumulator
from dalle_collab.replica.rules import Schedule
from dalle_collab.replica.state import Replica
from dalle_collab.replica.work import Work
from dalle_collab.util import spans
from dalle_collab.util.spans import Spans

# More than it takes the fp16 loss scale to fall from its highest to its lowest.
MAX_SPOILT_BATCHES = 30


class Contributor:
    """The gradient itself, for `GradientDescent`. All but `pending_samples` is for the thread that trains."""

    def __init__(self, replica: Replica, accumulator: GradientAccumulator) -> None:
        self.replica, self.accumulator = replica, accumulator
        self._positions: Spans = ()
        """Of the samples in the accumulator. Those that were not finite are passed over, not read again."""
        self._spoilt_batches = 0

    @property
    def has_diverged(self) -> bool:
        return self._spoilt_batches >= MAX_SPOILT_BATCHES

    def room_for(self, samples: int) -> int:
        """How many of `samples` the next batch should have."""
        return samples

    def add(self, samples: int, loss: Tensor | float, positions: Spans) -> None:
        self.accumulator.add(samples, loss)
        self._positions = spans.union(self._positions, positions)

    def pending_samples(self, fragment: int) -> int:
        return self.accumulator.pending_samples

    def drain(self, fragment: int) -> Work:
        """Move the contribution into the replica's update."""
        return self._work_of(self.accumulator.pending_samples, *self.accumulator.drain(self.replica.vectors.update))

    def load(self, fragments: Collection[int] | None) -> None:
        """Take the replica's weights, of which `fragments` have changed. None is for another branch of the run."""
        self.accumulator.load(self.replica.weights)

    def discard(self) -> Spans:
        """Drop what has not been handed over, and return its positions."""
        self.accumulator.discard()
        positions, self._positions, self._spoilt_batches = self._positions, (), 0
        return positions

    def move_to(self, device: torch.device) -> None:
        """Work can be handed over, and weights loaded, wherever they are."""
        self.accumulator.move_to(device)

    def state(self) -> dict[str, Tensor]:
        """What a backup needs, beside the replica, to go on from the last `drain`."""
        return self.accumulator.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.accumulator.restore(state)

    def _work_of(self, computed: int, samples: int, loss: float) -> Work:
        """`samples` of those `computed` were finite."""
        self._spoilt_batches = 0 if samples else self._spoilt_batches + bool(computed)
        if not samples:
            return Work()
        positions, self._positions = self._positions, ()
        return Work(samples=samples, loss=min(max(loss, 0.0), MAX_LOSS), spans=positions)


class LocalSteps(Contributor):
    """For `OuterMomentum`: `optimizer` steps the device's own weights every `batch_size` samples.

    The weights are always `base` plus the change that has not been handed over. A fragment's turn takes that change
    away, and its new value from the replica becomes its base, so nothing that was computed meanwhile is lost.
    """

    def __init__(
        self,
        replica: Replica,
        accumulator: GradientAccumulator,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        batch_size: int | None,
        resumable_state: Collection[Tensor] = (),
    ) -> None:
        """With no `batch_size`, every batch is a step. `resumable_state` is the optimizer's, if backups must hold it.
        In a swarm they need not, as a few steps build it up again."""
        super().__init__(replica, accumulator)
        self.optimizer, self._schedule, self.batch_size = optimizer, schedule, batch_size
        self._base = host_zeros(replica.layout.length, accumulator.sums.device)
        self._unsent = [Work()] * len(replica.rule.fragments)
        self._resumable = {f"optimizer.{index}": tensor for index, tensor in enumerate(resumable_state)}
        self._keep_state()

    def room_for(self, samples: int) -> int:
        if self.batch_size is None:
            return samples
        return min(samples, max(1, self.batch_size - self.accumulator.pending_samples))  # it may just have been amended

    def add(self, samples: int, loss: Tensor | float, positions: Spans) -> None:
        super().add(samples, loss, positions)
        if self.accumulator.pending_samples < (self.batch_size or 1):
            return
        if (work := self._work_of(self.accumulator.pending_samples, *self.accumulator.collect())).samples:
            self._step()
            self._unsent = [unsent + work for unsent in self._unsent]
        self.accumulator.start_afresh()

    def pending_samples(self, fragment: int) -> int:
        return self._unsent[fragment].samples // len(self._unsent)

    @torch.no_grad()
    def drain(self, fragment: int) -> Work:
        if not (samples := self.pending_samples(fragment)):
            return Work()
        place, update = self.replica.rule.fragments[fragment], self.replica.vectors.update
        update[place] = self._base[place]
        for weights, part in self._parts(place):
            self._base[part].copy_(weights)
        update[place].sub_(self._base[place]).div_(samples)
        work = self._unsent[fragment]
        self._unsent[fragment] = Work(samples=work.samples % len(self._unsent), loss=work.loss)
        self._keep_state()
        return work.model_copy(update={"samples": samples})

    @torch.no_grad()
    def load(self, fragments: Collection[int] | None) -> None:
        agreed = self.replica.vectors.weights
        if fragments is None:
            self._base.copy_(agreed)
            return super().load(None)
        for place in (self.replica.rule.fragments[fragment] for fragment in fragments):
            for weights, part in self._parts(place):  # in this order, weights with no change become the agreed ones
                weights.sub_(self._base[part].to(weights.device)).add_(agreed[part].to(weights.device))
            self._base[place] = agreed[place]
        return self.accumulator.share_weights()

    def discard(self) -> Spans:
        unsent, self._unsent = self._unsent, [Work()] * len(self._unsent)
        return spans.union(super().discard(), *(work.spans for work in unsent))

    def move_to(self, device: torch.device) -> None:
        moments = (value for state in self.optimizer.state.values() for value in state.values())
        self.accumulator.move_to(device, filter(torch.is_tensor, moments))

    def state(self) -> dict[str, Tensor]:
        return self._state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        for name in self._resumable.keys() & state.keys():
            self._resumable[name].copy_(state[name])
        self._keep_state()

    def _step(self) -> None:
        head = self.replica.head
        self._schedule(self.optimizer, head.step + 1, head.samples + self._unsent[self.replica.turn].samples)
        parameters = self.accumulator.parameters
        for name, mean in self.accumulator.gradients.items():
            parameters[name].grad = mean.to(parameters[name].dtype)
        self.optimizer.step()
        for parameter in parameters.values():
            parameter.grad = None
        self.accumulator.share_weights()

    def _parts(self, fragment: slice) -> Iterator[tuple[Tensor, slice]]:
        """The runs of the device's weights that lie in `fragment`, each with its place in the flat vector."""
        for name, place in self.replica.layout.places.items():
            if (start := max(place.start, fragment.start)) < (stop := min(place.stop, fragment.stop)):
                weights = self.accumulator.parameters[name].view(-1)
                yield weights[start - place.start : stop - place.start], slice(start, stop)

    def _keep_state(self) -> None:
        own = {name: tensor.to("cpu", copy=True) for name, tensor in self._resumable.items()}
        self._state = self.accumulator.state() | own
