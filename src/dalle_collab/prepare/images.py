"""Any picture file to an upright RGB square."""

import io
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # not EPS, which Pillow hands to an interpreter
EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
MAX_FILE_BYTES = 128 * 2**20
MAX_PIXELS = 2**26
OVERSAMPLING = 2
"""Quick, coarse shrinking stops at this many times the final size."""

warnings.filterwarnings("ignore", module=r"PIL\.")  # about large sizes and odd metadata, once for each picture


class Unusable(Exception):
    """Why a sample is left out."""


def to_square(content: bytes, size: int, fit: str) -> np.ndarray:
    """uint8 `[size, size, 3]`, with transparency and padding white."""
    try:
        with Image.open(io.BytesIO(content), formats=FORMATS) as image:
            image.draft(None, (OVERSAMPLING * size, OVERSAMPLING * size))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            small = _shrink(_resizable(image), size, fit)
            profile = image.info.get("icc_profile")
        return _on_white(_from_cmyk(small, profile) if small.mode == "CMYK" else small, size)
    except Image.DecompressionBombError as error:
        raise Unusable(f"the picture is oversized: more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unusable(f"the file is corrupt, or not one of {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise Unusable(f"the picture is corrupt: {error}") from error


def _resizable(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
        levels = np.asarray(image)
        grey = np.rint(levels * np.float32(255 if image.mode == "F" else 1 / 257)).clip(0, 255).astype(np.uint8)
        grey[levels == image.info.get("transparency", np.nan)] = 255
        return Image.fromarray(grey)
    if image.has_transparency_data:
        # Premultiplied, so that the colour hidden under transparent pixels cannot bleed into their neighbours.
        return (image if image.mode == "RGBA" else image.convert("RGBA")).convert("RGBa")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _shrink(image: Image.Image, size: int, fit: str) -> Image.Image:
    width, height = image.size
    side = min(width, height) if fit == "crop" else max(width, height)
    left, top = max(0, width - side) / 2, max(0, height - side) / 2
    target = (max(1, round(size * min(1, width / side))), max(1, round(size * min(1, height / side))))
    box = (left, top, width - left, height - top)
    return image.resize(target, Image.Resampling.BICUBIC, box, reducing_gap=OVERSAMPLING)


def _from_cmyk(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image


def _on_white(image: Image.Image, size: int) -> np.ndarray:
    if image.mode == "RGBa":
        pixels = np.asarray(image).astype(np.int16)
        pixels = (pixels[..., :3] + 255 - pixels[..., 3:]).clip(0, 255)
    else:
        pixels = np.asarray(image.convert("RGB"))
    square = np.full((size, size, 3), 255, np.uint8)
    top, left = (size - image.height) // 2, (size - image.width) // 2
    square[top : top + image.height, left : left + image.width] = pixels
    return square
