"""Turn a source file's bytes into the JPEG that is stored."""

from contextlib import suppress

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from loadbench.data import images
from loadbench.schema.manifest import ShardSettings

# For resized images: the usual choice, at which accuracy holds and files stay small.
RESIZE_QUALITY = 90
# For files that are re-encoded only so that every reader takes them.
FAITHFUL_QUALITY = 100
MAX_JPEG_SIDE = 65_500


def stored_jpeg(data: bytes, settings: ShardSettings) -> tuple[bytes, str | None]:
    """The bytes to store, and the oddity that forced a conversion. Raises `BadImage`."""
    header = images.inspect_image(data)
    short = min(header.width, header.height)
    target = min(settings.short_side or short, short)
    requested = target < short or settings.quality
    if settings.full_check and not header.oddity:
        images.require_sound(data)
    if not requested and not header.oddity:
        return data, None
    if max(header.width, header.height) * target / short > MAX_JPEG_SIDE:
        raise images.BadImage(f"longer than JPEG's limit of {MAX_JPEG_SIDE:,} pixels a side")
    pixels = _pixels(data, header, at_least=2 * target)  # Leaves the filter the detail it needs.
    if target < short:
        from loadbench.data.resize import resized

        pixels = resized(
            pixels, round(header.height * target / short), round(header.width * target / short)
        )
    quality, chroma = (
        (settings.quality or RESIZE_QUALITY, "420") if requested else (FAITHFUL_QUALITY, "444")
    )
    jpeg: bytes = simplejpeg.encode_jpeg(
        np.ascontiguousarray(pixels), quality, "RGBX"[: pixels.shape[2]], chroma
    )
    return jpeg, header.oddity


def _pixels(data: bytes, header: images.Header, at_least: int) -> NDArray[np.uint8]:
    if not header.oddity and min(header.width, header.height) < 2 * at_least:
        with suppress(ValueError):  # Four bytes a pixel are what the resize works in.
            return np.asarray(simplejpeg.decode_jpeg(data, "RGBX", strict=False))
    return np.asarray(images.decode_image(data, at_least=at_least))
