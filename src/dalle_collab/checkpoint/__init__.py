"""Checkpoints: self-contained folders of safetensors and JSON, written whole or not at all."""

from dalle_collab.checkpoint.folder import Checkpoint, write_checkpoint
from dalle_collab.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from dalle_collab.checkpoint.store import CheckpointStore

__all__ = ["MANIFEST", "Checkpoint", "CheckpointStore", "DamagedCheckpoint", "write_checkpoint"]
