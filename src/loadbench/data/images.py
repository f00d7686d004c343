"""Judge an image by its bytes, and decode any of them to the right RGB."""

import io
import re
import struct
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

# Above the largest camera sensors, and just below the size that Pillow refuses to open.
MAX_PIXELS = 170_000_000
# Some encoders pad their data. More than this left over means that decoding lost its way.
MAX_STRAY_BYTES = 64

_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA


class BadImage(Exception):
    """The message is a cause that reads well after a file's name or a count."""


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    oddity: str | None = None
    """What would trip some reader, such as "CMYK JPEG"; None for a plain JPEG."""
    stock_misreads: bool = False
    """Whether `Image.open(...).convert("RGB")` gives wrong pixels."""
    height_offset: int = 0
    """Where a JPEG stores its height."""


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    # Any other error, such as a stale mount's, may pass, and is no verdict on the file.
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadImage(f"unreadable ({error.strerror})") from None


def inspect_image(data: bytes) -> Header:
    """Check an image without decoding it. Finds empty, truncated and mislabelled files."""
    if not data:
        raise BadImage("empty")
    header = _jpeg_header(data) if data.startswith(b"\xff\xd8\xff") else _other_header(data)
    if header.width * header.height > MAX_PIXELS:
        raise _too_large()
    return header


def decode_image(data: bytes, *, at_least: int | None = None) -> Image.Image:
    """RGB pixels. EXIF orientation is ignored, as torchvision's ImageFolder ignores it.

    With `at_least`, a JPEG may come out smaller, but with no side below that.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        if _is_deep(image):
            levels = np.asarray(image).clip(0, 65535).astype(np.uint32)
            image = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
        image.info.pop("transparency", None)
        return image if image.mode == "RGB" else image.convert("RGB")
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception:  # Pillow's plug-ins raise many types.
        raise BadImage("damaged") from None


def require_sound(jpeg: bytes) -> None:
    """Decode a plain JPEG, and refuse the corrupt data that Pillow decodes through in silence."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1)
    except ValueError as error:
        stray = re.search(r"(\d+) extraneous bytes", str(error))
        harmless = int(stray[1]) <= MAX_STRAY_BYTES if stray else "Corrupt" not in str(error)
        if not harmless:
            raise BadImage("damaged") from None
        decode_image(jpeg)


def _is_deep(image: Image.Image) -> bool:
    """16-bit greyscale, which Pillow's own conversion clips to white."""
    return image.mode.startswith("I")


def _too_large() -> BadImage:
    return BadImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels")


def _jpeg_header(data: bytes) -> Header:
    header, at = None, 2
    try:
        while True:
            at = data.index(b"\xff", at)
            marker = data[at + 1]
            if marker in (0xFF, 0x00, 0x01) or 0xD0 <= marker <= 0xD8:  # No length follows.
                at += 1
                continue
            if marker in _FRAME_MARKERS:
                bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
                plain = marker in _HUFFMAN_FRAMES and bits == 8 and channels in (1, 3)
                oddity = "CMYK JPEG" if channels == 4 else None if plain else "unusual JPEG"
                header = Header(width, height, oddity, height_offset=at + 5)
            elif marker == _START_OF_SCAN:
                break
            at += 2 + struct.unpack_from(">H", data, at + 2)[0]
    except (ValueError, IndexError, struct.error):
        raise BadImage("truncated") from None
    if header is None or not header.width * header.height:
        raise BadImage("damaged")
    if data.rfind(b"\xff\xd9", at) >= 0:
        return header
    try:
        decode_image(data, at_least=1)
    except BadImage:
        raise BadImage("truncated") from None
    return replace(header, oddity="JPEG without an end marker")


def _other_header(data: bytes) -> Header:
    try:
        image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception:
        raise BadImage("not an image") from None
    deep = _is_deep(image)
    return Header(*image.size, f"{'16-bit ' if deep else ''}{image.format}", stock_misreads=deep)
