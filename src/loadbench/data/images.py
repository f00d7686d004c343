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

_JPEG_START = b"\xff\xd8\xff"
_JPEG_END = b"\xff\xd9"
# Padding, a stuffed byte, and the markers that no length follows.
_BARE_MARKERS = {0xFF, 0x00, 0x01, *range(0xD0, 0xD9)}
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_START_OF_SCAN = 0xDA


class BadImage(Exception):
    """The message is a cause that reads well after a file's name or a count."""


@dataclass(frozen=True)
class Header:
    """What an image's first bytes say about it."""

    width: int
    height: int
    oddity: str | None = None
    """What would trip some reader, such as "CMYK JPEG"; None for a plain JPEG."""
    stock_misreads: bool = False
    """Whether `Image.open(...).convert("RGB")` gives wrong pixels."""
    height_offset: int = 0
    """Where a JPEG stores its height."""
    scan_offset: int = 0
    """Where a JPEG's tables and metadata end, and its pixels begin."""


def read(path: str) -> bytes:
    """Read an image file. Raises `BadImage` if the file itself is at fault."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    # Any other error, such as a stale mount's, may pass, and is no verdict on the file.
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadImage(f"unreadable ({error.strerror})") from None


def inspect_image(data: bytes) -> Header:
    """Check an image without decoding it.

    Args:
        data: The bytes of an image file, of any type that Pillow reads.

    Returns:
        Its size, and what is odd about it. Raises `BadImage` for an empty, truncated or
        oversized file, and for one that is no image.

    Example:
        header = inspect_image(Path("cat.jpg").read_bytes())
    """
    if not data:
        raise BadImage("empty")
    header = _jpeg_header(data) if data.startswith(_JPEG_START) else _other_header(data)
    if header.width * header.height > MAX_PIXELS:
        raise _too_large()
    return header


def decode_image(data: bytes, *, at_least: int | None = None) -> Image.Image:
    """Decode an image to RGB. EXIF orientation is ignored, as torchvision's ImageFolder does.

    Args:
        data: The bytes of an image file, of any type that Pillow reads.
        at_least: Lets a JPEG come out smaller, which is quicker, but with no side below this.

    Returns:
        A Pillow image. Raises `BadImage` if it cannot be decoded.

    Example:
        pixels = np.asarray(decode_image(Path("cat.jpg").read_bytes()))
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        if _is_deep(image):
            levels = np.asarray(image).clip(0, 65535).astype(np.uint32)
            rounded = (levels + 128) // 257  # 65535 is 255 * 257.
            image = Image.fromarray(rounded.astype(np.uint8))
        image.info.pop("transparency", None)
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image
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
        if not _is_harmless(error):
            raise BadImage("damaged") from None
        decode_image(jpeg)


def _is_harmless(error: ValueError) -> bool:
    """Judge a complaint of libjpeg's, which gives it only as text."""
    stray = re.search(r"(\d+) extraneous bytes", str(error))
    if stray:
        return int(stray[1]) <= MAX_STRAY_BYTES
    return "Corrupt" not in str(error)


def _is_deep(image: Image.Image) -> bool:
    """Tell whether it is 16-bit greyscale, which Pillow's own conversion clips to white."""
    return image.mode.startswith("I")


def _too_large() -> BadImage:
    return BadImage(f"over the limit of {MAX_PIXELS // 10**6} megapixels")


def _jpeg_header(data: bytes) -> Header:
    try:
        header, scan_offset = _read_segments(data)
    except (ValueError, IndexError, struct.error):
        raise BadImage("truncated") from None
    if header is None or header.width == 0 or header.height == 0:
        raise BadImage("damaged")
    if data.rfind(_JPEG_END, scan_offset) >= 0:
        return replace(header, scan_offset=scan_offset)
    try:
        decode_image(data, at_least=1)
    except BadImage:
        raise BadImage("truncated") from None
    return replace(header, oddity="JPEG without an end marker")


def _read_segments(data: bytes) -> tuple[Header | None, int]:
    """Walk a JPEG up to its first scan. Return its frame's header, and that scan's offset."""
    header = None
    offset = 2
    while True:
        offset = data.index(b"\xff", offset)
        marker = data[offset + 1]
        if marker == _START_OF_SCAN:
            return header, offset
        if marker in _BARE_MARKERS:
            offset += 1
            continue
        if marker in _FRAME_MARKERS:
            header = _frame_header(data, offset, marker)
        (length,) = struct.unpack_from(">H", data, offset + 2)
        offset += 2 + length


def _frame_header(data: bytes, offset: int, marker: int) -> Header:
    bits, height, width, channels = struct.unpack_from(">BHHB", data, offset + 4)
    if channels == 4:
        oddity = "CMYK JPEG"
    elif marker in _HUFFMAN_FRAMES and bits == 8 and channels in (1, 3):
        oddity = None
    else:
        oddity = "unusual JPEG"
    return Header(width, height, oddity, height_offset=offset + 5)


def _other_header(data: bytes) -> Header:
    try:
        image = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        raise _too_large() from None
    except Exception:
        raise BadImage("not an image") from None
    if _is_deep(image):
        return Header(image.width, image.height, f"16-bit {image.format}", stock_misreads=True)
    return Header(image.width, image.height, str(image.format))
