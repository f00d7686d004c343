from collections.abc import Sequence
from typing import Any

LIBJPEG: str
RESIZE: str

def read_spans(spans: Sequence[tuple[bytes, int, int]], /) -> list[bytes]:
    """Each span is a path, an offset and a size. A size of -1 is the whole file."""

def load(
    images: list[Any],
    draws: bytes | None,
    out: Any,
    size: int,
    short_side: int,
    dct_scaling: bool,
    simd: bool = True,
    /,
) -> list[bool]:
    """Crop and resize JPEGs or arrays of pixels into `out`. True for each that it could not."""
