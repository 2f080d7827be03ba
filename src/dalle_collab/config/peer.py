"""Peer settings: what is local to one machine."""

from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path
from pydantic import Field, SecretStr

from dalle_collab.config.base import Settings

Precision = Literal["auto", "fp32", "bf16", "fp16"]


def default_cache_dir() -> Path:
    return user_cache_path("dalle-collab")


class PeerSettings(Settings):
    """What every process that joins the DHT has."""

    join: SecretStr | None = None
    """An invite, or a file that holds one."""
    initial_peers: tuple[str, ...] = ()
    """Addresses of peers that are already in the run."""
    authorize: bool = True
    """False makes the run open: anyone who can reach it may take part."""
    client_mode: bool | None = None
    """Accept no incoming connections. By default the peer finds out whether it is reachable."""
    host_maddrs: tuple[str, ...] = ()
    """Addresses to listen on."""
    announce_maddrs: tuple[str, ...] = ()
    """Addresses at which others reach this peer, if they differ from those it listens on."""
    use_ipfs: bool = False
    """Find the run's peers through the public IPFS network."""
    open_router_port: bool = False
    """Ask the router to forward a port, by UPnP or NAT-PMP."""
    identity_path: Path | None = None
    """This peer's private key, made if it is missing. By default it is kept in output_dir."""
    output_dir: Path = Path("outputs")
    """Where this peer keeps what it writes."""
    cache_dir: Path = Field(default_factory=default_cache_dir)
    """Where downloads are kept."""
    hooks: tuple[str, ...] = ()
    """Your own hooks, each as module:Class."""
