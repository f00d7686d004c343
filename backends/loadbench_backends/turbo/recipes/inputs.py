"""Bring the kinds of image that a batch is given into the two that the extension takes."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from loadbench.backend import LoadbenchError
from loadbench_backends.turbo.engine import Pixels, extension

Info = dict[Any, Any]


def read_images(
    images: Sequence[Any], name_of: Callable[[int], str]
) -> tuple[list[Any], dict[int, LoadbenchError]]:
    """Give each image as bytes or pixels, and the error of each position that has neither."""
    contents = list(images)
    errors = {}
    paths = {}
    for position, image in enumerate(images):
        if isinstance(image, bytes):
            continue
        if isinstance(image, str | os.PathLike):
            paths[position] = (os.fsencode(image), 0, -1)
        elif isinstance(image, Image.Image):
            try:
                contents[position] = np.asarray(image.convert("RGB"))
            except OSError as error:
                errors[position] = LoadbenchError(f"cannot decode {name_of(position)}: {error}.")
                contents[position] = b""

    while paths:
        try:
            files = extension().read_spans(list(paths.values()))
        except OSError as error:
            # Leave out the file that stopped the reading, and read the others again.
            path = os.fsencode(error.filename)
            failed = next(position for position, span in paths.items() if span[0] == path)
            errors[failed] = LoadbenchError(f"cannot read {os.fsdecode(path)}: {error.strerror}.")
            contents[failed] = b""
            del paths[failed]
            continue
        for position, content in zip(paths, files, strict=True):
            contents[position] = content
        break
    return contents, errors


def decode_with_pillow(content: Any, name: str) -> Pixels:
    """Decode a file as a user's dataset does, which differs from loadbench's way on odd files."""
    if isinstance(content, np.ndarray):
        return content
    try:
        with Image.open(io.BytesIO(content)) as image:
            return np.asarray(image.convert("RGB"))
    except Exception as error:  # Pillow's plug-ins raise many types.
        raise LoadbenchError(f"cannot decode {name}: {error}.") from error


def metadata(given: Any, content: Any) -> Info:
    """Find the `info` that Pillow keeps with an image, where a step may look for its EXIF."""
    if isinstance(given, Image.Image):
        return given.info
    if not isinstance(content, np.ndarray):
        with (
            suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(io.BytesIO(content)) as image,
        ):
            return image.info
    return {}
