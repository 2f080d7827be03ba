"""Forming the next round: who leads it, when it starts, and who reduces what."""

import asyncio
import math
import statistics
import time
from collections.abc import Mapping
from contextlib import suppress

from dalle_collab.config.run import AveragingSettings
from dalle_collab.records import Head, Status
from dalle_collab.replica.state import Replica
from dalle_collab.swarm.averaging.lobby import Group, Lobby
from dalle_collab.swarm.averaging.messages import MAX_MEMBERS, Plan, Tally, Ticket
from dalle_collab.swarm.averaging.planning import FAN_OUT, choose_bits, divide, precisions
from dalle_collab.swarm.averaging.reputation import Reputation
from dalle_collab.swarm.averaging.wire import Wire
from dalle_collab.swarm.membership.roster import Roster
from dalle_collab.swarm.net.tasks import first_of
from dalle_collab.swarm.net.transport import Transport
from dalle_collab.util.files import derive_seed

_PRESENT = ("training", "serving", "paused")


class Matchmaker:
    def __init__(
        self,
        transport: Transport,
        roster: Roster,
        replica: Replica,
        reputation: Reputation,
        settings: AveragingSettings,
        reduces: bool,
    ) -> None:
        self._roster, self._replica, self._reputation, self.settings = roster, replica, reputation, settings
        self._transport, self._me, self._reduces = transport, transport.gate.identity.name, reduces
        self._promised: dict[str, int] = {}
        self._last_members: dict[str, tuple[str, ...]] = {}
        """Of the last group, by the digest of the state that it formed on."""
        self._last_reducers: set[str] = set()
        self.lobby = Lobby(transport, roster.changed.fire)

    async def find_group(self, revision: int) -> Group | None:
        """Of peers on this state and revision. None if the leader changed or failed, and the caller should retry."""
        head = self._replica.head
        if group := await self._form_group(head, revision):
            self._last_members = {head.digest: group.members}
        return group

    async def _form_group(self, head: Head, revision: int) -> Group | None:
        leader, topic = self._leader(), bytes.fromhex(head.digest) + revision.to_bytes(4)
        if leader is None:
            await self._tick()
            return None
        if leader == self._me:
            return await first_of(
                self.lobby.lead(topic, lambda: self._plan_when_due(head)), self._deposed(leader, head)
            )

        async def follow() -> Group | None:
            if (group := await self.lobby.follow(leader, topic, self._own_ticket().to_bytes())) is None:
                if not await self._transport.dial(leader, []):
                    self._reputation.bad_leaders.add([leader])
                await asyncio.sleep(self._roster.period)
            return group

        return await first_of(follow(), self._deposed(leader, head))

    def check_promises(self, tally: Tally) -> None:
        """After a round that this peer led: whoever brought far less than their heartbeat said is believed less."""
        promised, self._promised = self._promised, {}
        if tally.counted:
            self._reputation.boasters.add(peer for peer in promised if tally.counted.get(peer, 0) < promised[peer] // 2)
        elif promised:
            self._reputation.boasters.add([max(promised, key=promised.__getitem__)])

    @property
    def _due_samples(self) -> float:
        return self.settings.target_batch_size / len(self._replica.rule.fragments)

    def _own_ticket(self) -> Ticket:
        complaints = tuple(self._reputation.bad_reducers.current())[:MAX_MEMBERS]
        return Ticket(reduces=self._reduces, samples=self._roster.own_status().pending_samples, complaints=complaints)

    def _present(self) -> dict[str, Status]:
        """The peers that are on this state, or are finishing the step that led to it. Rounds can be quicker than
        heartbeats, so having been in the last one shows it too."""
        recent = (self._replica.head.digest, *self._replica.progress.ancestors[:2])
        were_here = {peer for digest in recent for peer in self._last_members.get(digest, ())}
        return {
            peer: status
            for peer, status in self._roster.statuses.items()
            if (status.head.digest in recent or peer in were_here)
            and status.activity in _PRESENT
            and not self._reputation.is_excluded(self._roster.authors[peer])
        }

    def _seniority(self, peer: str) -> tuple[bool, int]:
        return self._roster.statuses[peer].role != "auxiliary", derive_seed(peer)

    def _leader(self) -> str | None:
        able = {peer for peer, status in self._present().items() if status.reachable}
        return min(able - self._reputation.bad_leaders.current(), key=self._seniority, default=None)

    async def _tick(self) -> None:
        await self._roster.changed.wait(self._roster.period / 8)

    def _expected_samples(self, peers: Mapping[str, Ticket | None], head: Head) -> dict[str, int]:
        authors, boasters = self._roster.authors, self._reputation.boasters.current()
        turns, claimed = len(self._replica.rule.fragments), {}
        for peer, ticket in peers.items():
            claimed[authors[peer]] = max(
                self._roster.expected_samples(peer, head, turns), ticket.samples if ticket else 0
            )
        expected = self._reputation.allow(claimed, turns)
        believed = [peer for peer in peers.keys() - boasters if self._roster.statuses[peer].activity == "training"]
        limit = max((expected[peer] for peer in believed), default=math.inf)
        return {peer: int(min(samples, limit)) if peer in boasters else samples for peer, samples in expected.items()}

    async def _deposed(self, leader: str, head: Head) -> None:
        """Return once `leader` is no longer the one to follow, which includes sitting on a full batch."""
        overdue = 2 * self.settings.matchmaking_time + self.settings.allreduce_timeout
        not_due_at = time.monotonic()
        while self._leader() == leader:
            if sum(self._expected_samples(dict.fromkeys(self._present()), head).values()) < self._due_samples:
                not_due_at = time.monotonic()
            if leader != self._me and time.monotonic() - not_due_at > overdue:
                self._reputation.bad_leaders.add([leader])
            await self._roster.changed.wait(self._roster.period)

    async def _plan_when_due(self, head: Head) -> bytes:
        not_due_at, late, were_here = time.monotonic(), self._reputation.late_to_join, set[str]()
        while True:
            await self._tick()
            tickets, present = self._tickets(), self._present()
            joined, missing = set(tickets), present.keys() - tickets.keys()
            late.forgive(joined)
            late.add(were_here - joined)  # they hung up
            were_here = joined
            # With half of the peers, this group's step outranks any other; with fewer, it might fork the run.
            has_quorum = 2 * len(joined) > len(present)
            if not (
                self._roster.is_fresh
                and (has_quorum or self._roster.agreed == head)
                and sum((promised := self._expected_samples(tickets, head)).values()) >= self._due_samples
            ):
                not_due_at = time.monotonic()
            elif (has_quorum and missing <= late.current() | self._reputation.bad_leaders.current()) or (
                time.monotonic() - not_due_at > self.settings.matchmaking_time
            ):
                late.add(missing)
                if plan := self._plan(tickets):
                    self._promised, self._last_reducers = promised, {peer for peer, _ in plan.reducers}
                    return plan.to_bytes()

    def _tickets(self) -> dict[str, Ticket]:
        tickets = {self._me: self._own_ticket()}
        for peer, note in self.lobby.followers.items():
            with suppress(ValueError):
                tickets[peer] = Ticket.from_bytes(note)
        return {peer: ticket for peer, ticket in tickets.items() if peer in self._roster.statuses}

    def _plan(self, tickets: Mapping[str, Ticket]) -> Plan | None:
        statuses, authors = self._roster.statuses, self._roster.authors
        members = [p for p in sorted(tickets, key=self._seniority) if not self._reputation.is_excluded(authors[p])]
        trusted = [p for p in members if self.settings.reducers == "reachable" or statuses[p].role == "auxiliary"]
        willing = [peer for peer in trusted if tickets[peer].reduces and statuses[peer].reachable]
        complaints = {reducer for peer in members for reducer in tickets[peer].complaints}
        # A complaint costs a trainer its turn as reducer, but it takes two to unseat an auxiliary peer.
        blameless = [
            peer
            for peer in willing
            if peer not in complaints
            or (statuses[peer].role == "auxiliary" and sum(peer in t.complaints for t in tickets.values()) < 2)
        ]
        reducers = blameless or willing[:1] or [peer for peer in trusted if peer == self._me]
        if not reducers:
            return None
        trainers = [peer for peer in members if statuses[peer].role == "trainer"]
        relays = [p for p in trainers if tickets[p].reduces and statuses[p].reachable and p not in complaints]
        step_seconds = self._due_samples / max(sum(statuses[p].samples_per_second for p in trainers), 1e-3)
        uplink = statistics.median([statuses[peer].bandwidth for peer in trainers] or [0.0])

        def round_seconds(bits: int) -> float:
            return 2 * Wire.next_for(self._replica, bits).size / uplink if uplink else math.inf

        rule = self._replica.rule
        bits = choose_bits(precisions(rule, self.settings), len(trainers), round_seconds, step_seconds)
        bandwidths = {peer: statuses[peer].bandwidth for peer in reducers}
        return Plan(
            trainers=tuple(trainers),
            bits=bits,
            reducers=divide(Wire.next_for(self._replica, bits), len(members), bandwidths, self._last_reducers),
            relays=tuple(relays) if len(members) > FAN_OUT + 1 else (),
            patience=min(step_seconds / 2, 600) if self.settings.overlap or rule.is_local else 0.0,
        )
