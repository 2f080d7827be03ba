"""hivemind's libp2p transport, with every call passing through the gate.

hivemind's authorizer guards the DHT alone, its streams allocate whatever length the sender names, and its unary calls
share one reader task that dies if an answer arrives just as the call times out. So all calls, hivemind's own among
them, travel here as guarded and bounded streams.
"""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import DecodeError
from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, raise_if_failed, read_pbmsg_safe, write_pbmsg
from hivemind.proto.p2pd_pb2 import ConnectRequest, Request, Response, StreamOpenRequest
from hivemind.utils.multiaddr import Multiaddr

from dalle_collab.swarm.net.channel import CallFailed, Channel, Declined, Throttle
from dalle_collab.swarm.net.tasks import first_of
from dalle_collab.trust.keys import Key
from dalle_collab.trust.passes import Gate, Refused

log = logging.getLogger(__name__)

MAX_PASS_BYTES = 2048
MAX_CALLS_FROM_A_PEER = 128
_ANSWERS_KEPT = 4
_LATENCY_WEIGHT = 0.25
_RELAY_PROTOCOL = "/libp2p/circuit/relay/0.2.0/hop"
_DAEMON_ERRORS = (ControlFailure, P2PDaemonError, OSError, EOFError)
_PROTOBUF_MARK = b"p"  # an empty protobuf would otherwise look like a keep-alive

Handler = Callable[[Channel], Coroutine[Any, Any, None]]


