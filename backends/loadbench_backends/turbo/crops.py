"""RandomResizedCrop from numbers that are drawn before an image's size is known."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadbench.backend import CROP_RATIO, CROP_SCALE

ATTEMPTS = 10
Draws = NDArray[np.float64]
"""A row for each image, laid out as native/crop.h describes."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    flip: bool


def draw(seed: int, images: int) -> Draws:
    draws = np.random.RandomState(seed).random_sample((images, 2 * ATTEMPTS + 3))
    heights, widths = draws[:, 0 : 2 * ATTEMPTS : 2], draws[:, 1 : 2 * ATTEMPTS : 2]
    area = CROP_SCALE[0] + (CROP_SCALE[1] - CROP_SCALE[0]) * heights
    ratio = CROP_RATIO[0] * (CROP_RATIO[1] / CROP_RATIO[0]) ** widths
    heights[:], widths[:] = np.sqrt(area / ratio), np.sqrt(area * ratio)
    return draws


def random_box(height: int, width: int, draws: Draws) -> Box:
    *attempts, down, across, coin = draws.tolist()
    root = math.sqrt(height * width)
    for tall, wide in zip(attempts[::2], attempts[1::2], strict=True):
        h, w = round(tall * root), round(wide * root)
        if 1 <= h <= height and 1 <= w <= width:
            return Box(
                int(down * (height - h + 1)), int(across * (width - w + 1)), h, w, coin < 0.5
            )
    h, w = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
    return Box((height - h) // 2, (width - w) // 2, h, w, coin < 0.5)
