"""Turn a source file's bytes into the JPEG that is stored."""

import io

from PIL import Image

from loadbench.data import images
from loadbench.data.manifest import Settings

# For resized images: the usual choice, at which accuracy holds and files stay small.
RESIZE_QUALITY = 90
# For files that are re-encoded only so that every reader takes them.
FAITHFUL_QUALITY = 100


def stored_jpeg(data: bytes, settings: Settings) -> tuple[bytes, str | None]:
    """The bytes to store, and the oddity that forced a conversion. Raises `BadImage`."""
    header = images.inspect_image(data)
    short = min(header.width, header.height)
    target = min(settings.short_side or short, short)
    requested = target < short or settings.quality
    if settings.full_check and not header.oddity:
        images.require_sound(data)
    if not requested and not header.oddity:
        return data, None
    # Twice the target leaves the antialiasing filter the detail that it needs.
    image = images.decode_image(data, at_least=2 * target)
    if target < short:
        size = (round(header.width * target / short), round(header.height * target / short))
        image = image.resize(size, Image.Resampling.BILINEAR)
    out = io.BytesIO()
    try:
        if requested:
            image.save(out, "JPEG", quality=settings.quality or RESIZE_QUALITY)
        else:
            image.save(out, "JPEG", quality=FAITHFUL_QUALITY, subsampling="4:4:4")
    except (OSError, ValueError):
        raise images.BadImage("longer than JPEG's limit of 65,500 pixels a side") from None
    return out.getvalue(), header.oddity