class Transport(P2P):
    DHT_MODE_MAPPING = P2P.DHT_MODE_MAPPING | {"off": {}}

    gate: Gate
    throttle: Throttle
    silence: float
    """Seconds without a frame after which a call fails."""
    latency: float
    """The running mean of the seconds that the DHT's calls take, including those that were given up."""
    locate: Callable[[str], Awaitable[bool]]
    """Connects to a peer of which only the id is known."""
    answered: list[str]
    """The admitted peers that last answered a call, the latest last."""
    last_seen: dict[str, float]
    """When each invite last made a call."""
    _calls_from: dict[str, int]

    @classmethod
    async def start(cls, gate: Gate, throttle: Throttle, sockets: Path, **daemon_options: Any) -> Self:
        cls._UNIX_SOCKET_PREFIX = f"/unix{sockets}/"
        # The identity check starts a second daemon, which maps router ports whatever it is told.
        self = await cls.create(check_if_identity_free=False, auto_nat=False, **daemon_options)
        self.gate, self.throttle, self.silence, self._calls_from = gate, throttle, 10.0, {}
        self.answered, self.last_seen, self.latency = [], {}, 0.0
        # The daemon starts a relay at once, whatever its flags. Taking the protocol over is the way to remove it.
        await self.add_binary_stream_handler(_RELAY_PROTOCOL, _hang_up)
        await self.remove_binary_stream_handler(_RELAY_PROTOCOL)
        return self

    @staticmethod
    def _make_process_args(*arguments: Any, **flags: Any) -> list[str]:
        """Without this flag, for which hivemind has no option, a daemon that proves public starts another relay."""
        return P2P._make_process_args(*arguments, **flags, relayService=False)

    async def dial(self, peer: str, addresses: Collection[str]) -> bool:
        try:
            await self._connect(peer, addresses)
        except _DAEMON_ERRORS as error:
            log.debug("could not dial %s: %r", peer, error)
            return not addresses and await self.locate(peer)
        return True

    async def who_is_at(self, address: str) -> str | None:
        """The daemon dials only a peer that it can name, but a wrong name fails with the right one in the message."""
        try:
            await self._connect(Key().name, [address])
        except _DAEMON_ERRORS as error:
            if found := re.search(r"remote key matches (\w+)", str(error)):
                return found[1]
            log.debug("could not dial %s: %r", address, error)
        return None

    async def own_addresses(self) -> list[str]:
        return [str(address) for address in await self.get_visible_maddrs(latest=True)]

    async def connections(self, peers: Iterable[str]) -> dict[str, list[str]]:
        """Those of `peers` that are connected, with their addresses. Parsing everyone's would be slow."""
        wanted = {PeerID.from_base58(peer).to_bytes(): peer for peer in peers}
        found: dict[str, list[str]] = defaultdict(list)
        async with self._ask_daemon(Request(type=Request.LIST_PEERS)) as (response, _, _):
            for info in response.peers:
                if info.id in wanted:
                    found[wanted[info.id]] += (str(Multiaddr(address)) for address in info.addrs)
        return found

    async def daemon_exited(self) -> None:
        await self._child.wait()

    @asynccontextmanager
    async def call(self, peer: str, name: str, guarded: bool = True, search: bool = True) -> AsyncIterator[Channel]:
        """With `search`, a peer to which the daemon knows no way is looked for."""
        stream = StreamOpenRequest(peer=PeerID.from_base58(peer).to_bytes(), proto=[f"dalle/{name}"])
        request = Request(type=Request.STREAM_OPEN, streamOpen=stream)
        async with AsyncExitStack() as cleanup:
            try:
                async with asyncio.timeout(self.silence):
                    try:
                        _, reader, writer = await cleanup.enter_async_context(self._ask_daemon(request))
                    except ControlFailure:
                        if not (search and await self.locate(peer)):
                            raise
                        _, reader, writer = await cleanup.enter_async_context(self._ask_daemon(request))
            except _DAEMON_ERRORS as error:
                raise CallFailed(f"cannot be reached: {error}") from error
            channel = cleanup.enter_context(closing(Channel(peer, reader, writer, self.silence, self.throttle)))
            try:
                if guarded:
                    await channel.send_frame(self.gate.own_pass())
                    channel.check_greeting = partial(self._admit_answer, peer)
                yield channel
            except Refused as refusal:
                raise CallFailed(f"is not admitted: {refusal}") from refusal

    async def serve(self, name: str, handler: Handler, guarded: bool = True, read_only: bool = False) -> None:
        """Answer calls to `name`. A handler raises Declined to say no. Monitors may make `read_only` calls alone."""

        async def answer(channel: Channel) -> None:
            try:
                if self._calls_from[channel.peer] > MAX_CALLS_FROM_A_PEER:
                    raise Declined("too many calls at once")
                if guarded:
                    channel.caller = self.gate.admit(channel.peer, await channel.receive_frame(MAX_PASS_BYTES))
                    if channel.caller.invite != channel.peer:  # in an open run, there is no end to those
                        self.last_seen[channel.caller.invite] = time.time()
                    if channel.caller.role == "monitor" and not read_only:
                        raise Refused("a monitor's pass is read-only")
                    await channel.send_frame(self.gate.own_pass())
                await first_of(handler(channel), channel.keep_alive())
            except (Declined, Refused) as refusal:
                await channel.decline(str(refusal))
            # Closing first could reset the stream before the caller has read the answer.
            await first_of(channel.hung_up(), asyncio.sleep(10 * channel.silence))

        async def accept(info: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            channel = Channel(info.peer_id.to_base58(), reader, writer, self.silence, self.throttle)
            self._calls_from[channel.peer] = self._calls_from.get(channel.peer, 0) + 1
            try:
                with suppress(CallFailed, asyncio.CancelledError):
                    await answer(channel)
            finally:
                channel.close()
                if calls := self._calls_from.pop(channel.peer) - 1:
                    self._calls_from[channel.peer] = calls

        await self.add_binary_stream_handler(f"dalle/{name}", accept)

    async def add_protobuf_handler(
        self, name: str, handler: Any, input_protobuf_type: Any, *, stream_output: bool = False, **_: Any
    ) -> None:
        async def relay(channel: Channel, responses: Any) -> None:
            async with aclosing(responses):
                async for response in responses:
                    await channel.send_frame(_PROTOBUF_MARK + response.SerializeToString())

        async def answer(channel: Channel) -> None:
            frame = await channel.receive_frame()
            context = P2PContext(name, self.peer_id, PeerID.from_base58(channel.peer))
            try:
                request = input_protobuf_type.FromString(frame[1:])
                if stream_output:
                    await first_of(relay(channel, handler(request, context)), channel.hung_up())
                else:
                    await channel.send_frame(_PROTOBUF_MARK + (await handler(request, context)).SerializeToString())
            except CallFailed:
                raise
            except Exception as error:  # hivemind's handlers meet a malformed request with any exception at all
                raise Declined("malformed request") from error

        await self.serve(name, answer, read_only=name.endswith(("rpc_find", "rpc_ping")))

    async def call_protobuf_handler(self, peer_id: PeerID, name: str, input: Any, output_protobuf_type: Any) -> Any:
        asked = time.monotonic()
        answers = await self.iterate_protobuf_handler(peer_id, name, input, output_protobuf_type)
        try:
            return await anext(answers)
        finally:
            self.latency += _LATENCY_WEIGHT * (time.monotonic() - asked - self.latency)
            await answers.aclose()

    async def iterate_protobuf_handler(self, peer_id: PeerID, name: str, input: Any, output_protobuf_type: Any) -> Any:
        async def responses() -> AsyncIterator[Any]:
            try:
                async with self.call(peer_id.to_base58(), name) as channel:
                    await channel.send_frame(_PROTOBUF_MARK + input.SerializeToString())
                    while True:
                        yield output_protobuf_type.FromString((await channel.receive_frame())[1:])
            except (CallFailed, DecodeError) as error:
                raise P2PHandlerError(str(error)) from error

        return responses()

    async def _connect(self, peer: str, addresses: Iterable[str]) -> None:
        places = [Multiaddr(address).to_bytes() for address in addresses]
        request = ConnectRequest(peer=PeerID.from_base58(peer).to_bytes(), addrs=places)
        async with asyncio.timeout(self.silence), self._ask_daemon(Request(type=Request.CONNECT, connect=request)):
            pass

    def _admit_answer(self, peer: str, signed_pass: bytes) -> None:
        self.gate.admit(peer, signed_pass)
        self.answered = [*(other for other in self.answered if other != peer), peer][-_ANSWERS_KEPT:]

    @asynccontextmanager
    async def _ask_daemon(
        self, request: Request
    ) -> AsyncIterator[tuple[Response, asyncio.StreamReader, asyncio.StreamWriter]]:
        """hivemind leaves a failed request's connection to the garbage collector, which closes it from any thread."""
        reader, writer = await self._client.control.daemon_connector.open_connection()
        with closing(writer):
            await write_pbmsg(writer, request)
            response = Response()
            await read_pbmsg_safe(reader, response)
            raise_if_failed(response)
            yield response, reader, writer


async def _hang_up(_: StreamInfo, __: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.close()
