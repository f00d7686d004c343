"""The extension's two functions, made from libraries that come as wheels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg

from loadbench.backend.internal import BadImage, inspect_image
from loadbench.backend.torch_loader import resized
from loadbench_backends.turbo.crops import Box, Draws, random_box
from loadbench_backends.turbo.engine import Pixels, Span

# Rows below the crop that are decoded too, so that chroma upsampling finds its neighbours.
MARGIN_ROWS = 16


def read_spans(spans: Sequence[Span]) -> list[bytes]:
    contents = []
    for path, offset, size in spans:
        with open(path, "rb", buffering=0) as file:
            file.seek(offset)
            contents.append(file.read(size))
    return contents


def load(
    images: list[Any],
    draws: bytes | None,
    out: Pixels,
    size: int,
    short_side: int,
    dct_scaling: bool,
) -> list[bool]:
    rows = [None] * len(images) if draws is None else np.frombuffer(draws).reshape(len(images), -1)
    failed = []
    for image, own, target in zip(images, rows, out, strict=True):
        try:
            if own is None:
                target[:] = _centre(
                    image if isinstance(image, np.ndarray) else _decode(bytes(image)),
                    size,
                    short_side,
                )
            else:
                _random_crop(image, own, target, dct_scaling)
            failed.append(False)
        except (BadImage, ValueError):
            failed.append(True)
    return failed


def _decode(data: bytes) -> Pixels:
    if inspect_image(data).oddity:
        raise ValueError("not a plain JPEG")
    pixels: Pixels = simplejpeg.decode_jpeg(data, strict=False)
    return pixels


def _centre(pixels: Pixels, size: int, short_side: int) -> Pixels:
    height, width = (short_side * side // min(pixels.shape[:2]) for side in pixels.shape[:2])
    top, left = round((height - size) / 2), round((width - size) / 2)
    return resized(pixels, height, width)[top : top + size, left : left + size]


def _random_crop(image: Any, draws: Draws, out: Pixels, dct_scaling: bool) -> None:
    size, by = len(out), 1
    if isinstance(image, np.ndarray):
        pixels, box = image, random_box(image.shape[0], image.shape[1], draws)
    else:
        header = inspect_image(bytes(image))
        if header.oddity:
            raise ValueError("not a plain JPEG")
        box = random_box(header.height, header.width, draws)
        # Of a very small image, the library might take a still smaller scale.
        while dct_scaling and by < 8 and min(box.height, box.width) >= 2 * by * max(size, 8):
            by *= 2
        # A JPEG that claims to end below the crop is decoded no further.
        data, rows = bytearray(image), min(header.height, box.top + box.height + MARGIN_ROWS)
        data[header.height_offset : header.height_offset + 2] = rows.to_bytes(2, "big")
        least = (
            {"min_height": -(-rows // by), "min_width": -(-header.width // by)} if by > 1 else {}
        )
        pixels = simplejpeg.decode_jpeg(data, strict=False, **least)
        if by > 1:  # The edges move to whole pixels, by half an output pixel at most.
            top, left = round(box.top / by), round(box.left / by)
            height, width = (
                round((box.top + box.height) / by) - top,
                round((box.left + box.width) / by) - left,
            )
            box = Box(top, left, height, width, box.flip)
    crop = resized(
        pixels[box.top : box.top + box.height, box.left : box.left + box.width], size, size
    )
    if box.flip:  # By channel, as NumPy is slow to reverse three bytes at a time.
        for channel in range(3):
            out[:, :, channel] = crop[:, ::-1, channel]
    else:
        out[:] = crop
