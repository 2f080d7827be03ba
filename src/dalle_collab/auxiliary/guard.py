"""Noticing that the model has blown up, and deciding where to go back to."""

import statistics
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from dalle_collab.records import Author, Head, Status
from dalle_collab.util.files import staged

BLOW_UP_FACTOR = 1.5
BLOW_UP_STEPS = 8
BASELINE_STEPS = 32
MAX_ROLLBACKS = 3


def most_have_diverged(statuses: Mapping[Author, Status], head: Head) -> bool:
    """Weights can be finite and yet give no finite gradient. Then no step follows, and no loss shows the trouble."""
    training = {author: status for author, status in statuses.items() if status.activity == "training"}
    diverged = {author.invite for author, status in training.items() if status.has_diverged and status.head == head}
    return 2 * len(diverged) > len({author.invite for author in training})


class Memory(BaseModel):
    """What must outlive a restart."""

    version: int = 1
    last_good: tuple[int, int] | None = None
    """The generation and step of a checkpoint."""
    rollbacks: dict[int, int] = {}
    """How often the run has gone back to each step."""
    halted: str | None = None


class Guard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.memory = Memory()
        with suppress(OSError, ValueError):
            self.memory = Memory.model_validate_json(path.read_bytes())
        self._healthy: deque[float] = deque(maxlen=BASELINE_STEPS)
        self._bad_steps = 0
        self._on_probation: dict[tuple[int, int], int] = {}

    def saved(self, generation: int, step: int) -> None:
        """A checkpoint becomes the last good one once healthy steps have followed it."""
        if not self._bad_steps:
            self._on_probation[generation, step] = 0

    @property
    def protected(self) -> list[tuple[int, int]]:
        return [*self._on_probation, *filter(None, [self.memory.last_good])]

    def observe(self, loss: float) -> str | None:
        """The trouble, if this step completes a sustained blow-up."""
        baseline = statistics.median(self._healthy or [loss])
        if loss > BLOW_UP_FACTOR * baseline + 0.1:
            self._bad_steps += 1
            self._on_probation.clear()
            return f"the loss rose from {baseline:.3g} to {loss:.3g}" if self._bad_steps >= BLOW_UP_STEPS else None
        self._healthy.append(loss)
        self._bad_steps = 0
        for place in list(self._on_probation):
            self._on_probation[place] += 1
            if self._on_probation[place] >= BLOW_UP_STEPS:
                del self._on_probation[place]
                self.remember(last_good=place)
        return None

    def may_return_to(self, step: int) -> bool:
        return self.memory.rollbacks.get(step, 0) < MAX_ROLLBACKS

    def returned_to(self, generation: int, step: int, by_order: bool) -> None:
        rollbacks = {} if by_order else self.memory.rollbacks | {step: self.memory.rollbacks.get(step, 0) + 1}
        self.start_afresh(last_good=(generation, step), rollbacks=rollbacks)

    def start_afresh(self, **changes: object) -> None:
        """The run is in a new generation, by this peer's doing or another's."""
        self._healthy.clear()
        self._on_probation.clear()
        self._bad_steps = 0
        self.remember(**changes, halted=None)

    def remember(self, **changes: object) -> None:
        self.memory = self.memory.model_copy(update=changes)
        with suppress(OSError), staged(self._path) as draft:  # a full disk must not stop a rollback
            draft.write_text(self.memory.model_dump_json(indent=2))
