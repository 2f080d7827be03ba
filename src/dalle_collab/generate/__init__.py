"""From prompts to pictures."""

from dalle_collab.generate.drawing import draw
from dalle_collab.generate.sheet import contact_sheet

__all__ = ["contact_sheet", "draw"]
