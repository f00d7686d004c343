"""Pillow's antialiased bilinear resize, four times faster. Importing this loads torch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate


def resized(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    # NumPy makes any copy: torch would start a team of threads for it under each of ours.
    batch = torch.from_numpy(np.require(pixels[None], requirements=["C", "W"])).permute(0, 3, 1, 2)
    result = interpolate(batch, (height, width), mode="bilinear", antialias=True)
    return result[0].permute(1, 2, 0).numpy()
