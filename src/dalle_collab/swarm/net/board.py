"""Signed, schema-checked records in hivemind's DHT."""

import asyncio
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass

import msgpack
from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import DHTRecord, RecordValidatorBase
from hivemind.p2p import PeerID

from dalle_collab.records import MAX_PICTURE_BYTES, Author, Evaluation, Notice, Record, Status
from dalle_collab.swarm.net.tasks import BackgroundTasks, Signal
from dalle_collab.trust.keys import Signed
from dalle_collab.trust.passes import CLOCK_TOLERANCE, PASS_SECONDS, Gate, Refused

REPLICAS = 3
MAX_LIFETIME = PASS_SECONDS / 2
"""A record never outlives the pass inside it."""
POLLS_PER_LOOKUP = 5  # each holder that a lookup meets sends every record
_LOOKUP_SECONDS, _ANSWER_SECONDS = 5.0, 3.0
_KINDS: dict[str, tuple[type[Record], int]] = {
    Status.tag: (Status, 2**12),
    Notice.tag: (Notice, 2**18),
    Evaluation.tag: (Evaluation, MAX_PICTURE_BYTES + 2**15),
}
"""Each kind of record, with the most bytes that it may take."""


class Posting(Record):
    """What is signed. Naming the topic and the expiry stops a record from being moved or prolonged."""

    tag = "Posting"

    run: str
    kind: str
    expires: float
    signed_pass: bytes
    body: bytes


@dataclass(frozen=True)
class Entry[Kind: Record]:
    record: Kind
    signed_pass: bytes
    expires: float
    received: float
    """By this process's monotonic clock."""
    stored: bytes


def _key(run: str, kind: str) -> DHTID:
    return DHTID.generate(source=f"{run}/{kind}")


def seal(gate: Gate, run: str, record: Record, expires: float) -> DHTRecord:
    kind = record.tag
    posting = Posting(run=run, kind=kind, expires=expires, signed_pass=gate.own_pass(), body=record.to_bytes())
    value = gate.identity.sign(posting).to_bytes()
    return DHTRecord(_key(run, kind).to_bytes(), msgpack.packb(gate.identity.name), value, expires)


