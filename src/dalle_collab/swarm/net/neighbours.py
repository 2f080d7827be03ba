"""Finding the run's other peers at the start, and again whenever one has gone."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from itertools import starmap

from hivemind.dht.node import DHTNode
from hivemind.p2p import PeerID

from dalle_collab.swarm.net import addresses, handshake
from dalle_collab.swarm.net.channel import CallFailed
from dalle_collab.swarm.net.tasks import BackgroundTasks, first_of
from dalle_collab.swarm.net.transport import Transport
from dalle_collab.util.errors import UserError

log = logging.getLogger(__name__)

RECONNECT_PERIOD = 2.0
_FEW_NEIGHBOURS = 4  # with more, one that has gone is missed less
_RETRIED_AT_ONCE = 3  # when all seem gone they may only be busy

Application = Callable[[Transport, str], Awaitable[None]]
"""Obtains a credential from an initial peer, before the first guarded call."""


class Neighbours:
    def __init__(
        self,
        transport: Transport,
        initial_peers: dict[str, list[str]],
        unnamed: set[str],
        book: addresses.AddressBook,
        apply: Application | None,
    ) -> None:
        """Each of the `unnamed` places moves to `initial_peers` once it is known who answers there."""
        self._transport, self._initial_peers, self._book, self._apply = transport, initial_peers, book, apply
        self._unnamed = unnamed
        self._background = BackgroundTasks()
        self._dismissal: UserError | None = None

    async def meet(self, own_addresses: list[str]) -> dict[str, bool]:
        """The peers that answer a greeting, initial peers first, and whether each can reach this one."""
        answers: dict[str, bool] = {}
        refusals: list[UserError] = []
        answered = asyncio.Event()

        async def meet_one(peer: str, places: list[str]) -> None:
            try:
                answers[peer] = await self._greet(peer, places, own_addresses)
                answered.set()
            except CallFailed as error:
                log.debug("%s did not answer the greeting: %s", peer, error)
            except UserError as refusal:
                if peer in self._initial_peers:  # the others may belong to an earlier run
                    refusals.append(refusal)

        async def meet_at(place: str) -> None:
            if peer := await self._identify(place):
                await meet_one(peer, [place])

        async def meet_all() -> None:
            await asyncio.gather(*starmap(meet_one, self._known().items()), *map(meet_at, self._unnamed))

        async def a_moment_after_the_first_answer() -> None:
            await answered.wait()
            await asyncio.sleep(1.0)

        await first_of(meet_all(), a_moment_after_the_first_answer())
        if not answers and refusals:
            raise refusals[0]
        return dict(sorted(answers.items(), key=lambda answer: answer[0] not in self._initial_peers))

    async def stay_connected(self, dht: DHTNode, own_addresses: list[str]) -> None:
        """Keep trying the peers that have gone, so that a restarted peer or a healed partition is found again."""
        table = dht.protocol.routing_table
        port = next(filter(None, map(addresses.tcp_port, own_addresses)), 0)
        while not self._dismissal:
            neighbours = [peer.to_base58() for peer in table.peer_id_to_uid]
            self._book.remember(port, await self._transport.connections(neighbours[: addresses.MAX_REMEMBERED]))
            for place in self._unnamed:
                self._background.start(place, self._identify(place))
            gone = {peer: places for peer, places in self._known().items() if PeerID.from_base58(peer) not in table}
            some = random.sample(list(gone), min(len(gone), _RETRIED_AT_ONCE))
            for peer in {*some, *(gone.keys() & self._initial_peers.keys())}:
                self._background.start(peer, self._reconnect(dht, peer, gone[peer]))
            # A jam empties the table, which must not hasten the greetings. The timeout follows the size of the crowd.
            await asyncio.sleep(max(dht.protocol.wait_timeout, RECONNECT_PERIOD * len(neighbours) / _FEW_NEIGHBOURS))
        raise self._dismissal

    def _known(self) -> dict[str, list[str]]:
        return {**self._book.peers, **self._initial_peers}

    async def _identify(self, place: str) -> str | None:
        if (peer := await self._transport.who_is_at(place)) is None:
            return None
        self._unnamed.discard(place)
        if peer == self._transport.gate.identity.name:
            return None
        self._initial_peers.setdefault(peer, []).append(place)
        return peer

    async def _greet(self, peer: str, places: list[str], own_addresses: list[str]) -> bool:
        """Whether `peer` can reach this one."""
        if not await self._transport.dial(peer, places):
            raise CallFailed("cannot be dialled")
        await handshake.check_version_and_clock(self._transport, peer)
        if self._apply and peer in self._initial_peers:
            await self._apply(self._transport, peer)
        return await handshake.ask_if_reachable(self._transport, peer, own_addresses)

    async def _reconnect(self, dht: DHTNode, peer: str, places: list[str]) -> None:
        try:
            await self._greet(peer, places, [])
            await dht.protocol.call_ping(PeerID.from_base58(peer))
        except (CallFailed, UserError) as error:
            # To a banned peer everyone seems to have left, and it would train on alone. Only the word of a peer that
            # it joined through counts, or any member could send the others home.
            if isinstance(error, handshake.Dismissed) and peer in self._initial_peers:
                self._dismissal = error
