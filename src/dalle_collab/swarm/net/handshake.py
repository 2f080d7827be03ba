"""What a newcomer asks the peer that it joins through: can we talk, am I admitted, and can others reach me?"""

import asyncio
import secrets
import socket
import time
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from dalle_collab.records import Count, Record
from dalle_collab.swarm.net.addresses import Endpoint, endpoint, resolve
from dalle_collab.swarm.net.channel import Channel, Declined
from dalle_collab.swarm.net.transport import Transport
from dalle_collab.trust.charter import TOO_OLD
from dalle_collab.trust.passes import BANNED, CLOCK_TOLERANCE, EXPIRED
from dalle_collab.util.errors import UserError

PROTOCOL_VERSION = 2
_DIAL_BACK_SECONDS = 2.0


class WrongClock(UserError):
    pass


class Dismissed(UserError):
    """A refusal that trying again will not change."""


class Hello(Record):
    """Every release must be able to read this, so it never changes."""

    version: Count
    time: float


class Whereabouts(Record):
    addresses: Annotated[tuple[Annotated[str, Field(max_length=256)], ...], Field(max_length=64)]


class Welcome(Record):
    reachable: bool


async def serve_greetings(transport: Transport) -> None:
    async def hello(channel: Channel) -> None:
        await channel.send(Hello(version=PROTOCOL_VERSION, time=time.time()))

    async def welcome(channel: Channel) -> None:
        claimed = list(filter(None, map(endpoint, (await channel.receive(Whereabouts)).addresses)))
        connections = (await transport.connections([channel.peer]))[channel.peer] if claimed else []
        hosts = {seen.host for address in connections if (seen := endpoint(address))}
        likely = [place for place in claimed if place.host in hosts or place.family.startswith("dns")][:4]
        await channel.send(Welcome(reachable=any(await asyncio.gather(*(_accepts(one, hosts) for one in likely)))))

    await transport.serve("hello", hello, guarded=False)
    await transport.serve("welcome", welcome, read_only=True)


async def check_version_and_clock(transport: Transport, peer: str) -> None:
    asked = time.time()
    async with transport.call(peer, "hello", guarded=False) as channel:
        hello = await channel.receive(Hello)
    if hello.version > PROTOCOL_VERSION:
        raise UserError(TOO_OLD)
    if hello.version < PROTOCOL_VERSION:
        raise UserError("the run uses an older dalle-collab; ask the organiser which release to install")
    ahead = min(max(hello.time, asked), time.time()) - hello.time
    if abs(ahead) > CLOCK_TOLERANCE:
        raise WrongClock(
            f"this machine's clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the run's; "
            "turn on network time (on Linux: timedatectl set-ntp true) and join again"
        )


async def ask_if_reachable(transport: Transport, peer: str, addresses: list[str]) -> bool:
    """This is the first guarded call, so it is also where a newcomer learns that it is not admitted."""
    try:
        async with transport.call(peer, "welcome") as channel:
            await channel.send(Whereabouts(addresses=tuple(addresses[:64])))
            return (await channel.receive(Welcome)).reachable
    except Declined as refusal:
        raise refused(refusal) from refusal


def refused(refusal: Declined) -> UserError:
    return (Dismissed if str(refusal) in (BANNED, EXPIRED) else UserError)(f"the run refused this peer: {refusal}")


async def _accepts(place: Endpoint, callers_hosts: set[str]) -> bool:
    """Only the host that the call came from is dialled, so nobody can aim this peer at a third party."""
    with suppress(OSError):
        async with asyncio.timeout(_DIAL_BACK_SECONDS):
            for host in callers_hosts.intersection(await asyncio.to_thread(resolve, place)):
                await (_knock_on_quic if place.is_quic else _knock_on_tcp)(host, place.port)
                return True
    return False


async def _knock_on_tcp(host: str, port: int) -> None:
    _, writer = await asyncio.open_connection(host, port)
    writer.close()


async def _knock_on_quic(host: str, port: int) -> None:
    """A server answers a full-sized packet of an unknown version with the versions that it has (RFC 9000, 6.1)."""
    loop = asyncio.get_running_loop()
    packet = (b"\xc0\x1a\x2a\x3a\x4a" + 2 * (b"\x08" + secrets.token_bytes(8))).ljust(1200, b"\0")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.setblocking(False)
        await loop.sock_connect(probe, (host, port))
        for _ in range(3):  # any one may be lost
            await loop.sock_sendall(probe, packet)
        await loop.sock_recv(probe, 1500)
