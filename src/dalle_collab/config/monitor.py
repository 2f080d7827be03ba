"""The monitor's peer settings."""

from pydantic import Field

from dalle_collab.config.peer import PeerSettings


class MonitorSettings(PeerSettings):
    refresh_period: float = Field(5.0, gt=0, le=3600)
    """Seconds between readings of the swarm."""
    wandb_project: str | None = None
    """The wandb project to log to."""
    port: int | None = Field(8421, ge=0, le=65535)
    """The web page's port. 0 picks a free one, and None serves no page."""
    host: str = "127.0.0.1"
    """The address that the page is served on. 0.0.0.0 shows it to everyone who can reach this machine."""
