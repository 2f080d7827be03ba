"""From and to the checkpoints of dalle-pytorch and of the 2021 run."""

from dalle_collab.interchange.exporting import export_model
from dalle_collab.interchange.importing import Hints, import_model

__all__ = ["Hints", "export_model", "import_model"]
