"""Bring greyscale images of more than 8 bits to 8. Pillow's own conversion only clips them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

INTEGER_WHITE = 65535
# The two customs for floats. An image has the first that its brightest pixel does not exceed.
FLOAT_WHITES = (1, 255)
# With no pixel above this share of white, an image looks black. A 12-bit sensor's never gets there.
DIM_SHARE = 1 / 16
# Maps mark missing data with the extremes of float32.
MAX_MEASUREMENT = 1e30


@dataclass(frozen=True)
class Levels:
    pixels: NDArray[np.uint8]
    stretched_from: tuple[float, float] | None
    """The values that became black and white, if the image's own range had to decide them."""


def is_deep(image: Image.Image) -> bool:
    """Tell whether it is greyscale, in whole numbers of more than 8 bits or in floats."""
    return image.mode.startswith(("I", "F"))


def depth_name(image: Image.Image) -> str:
    if image.mode == "F":
        return "float"
    if image.mode == "I" and image.format == "TIFF":
        return "signed or 32-bit"
    return "16-bit"


def to_8_bits(image: Image.Image) -> Levels:
    """Scale a deep image from zero to its type's white, or stretch it if its values do not suit."""
    values = np.array(image, np.float32)
    is_missing = ~(np.abs(values) < MAX_MEASUREMENT)  # Also true of NaN.
    values[is_missing] = 0
    black = min(float(values.min()), 0)
    brightest = max(float(values.max()), 0)
    white = _white(image, brightest)
    stretched_from = None
    if black < 0 or brightest > white or 0 < brightest < white * DIM_SHARE:
        white = brightest
        stretched_from = (black, white)
    values -= black
    values /= white - black
    values *= 255
    values[is_missing] = 0
    return Levels(np.rint(values, out=values).astype(np.uint8), stretched_from)


def _white(image: Image.Image, brightest: float) -> float:
    if image.mode != "F":
        return INTEGER_WHITE
    return next((white for white in FLOAT_WHITES if brightest <= white), FLOAT_WHITES[-1])
