"""Finding a peer by its id. libp2p's own DHT would do that for strangers too, so members ask one another."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from dalle_collab.records import Label, Record
from dalle_collab.swarm.net.channel import CallFailed, Channel, Declined
from dalle_collab.swarm.net.handshake import Whereabouts
from dalle_collab.swarm.net.tasks import BackgroundTasks
from dalle_collab.swarm.net.transport import Transport
from dalle_collab.trust.keys import is_key_name

_TURNS = 8


class Sought(Record):
    peer: Label


class Locator:
    """Whoever names a peer is connected to it, so the peers that last answered are the ones to ask."""

    def __init__(self, transport: Transport, own_addresses: Callable[[], list[str]]) -> None:
        self._transport, self._own_addresses, self._searches = transport, own_addresses, BackgroundTasks()

    async def open(self) -> None:
        self._transport.locate = self.locate
        await self._transport.serve("locate", self._answer, read_only=True)

    async def locate(self, peer: str) -> bool:
        return await asyncio.shield(self._searches.start(peer, self._search(peer)))

    async def _search(self, peer: str) -> bool:
        """The first guide usually knows. If it is slow, the swarm may be busy, so the next is not asked in haste."""
        guides = [guide for guide in self._transport.answered if guide != peer]
        attempts, patience = set[asyncio.Task[bool]](), self._transport.silence / _TURNS
        try:
            for _ in range(_TURNS):
                if guides:
                    attempts.add(asyncio.create_task(self._reach_through(guides.pop(), peer)))
                if not attempts:
                    break
                done, attempts = await asyncio.wait(attempts, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                if any(attempt.result() for attempt in done):
                    return True
            return False
        finally:
            for attempt in attempts:
                attempt.cancel()

    async def _reach_through(self, guide: str, peer: str) -> bool:
        with suppress(CallFailed, ValueError, LookupError):  # the last two are how a malformed address shows
            if addresses := (await self._ask(guide, peer)).addresses:
                return await self._transport.dial(peer, addresses)
        return False

    async def _ask(self, guide: str, peer: str) -> Whereabouts:
        async with self._transport.call(guide, "locate", search=False) as channel:
            await channel.send(Sought(peer=peer))
            return await channel.receive(Whereabouts)

    async def _answer(self, channel: Channel) -> None:
        """A connection does not show where its other end listens, so the peer itself is asked."""
        peer = (await channel.receive(Sought)).peer
        if peer == self._transport.gate.identity.name:
            places = tuple(address.rpartition("/p2p/")[0] for address in self._own_addresses()[:64])
            await channel.send(Whereabouts(addresses=places))
        elif is_key_name(peer) and await self._transport.connections([peer]):
            await channel.send(await self._ask(peer, peer))
        else:
            raise Declined("that peer is not connected to this one")
