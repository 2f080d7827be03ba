"""The reversible, weight-shared DALL-E. Start at dalle.py, then layers.py."""

from dalle_collab.model.dalle import Dalle, Score
from dalle_collab.model.hardware import resolve_device

__all__ = ["Dalle", "Score", "resolve_device"]
