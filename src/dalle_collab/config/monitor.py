"""The monitor's peer settings."""

from pydantic import Field

from dalle_collab.config.peer import PeerSettings


class MonitorSettings(PeerSettings):
    refresh_period: float = Field(5.0, gt=0)
    """Seconds between readings of the swarm."""
    wandb_project: str | None = None
    """The wandb project to log to."""
