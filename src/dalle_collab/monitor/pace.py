"""How fast the run really moves, by the monitor's own clock."""

from collections import deque

from dalle_collab.monitor.branch import place_of
from dalle_collab.records import Head

HEADS_KEPT = 32
SHORTEST_STALL_SECONDS = 30.0
STALL_STEPS = 4


class Pace:
    def __init__(self) -> None:
        self._seen: deque[tuple[float, Head]] = deque(maxlen=HEADS_KEPT)
        self._moved_at: float | None = None
        self._first_head: Head | None = None

    def follow(self, now: float, head: Head | None) -> None:
        previous = self._seen[-1][1] if self._seen else self._first_head
        if head is None or (previous and place_of(head) == place_of(previous)):
            return
        self._moved_at = now
        if previous is None or head.generation != previous.generation or head.step < previous.step:
            # It is not known when this step began, so timing starts at the next.
            self._seen.clear()
            self._first_head = head
        else:
            self._seen.append((now, head))

    @property
    def seconds_a_step(self) -> float | None:
        if len(self._seen) < 2:
            return None
        (start, first), (end, last) = self._seen[0], self._seen[-1]
        return (end - start) / (last.step - first.step)

    def stalled_for(self, now: float, expected_seconds_a_step: float) -> float | None:
        """The seconds since the last step, if they are too many."""
        waited = 0 if self._moved_at is None else now - self._moved_at
        usual = self.seconds_a_step or expected_seconds_a_step
        return waited if waited > max(SHORTEST_STALL_SECONDS, STALL_STEPS * usual) else None
