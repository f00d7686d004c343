"""Judge an image by its bytes, and decode any of them to the right RGB."""

import io
import logging
import re
from dataclasses import replace

import numpy as np
from PIL import Image

from loadbench.data import grey_levels, jpeg
from loadbench.data.image_header import MAX_PIXELS, TOO_LARGE, BadImage, Header, Readers
from loadbench.data.opening import explained, open_image, without_png_metadata

__all__ = [
    "BadImage",
    "Header",
    "Readers",
    "decode_image",
    "inspect_image",
    "read",
    "require_sound",
    "try_decoding",
]

# Some encoders pad their data. More than this left over means that decoding lost its way.
MAX_STRAY_BYTES = 64

# What decoders of many formats, such as DALI's and OpenCV's, have in common.
_COMMON_FORMATS = ("PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000")

_STRETCHED = (
    "%s has grey values within %g to %g, which would come out almost black or be clipped. Each "
    "such image is stretched to its own range, so their brightness cannot be compared. To keep it "
    "comparable, scale the files yourself: to 65535 for white, or to 1 if they hold floats."
)
_DIM_COLOUR = (
    "%s has 16-bit channels whose values stay below 4096, so it comes out almost black. Scale "
    "such files so that white is 65535."
)
_warnings_given: set[str] = set()


def read(path: str) -> bytes:
    """Read an image file. Raises `BadImage` if the file itself is at fault."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    # Any other error, such as a stale mount's, may pass, and is no verdict on the file.
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadImage(f"unreadable ({error.strerror})") from None


def inspect_image(data: bytes, *, thorough: bool = False) -> Header:
    """Check an image without decoding it.

    Args:
        data: The bytes of an image file, of any type that Pillow reads.
        thorough: Also search a JPEG's pixel data for stray markers, at which some decoders stop.

    Returns:
        Its size, and what is odd about it. Raises `BadImage` for an empty, truncated or
        oversized file, and for one that is no image.

    Example:
        header = inspect_image(Path("cat.jpg").read_bytes())
    """
    if not data:
        raise BadImage("empty")
    if data.startswith(jpeg.START):
        header, _ = _checked_jpeg(data, thorough)
        return header
    image = open_image(without_png_metadata(data))
    oddity = str(image.format)
    readers = Readers.PILLOW
    if grey_levels.is_deep(image):
        oddity = f"{grey_levels.depth_name(image)} {image.format}"
        readers = Readers.OURS
    elif image.format in _COMMON_FORMATS:
        readers = Readers.GENERAL
    return Header(image.width, image.height, oddity, readers)


def decode_image(
    data: bytes, *, at_least: int | None = None, name: str = "An image"
) -> Image.Image:
    """Decode an image to RGB. EXIF orientation is ignored, as torchvision's ImageFolder does.

    Args:
        data: The bytes of an image file, of any type that Pillow reads.
        at_least: Lets a JPEG come out smaller, which is quicker, but with no side below this.
        name: What a warning about its grey levels calls the image.

    Returns:
        A Pillow image. Raises `BadImage` if it cannot be decoded.

    Example:
        pixels = np.asarray(decode_image(Path("cat.jpg").read_bytes()))
    """
    if data.startswith(jpeg.START):
        _, data = _checked_jpeg(data, thorough=True)
    image = open_image(without_png_metadata(data))
    try:
        if at_least:
            image.draft(None, (at_least, at_least))
        return _to_rgb(image, name)
    except Exception as error:  # Pillow's plug-ins raise many types.
        raise explained(error) from None


def try_decoding(data: bytes, name: str) -> Header:
    """Check an image by decoding it, which also shows whether the stock pipeline can."""
    header = inspect_image(data, thorough=True)
    if header.readers > Readers.OURS and _pillow_decodes(data):
        return header
    decode_image(data, at_least=1, name=name)
    if header.readers > Readers.OURS:
        oddity = f"{header.oddity or 'JPEG'} that Pillow refuses as it is"
        return replace(header, oddity=oddity, readers=Readers.OURS)
    return header


def require_sound(plain_jpeg: bytes) -> None:
    """Decode a plain JPEG, and refuse the corrupt data that Pillow decodes through in silence."""
    complaint = _libjpeg_complaint(plain_jpeg)
    if not complaint:
        return
    stray_bytes = _stray_bytes(complaint)
    if stray_bytes > MAX_STRAY_BYTES or (not stray_bytes and "Corrupt" in complaint):
        raise BadImage(jpeg.CORRUPT)
    decode_image(plain_jpeg)


def _checked_jpeg(data: bytes, thorough: bool) -> tuple[Header, bytes]:
    """Return a JPEG's header, and the file with any faults mended."""
    header, mended = jpeg.inspect(data, thorough=thorough)
    if header.width * header.height > MAX_PIXELS:
        raise BadImage(TOO_LARGE)
    # Only decoding tells whether the picture was whole when its data stopped.
    if header.readers is Readers.OURS:
        complaint = _libjpeg_complaint(mended)
        if "Corrupt" in complaint and not _stray_bytes(complaint):
            raise jpeg.unfinished(data)
    return header, mended


def _libjpeg_complaint(data: bytes) -> str:
    """Decode a JPEG at its smallest. Return libjpeg's first complaint, which is only text."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1)
    except ValueError as error:
        return str(error)
    return ""


def _stray_bytes(complaint: str) -> int:
    stray = re.search(r"(\d+) extraneous bytes", complaint)
    if stray:
        return int(stray[1])
    return 0


def _pillow_decodes(data: bytes) -> bool:
    try:
        image = Image.open(io.BytesIO(data))
        image.draft(None, (1, 1))
        image.load()
    except Exception:
        return False
    return True


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if grey_levels.is_deep(image):
        levels = grey_levels.to_8_bits(image)
        if levels.stretched_from:
            _warn_once(_STRETCHED, name, *levels.stretched_from)
        return Image.fromarray(levels.pixels).convert("RGB")
    # Pillow keeps only the upper byte of such channels, so they cannot be stretched.
    has_deep_colour = re.search(r"(RGB.?|LA);16", str(getattr(image, "tile", ""))) is not None
    image.load()
    image.info.pop("transparency", None)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if has_deep_colour and np.asarray(image).max() < 256 * grey_levels.DIM_SHARE:
        _warn_once(_DIM_COLOUR, name)
    return image


def _warn_once(message: str, *values: object) -> None:
    """A dataset has either none of such images or thousands, so only the first is named."""
    if message not in _warnings_given:
        _warnings_given.add(message)
        logging.getLogger("loadbench").warning(message, *values)