class Inbox(RecordValidatorBase):
    """Checks each record that reaches this peer, and keeps every author's latest."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.changed = Signal()
        self._entries: dict[bytes, dict[str, Entry]] = defaultdict(dict)

    def validate(self, record: DHTRecord) -> bool:
        try:
            self._take(record)
        except ValueError, TypeError, KeyError, Refused:
            return False
        return True

    def read[Kind: Record](self, run: str, kind: type[Kind]) -> dict[Author, Entry[Kind]]:
        """The live records of authors who are admitted at this moment."""
        entries, now, admitted = self._entries[_key(run, kind.tag).to_bytes()], time.time(), {}
        for peer, entry in list(entries.items()):
            try:
                if entry.expires < now:
                    del entries[peer]
                else:
                    admitted[self.gate.admit(peer, entry.signed_pass)] = entry
            except Refused:
                continue
        return admitted

    def _take(self, record: DHTRecord) -> None:
        peer = msgpack.unpackb(record.subkey)
        known = self._entries.get(record.key, {}).get(peer)
        if known and (known.stored, known.expires) == (record.value, record.expiration_time):
            return
        signed = Signed.from_bytes(record.value)
        posting = signed.open(Posting)
        kind, size_limit = _KINDS[posting.kind]
        if len(posting.body) > size_limit or posting.expires > time.time() + MAX_LIFETIME + 2 * CLOCK_TOLERANCE:
            raise ValueError("too large, or too long-lived")
        place = (signed.signer, _key(posting.run, posting.kind).to_bytes(), posting.expires)
        if place != (peer, record.key, record.expiration_time):
            raise ValueError("not stored as it was signed")
        role, content = self.gate.authenticate(peer, posting.signed_pass).author.role, kind.from_bytes(posting.body)
        if role == "monitor" or role != getattr(content, "role", role) or (kind is Notice and role != "auxiliary"):
            raise ValueError("the author's role may not write this")
        if not known or known.expires < posting.expires:
            entry = Entry(content, posting.signed_pass, posting.expires, time.monotonic(), record.value)
            self._entries[record.key][peer] = entry
            self.changed.fire()


class Board:
    """One run's records.

    `DHTNode.store` and `get` search the network on every call and wait for its slowest node. Records are read and
    written all the time, so the board remembers which nodes hold each key and talks to those in the background.
    """

    def __init__(self, dht: DHTNode, inbox: Inbox, run: str) -> None:
        self._dht, self._inbox, self._run = dht, inbox, run
        self.changed, self._lookup_period = inbox.changed, _LOOKUP_SECONDS
        self._holders: dict[DHTID, list[PeerID]] = {}
        self._looked_up: dict[DHTID, float] = {}
        self._turns: dict[DHTID, itertools.count[int]] = defaultdict(itertools.count)
        self._latest: dict[DHTID, DHTRecord] = {}
        self._background = BackgroundTasks()

    def pace(self, period: float) -> None:
        """Records will be polled this often. A holder that is busy has as long to answer, since giving up on it brings
        lookups and greetings, which make it busier. A newcomer to a jam has yet to see the crowd and take its pace, so
        the wait also grows with the time that calls have been taking."""
        transport = self._dht.protocol.p2p
        self._lookup_period = max(_LOOKUP_SECONDS, POLLS_PER_LOOKUP * period)
        self._dht.protocol.wait_timeout = max(_ANSWER_SECONDS, period, min(4 * transport.latency, transport.silence))

    def read[Kind: Record](self, kind: type[Kind]) -> dict[Author, Entry[Kind]]:
        return self._inbox.read(self._run, kind)

    def post(self, record: Record, lifetime: float) -> asyncio.Future[list[None]]:
        """Publish in the background. Await the result to know that the holders have answered."""
        key = _key(self._run, record.tag)
        expires = time.time() + min(lifetime, MAX_LIFETIME)
        if key in self._latest:  # the DHT keeps whichever record expires last
            expires = max(expires, self._latest[key].expiration_time + 1e-3)
        self._latest[key] = seal(self._inbox.gate, self._run, record, expires)
        self._inbox.validate(self._latest[key])
        stores = [
            self._background.start(("store", key, peer), self._store(key, peer)) for peer in self._holders_of(key)
        ]
        return asyncio.gather(*stores, return_exceptions=True)

    def poll(self, kind: type[Record]) -> None:
        """Ask one holder for news, in the background."""
        key = _key(self._run, kind.tag)
        if others := [peer for peer in self._holders_of(key) if peer != self._dht.peer_id]:
            peer = others[next(self._turns[key]) % len(others)]
            self._background.start(("find", key, peer), self._find(key, peer))

    async def search(self, *kinds: type[Record]) -> None:
        """Ask the whole network, and wait for its answer."""
        await asyncio.gather(*(self._look_up(_key(self._run, kind.tag)) for kind in kinds))

    def _holders_of(self, key: DHTID) -> list[PeerID]:
        if key not in self._looked_up or time.monotonic() - self._looked_up[key] >= self._lookup_period:
            self._background.start(("look up", key), self._look_up(key))
        return self._holders.get(key, [])

    async def _look_up(self, key: DHTID) -> None:
        # Every node that is asked for neighbours sends its records along, and they pass through the inbox.
        found = await self._dht.find_nearest_nodes(
            [key], k_nearest=2 * REPLICAS, beam_size=2 * REPLICAS, exclude_self=self._dht.protocol.client_mode
        )
        table, before = self._dht.protocol.routing_table, self._holders.get(key, [])
        answered = [peer for node, peer in found[key].items() if node in table or peer == self._dht.peer_id]
        self._holders[key], self._looked_up[key] = answered[:REPLICAS], time.monotonic()
        for peer in self._holders[key]:
            if key in self._latest and peer not in before:
                self._background.start(("store", key, peer), self._store(key, peer))

    async def _store(self, key: DHTID, peer: PeerID) -> None:
        sent, name = None, self._inbox.gate.identity.name
        while sent is not self._latest[key]:
            sent = self._latest[key]
            if peer == self._dht.peer_id:
                self._dht.protocol.storage.store_subkey(key, name, sent.value, sent.expiration_time)
            elif await self._dht.protocol.call_store(peer, [key], [sent.value], sent.expiration_time, [name]) is None:
                return self._forget(key, peer)
        return None

    async def _find(self, key: DHTID, peer: PeerID) -> None:
        if await self._dht.protocol.call_find(peer, [key]) is None:
            self._forget(key, peer)

    def _forget(self, key: DHTID, peer: PeerID) -> None:
        self._holders[key] = [holder for holder in self._holders[key] if holder != peer]
        self._looked_up.pop(key, None)
