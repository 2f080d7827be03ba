"""A peer's life in the swarm: catch up, wait for a round, average, step, and again. It runs on the node's loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from dalle_collab.records import LINEAGE_LENGTH, MAX_CLAIMS, Activity, Head, Status
from dalle_collab.replica.claims import Outlook
from dalle_collab.replica.handover import Handover
from dalle_collab.replica.state import Replica
from dalle_collab.swarm.averaging.averager import Averager
from dalle_collab.swarm.averaging.matchmaker import Matchmaker
from dalle_collab.swarm.averaging.outbox import Outbox
from dalle_collab.swarm.averaging.reporter import Reporter
from dalle_collab.swarm.averaging.reputation import Reputation
from dalle_collab.swarm.averaging.round import ImplausibleMean, RoundFailed, Update
from dalle_collab.swarm.membership.history import History
from dalle_collab.swarm.membership.preflight import preflight
from dalle_collab.swarm.membership.roster import Roster
from dalle_collab.swarm.net.node import Node
from dalle_collab.swarm.net.tasks import first_of
from dalle_collab.swarm.sync.catch_up import CatchUp
from dalle_collab.swarm.sync.donor import Donor
from dalle_collab.trust.amendments import Revisions
from dalle_collab.util import spans

log = logging.getLogger(__name__)

_HEARTBEATS_RESERVED = 4


class Peer:
    def __init__(
        self,
        node: Node,
        revisions: Revisions,
        fingerprint: str,
        replica: Replica,
        handover: Handover | None,
        reduces: bool = True,
    ) -> None:
        self.node, self.replica, self._revisions = node, replica, revisions
        self._revision = revisions.latest
        self.run = run = revisions[self._revision]
        self._fingerprint, self.handover = fingerprint, handover
        transport, averaging, folder = node.transport, run.averaging, node.settings.output_dir
        transport.silence = averaging.allreduce_timeout
        self.outbox = Outbox(handover) if handover else None
        self.roster = Roster(node.board(run.experiment_prefix), node.gate, averaging, revisions.most_steps, self.status)
        self.reputation = Reputation(averaging, node.gate)
        self.averager = Averager(transport, self.roster, replica, self.reputation, averaging, self.outbox)
        self._matchmaker = Matchmaker(transport, self.roster, replica, self.reputation, averaging, reduces)
        self._donor = Donor(replica, folder)
        self._catch_up = CatchUp(transport, self.roster, replica, folder, self._apply)
        self.history = History(replica, folder / "history.sqlite" if node.gate.role == "auxiliary" else None)
        self.reporter = Reporter(node.gate.own_author(), replica, self.roster, self.history)
        self._changing_state, self._said_goodbye = asyncio.Lock(), asyncio.Event()
        self._started = time.monotonic()

        # Shared with the thread that trains.
        self.stirred = threading.Event()
        """Set whenever there is something for that thread to look at."""
        self.is_synced = self.is_averaging = self.is_paused = self.is_leaving = False

    @property
    def samples_per_second(self) -> float:
        return self.handover.speed.rate if self.handover else 0.0

    @property
    def halted(self) -> str | None:
        return self.roster.notice.halted if self.roster.notice else None

    @property
    def activity(self) -> Activity:
        if self.is_leaving:
            return "leaving"
        if not self.is_synced:
            return "syncing"
        if self.halted:
            return "halted"
        if self.run.optimizer.is_finished(self.replica.head.step, self.replica.head.samples):
            return "finished"
        is_paused = self.is_paused or self.node.gate.orders.paused
        return "paused" if is_paused else "training" if self.handover else "serving"

    def status(self) -> Status:
        head, ancestors = self.replica.head, self.replica.progress.ancestors
        return Status(
            role=self.node.gate.role,
            activity=self.activity,
            device=self.handover.device[:64] if self.handover else "cpu",
            fingerprint=self._fingerprint,
            head=head,
            lineage=ancestors[:LINEAGE_LENGTH],
            orders=self.node.gate.orders.serial,
            reachable=self.node.reachable,
            bandwidth=self.averager.bandwidth,
            has_diverged=bool(self.handover and self.handover.is_loaded and self.handover.contributor.has_diverged),
            pending_samples=self.outbox.pending_samples if self.outbox else 0,
            samples_per_second=self.samples_per_second if self.activity == "training" else 0.0,
            claims=spans.cover(claims.held, MAX_CLAIMS) if (claims := self.handover and self.handover.claims) else (),
        )

    async def join(self) -> None:
        await preflight(self.node, self.roster.board, self.run, self._fingerprint)
        await self.averager.open()
        await self._matchmaker.lobby.open()
        for service in (self._donor, self.history):
            await service.open(self.node.transport)
        await self.roster.publish()
        self.roster.refresh()
        jobs = self.roster.beat(), self.roster.listen(), self._follow_claims(), self._live(), self._has_left()
        self.node.keep_running(first_of(*jobs))

    async def leave(self) -> None:
        self.is_leaving = True
        await asyncio.wait([self.roster.publish()], timeout=0.5)
        self._said_goodbye.set()
        self.history.close()

    async def linger(self) -> None:
        """Stay until the others have the last step too, since they may need this peer's share of it."""
        deadline, parents = time.monotonic() + self.run.averaging.allreduce_timeout, self.replica.progress.ancestors[:1]
        await asyncio.sleep(self.roster.period)  # and until the last report has gone out
        while time.monotonic() < deadline and any(s.head.digest in parents for s in self.roster.statuses.values()):
            await self.roster.changed.wait(self.roster.period)

    async def start_generation(self, restore: Callable[[], None]) -> None:
        """Replace the state, between rounds, with one that the others will then download."""
        async with self._changing_state:
            await asyncio.to_thread(restore)
            self._donor.forget()
        self._announce()

    async def _has_left(self) -> None:
        await self._said_goodbye.wait()

    async def _live(self) -> None:
        while True:
            self._adopt_amendments()
            agreed = self.behind()
            if agreed:
                await self._reach(agreed)
                continue
            self._set_synced(self.is_synced or self._has_met_the_run())
            if self.activity in ("training", "serving", "paused"):
                await self._take_part()
            else:
                await self.roster.changed.wait(self.roster.period)

    @property
    def _is_outdated(self) -> bool:
        return len(self.node.gate.orders.amendments) > self._revision

    def _adopt_amendments(self) -> None:
        """Between rounds."""
        if self._is_outdated:
            self._revisions.extend(self.node.gate.orders.amendments)
            self._revision = self._revisions.latest
            self.run = self._revisions[self._revision]
            averaging = self.run.averaging
            self.roster.settings = self.reputation.settings = averaging
            self.averager.settings = self._matchmaker.settings = averaging
            self.node.transport.silence = averaging.allreduce_timeout
            self.roster.total_steps = self._revisions.most_steps
            self._announce()

    def behind(self) -> Head | None:
        """The agreed state, if this peer has yet to reach it."""
        agreed = self.roster.agreed
        return None if agreed is None or self.replica.descends_from(agreed.digest) else agreed

    def _has_met_the_run(self) -> bool:
        """Silence is never taken as leave to start a second run, or to go on from an old checkpoint."""
        others = [status for peer, status in self.roster.statuses.items() if peer != self.node.name]
        if any(status.activity != "syncing" for status in others):
            return True
        if self.node.gate.role == "auxiliary":  # after a restart, the trainers need time to find it again
            return not self.replica.head.step or time.monotonic() - self._started > 2 * self.roster.lifetime
        return all(status.role != "auxiliary" for status in others) and bool(others or not self.node.contacts)

    async def _reach(self, agreed: Head) -> None:
        if await self._catch_up.replay(agreed):
            return
        await self.roster.changed.wait(self.roster.period)
        if self._is_outdated or (self.behind() != agreed and self.is_synced):
            return  # a passing disagreement is not worth a download
        if self.is_synced and agreed.generation == self.replica.head.generation:
            self.reputation.bad_reducers.add(self.averager.last_reducers)  # one may have told members different things
        self._set_synced(False)
        async with self._changing_state:
            if await self._catch_up.download(self.behind() or agreed):
                self._donor.forget()
                self._announce()

    async def _take_part(self) -> None:
        head = self.replica.head

        async def overtaken() -> None:
            while not self.behind() and self.replica.head == head and not (self.halted or self._is_outdated):
                await self.roster.changed.wait(self.roster.period)

        if (group := await first_of(self._matchmaker.find_group(self._revision), overtaken())) is None:
            return
        self.reporter.note_attempt()
        self.is_averaging = True
        try:
            update = await self.averager.average(group, self.stirred.set)
            await self._apply(replace(update, tally=update.tally.model_copy(update={"revision": self._revision})))
        except RoundFailed as failure:
            if isinstance(failure, ImplausibleMean):
                self.reputation.bad_reducers.add(self.averager.last_reducers)
            log.info("The round for step %d failed, and will be done again: %s", head.step + 1, failure)
            self.roster.publish()
        finally:
            self.is_averaging = False
            self.stirred.set()

    async def _apply(self, update: Update) -> None:
        tally = update.tally
        async with self._changing_state:
            if tally.parent != self.replica.head.digest:
                raise RoundFailed("the run was rolled back")
            if tally.revision > self._revision:
                raise RoundFailed("this peer has yet to hear of an amendment")
            if tally.counted:
                await asyncio.to_thread(update.decode_into, self.replica)
            self._matchmaker.check_promises(tally)
            self.reputation.note(tally, self.roster.authors, self.replica.head.step + 1)
            work = self.outbox.settle(tally, self.node.name) if self.outbox else None
            if reason := tally.rejected.get(self.node.name):
                log.warning("The swarm left this peer's work out: %s", reason)
            if not tally.counted:
                raise RoundFailed("too few samples arrived")
            await asyncio.to_thread(self._step, update)
        self.reporter.report(tally, work)
        self._announce()

    def _step(self, update: Update) -> None:
        if (revision := update.tally.revision) > self._revisions.in_force:
            changes = "; ".join(map(str, self.node.gate.orders.amendments[self._revisions.in_force : revision]))
            log.info("Revision %d is in force from step %d: %s", revision, self.replica.head.step + 1, changes)
        self._revisions.in_force = revision
        self._donor.keep(update)
        self.replica.step(update.tally.counted, update.tally.spans, update.tally.credit)

    def _set_synced(self, is_synced: bool) -> None:
        if is_synced != self.is_synced:
            self._update_outlook()
            self.is_synced = is_synced
            self._announce()

    def _announce(self) -> None:
        self.roster.publish()
        self.roster.refresh()
        self.stirred.set()

    async def _follow_claims(self) -> None:
        while True:
            self._update_outlook()
            await self.roster.changed.wait()

    def _update_outlook(self) -> None:
        if self.handover and self.handover.claims:
            horizon = round(self.samples_per_second * self.roster.period * _HEARTBEATS_RESERVED)
            claims = {peer: status.claims for peer, status in self.roster.statuses.items() if status.role == "trainer"}
            self.handover.claims.outlook = Outlook.of(self.node.name, claims, self.replica.progress.seen, horizon)
