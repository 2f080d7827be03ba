"""The optimizer that every peer runs on its CPU."""

from dalle_collab.optim.lamb import Lamb8bit

__all__ = ["Lamb8bit"]
