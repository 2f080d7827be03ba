"""This process's place in the network: the libp2p daemon and a DHT node, on an event loop of their own.

Everything runs in this process, so there is no fork, no shared memory, and no child but the daemon, which exits by
itself when its parent does.
"""

import asyncio
import concurrent.futures
import fcntl
import logging
import random
import tempfile
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Any, Self

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2PDaemonError, PeerID

from dalle_collab.config.peer import PeerSettings
from dalle_collab.swarm.net import addresses, handshake
from dalle_collab.swarm.net.board import REPLICAS, Board, Inbox
from dalle_collab.swarm.net.channel import CallFailed, Throttle
from dalle_collab.swarm.net.locator import Locator
from dalle_collab.swarm.net.neighbours import RECONNECT_PERIOD, Application, Neighbours
from dalle_collab.swarm.net.tasks import first_of
from dalle_collab.swarm.net.transport import Transport
from dalle_collab.trust.passes import Gate
from dalle_collab.util import liveness
from dalle_collab.util.errors import Outage, UserError

log = logging.getLogger(__name__)

_ADDRESS_PERIOD = 5.0


class Node:
    """A context manager. `services` are opened before any greeting is answered, so no newcomer finds one missing."""

    transport: Transport
    dht: DHTNode
    reachable: bool
    addresses: list[str]
    """Where others can find this peer."""
    contacts: list[str]
    """The peers that answered when this one joined."""

    def __init__(
        self,
        settings: PeerSettings,
        gate: Gate,
        initial_peers: Sequence[str],
        apply: Application | None = None,
        services: Sequence[Callable[[Transport], Awaitable[None]]] = (),
    ) -> None:
        self.settings, self.gate, self.name = settings, gate, gate.identity.name
        self.failure: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Holds the error that ended a vital background job."""
        self._apply, self._services = apply, services
        self.initial_peers, self._unnamed = addresses.by_peer(initial_peers)
        self.initial_peers.pop(self.name, None)
        self._book = addresses.AddressBook(settings.output_dir / f"{gate.role}.peers.json")
        self._inbox = Inbox(gate)
        self._loop = asyncio.new_event_loop()
        self._cleanup, self._has_stopped = ExitStack(), False

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._take_folder(cleanup)
            sockets = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=liveness.scratch_prefix())))
            threading.Thread(target=self._run_loop, name="swarm", daemon=True).start()
            cleanup.callback(self._stop)
            self.run(self._start(sockets))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def board(self, run: str) -> Board:
        return Board(self.dht, self._inbox, run)

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the node's loop, from another thread, and wait for it."""
        if self._has_stopped:
            coroutine.close()
            raise UserError("this peer has left the run")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def soon(self, callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop is closed once this peer has left
            self._loop.call_soon_threadsafe(callback, *arguments)

    def keep_running(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Start a job that this peer cannot do without. Its error surfaces through `failure`."""

        def report(job: concurrent.futures.Future[None]) -> None:
            if not job.cancelled() and (error := job.exception()) and not self.failure.done():
                self.failure.set_exception(error)

        asyncio.run_coroutine_threadsafe(coroutine, self._loop).add_done_callback(report)

    def check(self) -> None:
        if self.failure.done():
            self.failure.result()

    def add_initial_peers(self, more: Sequence[str]) -> None:
        for peer, places in addresses.by_peer(more)[0].items():
            if peer != self.name:
                self.initial_peers[peer] = list(dict.fromkeys([*places, *self.initial_peers.get(peer, ())]))

    def nobody_answers(self) -> Outage:
        places = ", ".join(self._initial_places())
        return Outage(
            f"no peer answers at {places}; check the address, that dalle-aux is running there, "
            "and that its port is open"
        )

    def _take_folder(self, cleanup: ExitStack) -> None:
        role, folder, key = self.gate.role, self.settings.output_dir, self.settings.identity_path
        # A key that is named does not move with the folder, so another folder would be no remedy.
        if role == "auxiliary" and key and not _lock(cleanup.enter_context(key.open("rb"))):
            raise UserError(f"another dalle-aux is already running as {key}; stop it first")
        folder.mkdir(parents=True, exist_ok=True)
        if not _lock(cleanup.enter_context((folder / f"{role}.lock").open("w"))):
            raise UserError(f"another {role} is using {folder}; give this one its own --output_dir")

    def _run_loop(self) -> None:
        self._loop.set_exception_handler(_report_unless_disconnected)
        with closing(self._loop):
            self._loop.run_forever()

    async def _start(self, sockets: Path) -> None:
        settings = self.settings
        client_mode = settings.client_mode or self.gate.role == "monitor"
        if client_mode and not (self._initial_places() or settings.use_ipfs):
            raise UserError("there is no run to connect to: pass --join INVITE or --initial_peers ADDRESS")
        self.gate.identity.save(sockets / "identity")
        try:
            self.transport = await Transport.start(
                self.gate,
                Throttle(settings.max_upload_mbps and settings.max_upload_mbps * 1e6 / 8),
                sockets,
                identity_path=str(sockets / "identity"),
                host_maddrs=None if client_mode else self._listen_on(),
                announce_maddrs=[addresses.parse(address) for address in settings.announce_maddrs],
                no_listen=client_mode,
                dht_mode="client" if settings.use_ipfs else "off",
                nat_port_map=settings.open_router_port,
                use_ipfs=settings.use_ipfs,
                use_auto_relay=settings.use_ipfs,
                startup_timeout=60,
            )
        except (P2PDaemonError, ValueError) as error:
            raise UserError(f"could not start networking: {error}") from error
        self.addresses = [] if client_mode else await self.transport.own_addresses()
        await Locator(self.transport, lambda: self.addresses).open()
        neighbours = Neighbours(self.transport, self.initial_peers, self._unnamed, self._book, self._apply)
        answers = await neighbours.meet(self.addresses)
        if not answers and self.gate.role != "auxiliary" and self._initial_places():
            raise self.nobody_answers()
        self.contacts = list(answers)
        is_told_so = settings.client_mode is False or self.gate.role == "auxiliary"
        self.reachable = not client_mode and (is_told_so or next(iter(answers.values()), True))
        self.dht = await DHTNode.create(
            p2p=self.transport,
            node_id=DHTID.generate(source=self.name),
            num_replicas=REPLICAS,
            client_mode=not self.reachable,
            record_validator=self._inbox,
            blacklist_time=RECONNECT_PERIOD,
            backoff_rate=1.0,
        )
        for service in (*self._services, handshake.serve_greetings):
            await service(self.transport)
        await asyncio.gather(*(self.dht.protocol.call_ping(PeerID.from_base58(peer)) for peer in self.contacts))
        if self.reachable:  # which makes it known; each node that it meets costs a search and a handshake
            await self.dht.find_nearest_nodes([self.dht.node_id], k_nearest=REPLICAS, beam_size=REPLICAS)
        self.keep_running(first_of(neighbours.stay_connected(self.dht, self.addresses), self._watch_daemon()))
        if not client_mode:
            self.keep_running(self._follow_addresses(is_told_so))

    def _initial_places(self) -> list[str]:
        return [*(place for places in self.initial_peers.values() for place in places), *sorted(self._unnamed)]

    def _listen_on(self) -> list[str]:
        settings = self.settings
        unguarded = settings.authorize and self.gate.organiser is None
        if unguarded and not all(addresses.is_loopback(addresses.parse(address)) for address in settings.host_maddrs):
            raise UserError(
                "a run without invites listens on loopback only; make one with dalle-collab init, "
                "or pass --authorize False to let anyone in"
            )
        if settings.host_maddrs:
            return [place for address in settings.host_maddrs for place in addresses.numeric(address)]
        run_is_at = [*settings.announce_maddrs, *self._initial_places()]
        is_rehearsal = self.gate.organiser and run_is_at and all(map(addresses.is_loopback, run_is_at))
        return addresses.listening(settings.announce_maddrs, self._book.port, bool(unguarded or is_rehearsal))

    async def _follow_addresses(self, is_told_so: bool) -> None:
        """A router maps a port some seconds after the start, and may later map another."""
        while True:
            await asyncio.sleep(_ADDRESS_PERIOD)
            # If nobody can be asked now, the change is still there at the next look.
            with suppress(CallFailed, UserError, OSError, EOFError):
                if set(current := await self.transport.own_addresses()) == set(self.addresses):
                    continue
                if not is_told_so and (asked := [*self.initial_peers, *self.contacts]):
                    self.reachable = await handshake.ask_if_reachable(self.transport, random.choice(asked), current)
                self.addresses = current
                if self.reachable:
                    log.info("Others can now reach this peer at %s", " ".join(current))

    async def _watch_daemon(self) -> None:
        await self.transport.daemon_exited()
        raise liveness.Setback("the libp2p daemon has stopped")

    def _stop(self) -> None:
        async def unwind() -> None:
            jobs = asyncio.all_tasks() - {asyncio.current_task()}
            for job in jobs:
                job.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(1.0):
                    if hasattr(self, "transport"):
                        await self.transport.shutdown()
                    await asyncio.gather(*jobs, return_exceptions=True)

        self._loop.set_exception_handler(lambda *_: None)  # calls that were cut short have nothing to report
        self._has_stopped = True
        asyncio.run_coroutine_threadsafe(unwind(), self._loop).result()
        self.soon(self._loop.stop)


def _lock(file: IO[Any]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # NFS cannot lock a file that is open only for reading
        return not isinstance(error, BlockingIOError)
    return True


def _report_unless_disconnected(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A broken connection fails its call. asyncio keeps a copy of that error, and may report it as never retrieved."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)
