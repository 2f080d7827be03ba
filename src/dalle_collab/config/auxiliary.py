"""An auxiliary peer's peer settings."""

from pathlib import Path

from pydantic import Field

from dalle_collab.config.peer import ReplicaSettings


class AuxiliarySettings(ReplicaSettings):
    assist_in_averaging: bool = True
    """Reduce a share of each round. This is most of an auxiliary peer's traffic."""
    store_checkpoints: bool = True
    """Write checkpoints."""
    save_checkpoint_step_interval: int = Field(20, ge=1)
    """Steps between checkpoints."""
    local_path: Path | None = None
    """The folder of checkpoints. By default, checkpoints/ in output_dir."""
