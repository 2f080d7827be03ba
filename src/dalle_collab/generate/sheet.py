"""Many pictures on one captioned sheet."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SMALLEST_TILE = 96
MARGIN, GAP = 12, 4
FONT_SIZE, LINE_HEIGHT, MOST_LINES = 14, 18, 3


def contact_sheet(
    images: np.ndarray | Sequence[np.ndarray], captions: Sequence[str], columns: int | None = None
) -> Image.Image:
    """Each caption stands under an equal run of the uint8 `images`. `columns` counts runs side by side."""
    run = len(images) // len(captions)
    if run * len(captions) != len(images):
        raise ValueError(f"{len(images)} images cannot be shared equally among {len(captions)} captions")
    across = min(run, max(8, math.isqrt(run)))
    columns = columns or max(1, round(math.sqrt(len(images)) / across))
    side = len(images[0]) * math.ceil(SMALLEST_TILE / len(images[0]))
    width, height = across * (side + GAP) - GAP, math.ceil(run / across) * (side + GAP)
    font = ImageFont.load_default(FONT_SIZE)
    labels = [_wrap(_printable(caption), font, width) for caption in captions]
    pitch_x, pitch_y = width + MARGIN, height + max(map(len, labels)) * LINE_HEIGHT + MARGIN

    size = MARGIN + min(columns, len(captions)) * pitch_x, MARGIN + math.ceil(len(captions) / columns) * pitch_y
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, lines in enumerate(labels):
        left, top = MARGIN + number % columns * pitch_x, MARGIN + number // columns * pitch_y
        for place in range(run):
            tile = Image.fromarray(images[number * run + place]).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(tile, (left + place % across * (side + GAP), top + place // across * (side + GAP)))
        for row, line in enumerate(lines):
            pen.text((left, top + height + row * LINE_HEIGHT), line, fill="black", font=font)
    return sheet


def _printable(caption: str) -> str:
    """Pillow's own font has little beyond ASCII, so accents are dropped rather than drawn as boxes."""
    return "".join(c for c in unicodedata.normalize("NFKD", caption[:1000]) if not unicodedata.combining(c))


def _wrap(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> list[str]:
    characters = int(width * len(text) / max(1, font.getlength(text))) + 4
    while True:
        lines = textwrap.wrap(text, characters, max_lines=MOST_LINES, placeholder="...")
        if characters <= 4 or all(font.getlength(line) <= width for line in lines):
            return lines
        characters -= 1
