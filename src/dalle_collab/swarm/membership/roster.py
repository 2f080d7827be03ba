"""Who is in the run: this peer's heartbeat, and everyone else's."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median_low

from dalle_collab.config.run import AveragingSettings
from dalle_collab.records import Author, Head, Notice, Record, Status
from dalle_collab.swarm.membership.fork_choice import agreed_head
from dalle_collab.swarm.net.board import Board, Entry
from dalle_collab.swarm.net.tasks import Signal
from dalle_collab.trust.passes import Gate

log = logging.getLogger(__name__)

# Every peer reads every heartbeat, so past this many the period grows, to keep each peer's traffic level.
PEERS_AT_FULL_RATE = 16
_SPEED_SPREAD = 100.0
_BEATS_PER_NOTICE = 2
_CROWD_DECAY = 0.98  # in a beat; heartbeats go missing for minutes in a jam, which must not make everyone beat faster
_STANDING_SECONDS = 240.0


def read_notices(board: Board, gate: Gate) -> dict[str, Notice]:
    """By peer, with the one that counts last: a halt, or else the latest. The orders in them are handed to the gate."""
    entries = sorted(board.read(Notice).items(), key=lambda item: (bool(item[1].record.halted), item[1].expires))
    for _, entry in entries:
        if entry.record.orders and entry.record.orders != gate.signed_orders:
            with suppress(ValueError):
                gate.obey(entry.record.orders)
    return {author.peer: entry.record for author, entry in entries}


def latest_notice(board: Board, gate: Gate) -> Notice | None:
    return next(reversed(read_notices(board, gate).values()), None)


def plausible(entries: Mapping[Author, Entry[Status]], fingerprint: str, total_steps: int) -> dict[Author, Status]:
    return {
        author: entry.record
        for author, entry in entries.items()
        if entry.record.fingerprint == fingerprint
        and entry.record.activity != "leaving"
        and entry.record.head.step <= total_steps
    }


class Roster:
    def __init__(
        self, board: Board, gate: Gate, settings: AveragingSettings, total_steps: int, status: Callable[[], Status]
    ) -> None:
        self.board, self.changed = board, Signal()
        self._gate, self.settings, self.total_steps, self.own_status = gate, settings, total_steps, status
        self.authors: dict[str, Author] = {}
        self.statuses: dict[str, Status] = {}
        """By peer, for the live peers of this run, this one included."""
        self.by_author: dict[Author, Status] = {}
        self.agreed: Head | None = None
        self.notices: dict[str, Notice] = {}
        self._has_met_a_keeper = self._has_said_it_waits = False
        self._crowd = 0.0
        self._received: dict[str, float] = {}
        self._standing: dict[type[Record], tuple[Record, float]] = {}
        self._beaten = self._awake_since = time.monotonic()

    @property
    def notice(self) -> Notice | None:
        return next(reversed(self.notices.values()), None)

    @property
    def period(self) -> float:
        return self.settings.heartbeat_period * max(1.0, max(len(self.statuses), self._crowd) / PEERS_AT_FULL_RATE)

    @property
    def lifetime(self) -> float:
        return self.settings.allreduce_timeout * self.period / self.settings.heartbeat_period

    @property
    def is_fresh(self) -> bool:
        """False just after this process was frozen or asleep, when everyone else only seems to have left."""
        now = time.monotonic()
        return now - self._beaten < self.lifetime and now >= self._awake_since

    async def beat(self) -> None:
        beats, renewed = 0, time.monotonic()
        while True:
            if time.monotonic() - self._beaten >= self.lifetime:
                self._awake_since = time.monotonic() + self.lifetime
            self._beaten = time.monotonic()
            self._crowd = max(len(self.statuses), _CROWD_DECAY * self._crowd)
            self.board.pace(self.period)
            self.publish()
            self.board.poll(Status)
            if beats % _BEATS_PER_NOTICE == 0:
                self.board.poll(Notice)
            if self._beaten - renewed > _STANDING_SECONDS / 4:
                renewed = self._beaten
                for standing in self._standing.values():
                    self.board.post(*standing)
            beats += 1
            await asyncio.sleep(self.period)

    async def listen(self) -> None:
        while True:
            self.refresh()
            await asyncio.sleep(self.period / 16)  # records come in bursts, and one look serves for all of them
            self.refresh()
            await self.board.changed.wait(self.period)

    def keep_posted(self, record: Record, lifetime: float = 0.0) -> None:
        """Post a record that seldom changes, and renew it with later heartbeats."""
        if self._standing.get(type(record)) != (standing := (record, max(lifetime, _STANDING_SECONDS))):
            self._standing[type(record)] = standing
            self.board.post(*standing)

    async def flush(self) -> None:
        """Wait until others hold the records that are kept posted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.lifetime):
                await self.board.search(*self._standing)
                await asyncio.gather(*(self.board.post(*one) for one in self._standing.values()))

    def publish(self) -> asyncio.Future[list[None]]:
        return self.board.post(self.own_status(), self.lifetime)

    def refresh(self) -> None:
        self.notices = read_notices(self.board, self._gate)
        self._has_met_a_keeper |= any(notice.keeps_checkpoints for notice in self.notices.values())
        entries, own = self.board.read(Status), self.own_status()
        statuses = plausible(entries, own.fingerprint, self.total_steps)
        statuses |= {author: own for author in statuses if author.peer == self._gate.identity.name}
        self.authors = {author.peer: author for author in statuses}
        self.statuses = {author.peer: status for author, status in statuses.items()}
        self._received = {author.peer: entries[author].received for author in statuses}
        self.by_author, self.agreed = statuses, agreed_head(statuses)
        self.changed.fire()

    def may_leave(self, last: Head) -> bool:
        """Whether an auxiliary peer has saved the run's last state, or there is none that would."""
        notices = self.notices.values()
        if any(notice.checkpoint == last for notice in notices):
            return True
        is_awaited = self._has_met_a_keeper or bool(self._gate.organiser and not notices)
        if is_awaited and not self._has_said_it_waits:
            self._has_said_it_waits = True
            log.info("That was the last step. Waiting until an auxiliary peer has saved the model")
        return not is_awaited

    def speed_of(self, samples: Mapping[str, int]) -> float:
        """Of trainers that gave these samples to a step. All worked on it for about as long, so no heartbeat is
        believed that is far out of proportion."""
        speeds = {peer: self.statuses[peer].samples_per_second for peer in samples.keys() & self.statuses.keys()}
        usual = median_low([speed / samples[peer] for peer, speed in speeds.items() if speed] or [0])
        return min(1e12, sum(speed for peer, speed in speeds.items() if speed <= _SPEED_SPREAD * usual * samples[peer]))

    def holders(self, digest: str) -> list[str]:
        """The other peers whose state is, or lately was, `digest`."""
        others = self.statuses.keys() - {self._gate.identity.name}
        return [peer for peer in others if digest in self.statuses[peer].history]

    def expected_samples(self, peer: str, head: Head, fragments: int) -> float:
        """What `peer` should have gathered by now for the step after `head`."""
        status = self.statuses.get(peer)
        if status is None or status.head != head:
            return 0.0
        if peer == self._gate.identity.name:
            return self.own_status().pending_samples
        elapsed = min(time.monotonic() - self._received[peer], 2 * self.period)
        return status.pending_samples + status.samples_per_second * elapsed / fragments
