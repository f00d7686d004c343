"""Decode images to tensors: with TorchCodec where it works, and with torchvision otherwise."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
import torchvision
from PIL import Image

from loadbench.backend import EncodedImage, LoadbenchError

DecodeJpegs = Callable[[list[torch.Tensor], torch.device], list[torch.Tensor]]

# Large enough for a GPU's hardware decoder to take it.
_TEST_IMAGE_SIZE = (64, 64)


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    module: str
    """Where a user's own code finds its `decode_jpeg`."""
    decode_jpegs: DecodeJpegs


@dataclass(frozen=True)
class Decoded:
    pixels: list[torch.Tensor]
    by_pillow: int
    """How many of the images the library could not decode."""


@cache
def libraries() -> list[Library]:
    """Import the libraries that can decode JPEGs, and list them with the preferred one first."""
    found = []
    # TorchCodec may be missing, older than its image decoders, or built for another torch.
    with suppress(ImportError, OSError, RuntimeError):
        found.append(_torchcodec())
    return [*found, _torchvision()]


def _torchcodec() -> Library:
    import torchcodec
    from torchcodec.decoders import decode_jpeg

    def decode_jpegs(jpegs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        return list(decode_jpeg(jpegs, mode="RGB", device=device))

    return Library("torchcodec", torchcodec.__version__, "torchcodec.decoders", decode_jpegs)


def _torchvision() -> Library:
    from torchvision.io import ImageReadMode, decode_jpeg

    def decode_jpegs(jpegs: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        if device.type == "cpu":  # It takes a list only since 0.20, and gains nothing by it here.
            return [decode_jpeg(jpeg, ImageReadMode.RGB) for jpeg in jpegs]
        return list(decode_jpeg(jpegs, ImageReadMode.RGB, device))

    return Library("torchvision", torchvision.__version__, "torchvision.io", decode_jpegs)


class TensorDecoder:
    """Decodes images of any kind to uint8 RGB of the shape (3, height, width).

    EXIF orientation is ignored. The library decodes plain JPEGs on `device`, with nvJPEG if that
    is a GPU. Pillow decodes the rest, which stay on the CPU: nvJPEG reads no others, and TorchCodec
    would turn them by their EXIF.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._library = _working_library(device)
        self.name = f"{self._library.name} {self._library.version}"
        self.module = self._library.module

    def decode(self, images: Sequence[EncodedImage]) -> list[torch.Tensor]:
        """Decode the images, with one call to the library if it takes all the JPEGs."""
        return self.decode_and_count(images).pixels

    def decode_and_count(self, images: Sequence[EncodedImage]) -> Decoded:
        """Decode the images, and count those that the library left to Pillow."""
        jpegs = iter(self._decode_jpegs([image for image in images if image.is_plain_jpeg]))
        decoded = []
        by_pillow = 0
        for image in images:
            pixels = None
            if image.is_plain_jpeg:
                pixels = next(jpegs)
            if pixels is None:  # Pillow either reads it, or says what is wrong with it.
                pixels = _decode_with_pillow(image)
                by_pillow += 1
            decoded.append(pixels)
        return Decoded(decoded, by_pillow)

    def _decode_jpegs(self, jpegs: list[EncodedImage]) -> Sequence[torch.Tensor | None]:
        """Give None for each JPEG that the library refuses."""
        if not jpegs:
            return []
        try:
            return self._library.decode_jpegs([_as_tensor(jpeg) for jpeg in jpegs], self._device)
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:
            if len(jpegs) == 1:
                return [None]
        # One image fails the whole list, and the error does not say which.
        half = len(jpegs) // 2
        return [*self._decode_jpegs(jpegs[:half]), *self._decode_jpegs(jpegs[half:])]


def _working_library(device: torch.device) -> Library:
    """Try each on a small image. A build without nvJPEG would leave every image to Pillow."""
    file = io.BytesIO()
    Image.new("RGB", _TEST_IMAGE_SIZE).save(file, "JPEG")
    jpeg = _as_tensor(EncodedImage(file.getvalue()))
    failures = []
    for library in libraries():
        try:
            library.decode_jpegs([jpeg], device)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError) as error:  # The latter is torchvision 0.19's.
            first_line = str(error).partition("\n")[0]
            failures.append(f"{library.name} {library.version}: {first_line}")
        else:
            return library
    raise LoadbenchError(
        f"no library decodes JPEGs on {device} ({'; '.join(failures)}). "
        "Install TorchCodec 0.16 or later, in a build for this device."
    )


def _decode_with_pillow(image: EncodedImage) -> torch.Tensor:
    return torch.from_numpy(image.decode().copy()).permute(2, 0, 1)


def _as_tensor(jpeg: EncodedImage) -> torch.Tensor:
    return torch.frombuffer(jpeg.without_exif(), dtype=torch.uint8)
