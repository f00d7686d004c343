"""The built-in sample set: generated pictures that cost what ImageNet's photographs cost.

Each is a crop of a fractal texture, tinted and striped by its class, so a model can learn the
classes. The mix of sizes and chroma subsampling follows ImageNet's, and the grain is set so that
file size and decoding time do too; `bench/sample_set.py` measures how closely.
"""

import colorsys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from loadbench.data.protocol import Notify
from loadbench.util.cache import CacheEntry, cache_dir

CLASSES = 16
SPLITS = {"train": 2048, "val": 256}

_FOLDER = "sample-set-1"
_CANVAS = 1024
_SIZES = [(500, 375)] * 8 + [(375, 500)] * 3 + [(500, 333)] * 5
_SIZES += [(333, 500), (320, 240), (500, 500), (1000, 750)]
_SUBSAMPLED_SHARE = 0.22
_GRAIN = 0.95
_QUALITY = 89


def sample_set_entry() -> CacheEntry:
    return CacheEntry(cache_dir() / _FOLDER)


def sample_set(status: Notify = lambda text: None) -> Path:
    """Get the sample set's folder, generating it if it is missing or damaged."""

    def build(draft: Path) -> None:
        status("Generating the sample set")
        generate(draft, SPLITS)

    return sample_set_entry().get(build)


def generate(root: Path, splits: dict[str, int]) -> None:
    """Write an image folder with this many pictures in each split. They never vary."""
    texture = _texture()

    def write_class(label: int) -> None:
        canvas = _canvas(texture, label)
        for split_number, (split, images) in enumerate(splits.items()):
            folder = root / split / f"generated_{label:02}"
            folder.mkdir(parents=True, exist_ok=True)
            for index in range(label, images, CLASSES):
                rng = np.random.default_rng([split_number, index])
                _save_crop(canvas, rng, folder / f"{index:05}.jpg")

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_class, range(CLASSES)))


def _save_crop(canvas: Image.Image, rng: np.random.Generator, path: Path) -> None:
    width, height = _SIZES[rng.integers(len(_SIZES))]
    left = int(rng.integers(_CANVAS - width))
    top = int(rng.integers(_CANVAS - height))
    picture = canvas.crop((left, top, left + width, top + height))
    subsampling = "4:2:0" if rng.random() < _SUBSAMPLED_SHARE else "4:4:4"
    picture.save(path, quality=_QUALITY, subsampling=subsampling)


def _texture() -> NDArray[np.float32]:
    """Make noise whose amplitude falls with frequency, as a photograph's does."""
    rng = np.random.default_rng(0)
    radius = np.hypot(np.fft.fftfreq(_CANVAS)[:, None], np.fft.rfftfreq(_CANVAS)) + 2 / _CANVAS
    spectrum = np.fft.rfft2(rng.standard_normal((4, _CANVAS, _CANVAS))) / radius ** (1 / _GRAIN)
    fields = np.fft.irfft2(spectrum)
    fields /= fields.std()
    brightness = 30 * fields[0]
    colour = 9 * fields[1:]
    return np.asarray(np.moveaxis(brightness + colour, 0, -1), np.float32)


def _canvas(texture: NDArray[np.float32], label: int) -> Image.Image:
    """Mark the texture with a class. Two classes share each hue, and differ in their stripes."""
    hue = label // 2 * 2 / CLASSES
    tint = 255 * np.array(colorsys.hsv_to_rgb(hue, 0.5, 0.65), np.float32)
    # Upright or level stripes, which a flip or a crop leaves as they are.
    wave = 25 * np.sin(np.arange(_CANVAS, dtype=np.float32) / 8)
    stripes = wave[None, :, None]
    if label % 2:
        stripes = wave[:, None, None]
    pixels = np.roll(texture, 61 * label, (0, 1)) + tint + stripes
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
