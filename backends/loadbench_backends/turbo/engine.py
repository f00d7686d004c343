"""The two ways to read and decode: the C extension, or wheels alone."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from loadbench.backend import LoadbenchError, eval_short_side
from loadbench.backend.internal import BadImage, decode_image, inspect_image
from loadbench_backends.turbo.crops import Draws

Pixels = NDArray[np.uint8]
Image = bytes | memoryview | Pixels
"""Encoded, or decoded with the shape (height, width, 3)."""
Span = tuple[bytes, int, int]
"""A path, an offset and a size. A size of -1 is the whole file."""

WITHOUT_EXTENSION = (
    "turbo is running without its C extension, and is slower for it. Install a C compiler and "
    "libjpeg-turbo's headers (Debian: apt install gcc libjpeg-dev), then install loadbench again."
)


class Kernels(Protocol):
    """What `_native.pyi` describes. `wheels` offers the same."""

    def read_spans(self, spans: Sequence[Span], /) -> list[bytes]: ...

    def load(
        self,
        images: list[Any],
        draws: bytes | None,
        out: Any,
        size: int,
        short_side: int,
        dct_scaling: bool,
        /,
    ) -> list[bool]: ...


def extension() -> Any:
    try:
        return import_module(f"{__package__}._native")
    except ImportError:
        return None


class Engine:
    def __init__(self, size: int, *, native: bool = True, dct_scaling: bool = True) -> None:
        built = extension() if native else None
        self._kernels: Kernels = built or import_module(f"{__package__}.wheels")
        self._settings = (size, eval_short_side(size), dct_scaling)
        self.read_spans = self._kernels.read_spans
        self.name = (
            f"libjpeg-turbo {built.LIBJPEG}, {built.RESIZE} resize" if built else "wheels only"
        )

    def load(
        self, images: Sequence[Image], draws: Draws | None, out: Pixels, name: Callable[[int], str]
    ) -> None:
        """Fill `out`, which has the shape (images, size, size, 3). No draws means evaluation."""
        packed = None if draws is None else draws.tobytes()
        for at, failed in enumerate(self._kernels.load(list(images), packed, out, *self._settings)):
            if failed:
                own = None if draws is None else draws[at].tobytes()
                pixels = decoded(images[at], name(at))
                if any(self._kernels.load([pixels], own, out[at : at + 1], *self._settings)):
                    raise MemoryError(f"no memory to resize {name(at)}")


def decoded(image: Image, name: str) -> Pixels:
    """The whole image, whatever its kind."""
    if isinstance(image, np.ndarray):
        return image
    try:
        inspect_image(data := bytes(image))
        return np.asarray(decode_image(data))
    except BadImage as error:
        raise LoadbenchError(f"{name} is {error}. Mend or remove it.") from None
