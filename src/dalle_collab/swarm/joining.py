"""From a peer's settings to a connected node."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dalle_collab.config.peer import PeerSettings
from dalle_collab.config.run import RunSettings
from dalle_collab.records import Role
from dalle_collab.swarm.node import Node
from dalle_collab.trust.keys import Key
from dalle_collab.trust.passes import Gate


@dataclass(frozen=True)
class Membership:
    node: Node
    run: RunSettings
    """The organiser's settings where the run has one, or else this peer's own."""


@contextmanager
def join(settings: PeerSettings, role: Role, run: RunSettings) -> Iterator[Membership]:
    gate = Gate(Key.load_or_create(settings.identity_of(role)), role, settings.name)
    with Node(settings, gate, settings.initial_peers) as node:
        yield Membership(node, run)
