import numpy as np
import pytest
from PIL import Image

from dalle_collab.prepare.images import Unusable, to_square
from tests.prepare.sources import encoded

RED, WHITE, GREY = (200, 20, 40), (255, 255, 255), (100, 100, 100)


def plain(mode, colour, size=(24, 24)):
    return Image.new(mode, size, colour)


CASES = {
    "half transparent": (encoded(plain("RGBA", (0, 0, 0, 155))), GREY),
    "grey and transparent": (encoded(plain("LA", (0, 0))), WHITE),
    "transparent colour": (encoded(plain("RGB", RED), transparency=RED), WHITE),
    "palette": (encoded(plain("P", RED)), RED),
    "transparent palette": (encoded(plain("P", RED), "GIF", transparency=0), WHITE),
    "grey": (encoded(plain("L", 100), "JPEG"), GREY),
    "one bit": (encoded(plain("1", 1)), WHITE),
    "16-bit": (encoded(plain("I;16", 25700)), GREY),
    "transparent 16-bit": (encoded(plain("I;16", 25700), transparency=25700), WHITE),
    "16-bit TIFF": (encoded(plain("I;16B", 25700), "TIFF"), GREY),
    "CMYK": (encoded(plain("RGB", RED).convert("CMYK"), "JPEG", quality=98), RED),
    "CMYK with a broken profile": (encoded(plain("RGB", RED).convert("CMYK"), "JPEG", icc_profile=b"?"), RED),
    "WebP": (encoded(plain("RGB", RED), "WEBP", lossless=True), RED),
    "one pixel": (encoded(plain("RGB", RED, (1, 1))), RED),
    "a thread": (encoded(plain("RGB", RED, (3000, 1))), RED),
}


@pytest.mark.parametrize("case", CASES)
def test_colours(case):
    content, colour = CASES[case]
    square = to_square(content, 8, "crop")
    assert (square.shape, square.dtype) == ((8, 8, 3), np.uint8)
    assert np.abs(square - np.array(colour)).max() <= 2


def test_the_colour_under_transparent_pixels_never_shows():
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[::2] = 255
    assert to_square(encoded(Image.fromarray(pixels)), 8, "crop").min() >= 254


def test_exif_rotation():
    image = plain("L", 255, (32, 32))
    image.paste(0, (0, 0, 16, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise, which takes the left side to the top
    square = to_square(encoded(image, "JPEG", exif=exif), 8, "crop")
    assert square[0].max() < 10
    assert square[-1].min() > 245


def test_cropping_and_padding():
    image = plain("RGB", GREY, (32, 16))
    image.paste(RED, (4, 0, 28, 16))
    assert (to_square(encoded(image), 8, "crop") == RED).all()
    padded = to_square(encoded(image), 32, "pad")
    assert padded[[7, 8, 23, 24], 0].tolist() == [list(colour) for colour in (WHITE, GREY, GREY, WHITE)]


def test_an_oversized_picture_is_refused_before_it_is_decoded():
    with pytest.raises(Unusable, match="oversized"):
        to_square(encoded(plain("1", 0, (9000, 9000)))[:100], 8, "crop")


def test_postscript_is_never_interpreted():
    with pytest.raises(Unusable, match="not one of"):
        to_square(encoded(plain("RGB", RED), "EPS"), 8, "crop")
