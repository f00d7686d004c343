"""The checks on one backend. They run in that backend's own process."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torchvision import transforms

from loadbench.backend import CROP_RATIO, CROP_SCALE, Batch, ImageFiles, Request, Split, registry
from loadbench.backend.torch_loader import pillow_transform
from loadbench.data.images import decode_image, read
from loadbench.measure.supervise import beat
from loadbench.schema.trial import Pipeline
from loadbench.verify.findings import Figures
from loadbench.verify.probe import PROBE_SIZE

# Further from every reference than this, in mean levels, an image is some other picture.
OTHER_PICTURE = 25
THUMBNAIL = 8
CROP_SAMPLES = 2048
SHUFFLE_BATCHES = 32


@dataclass(frozen=True)
class Inputs:
    data: Split
    reference: ImageFiles
    """The files that the stock pipeline reads for the same samples."""
    probe: Split
    image_size: int
    workers: int
    seed: int


def examine(pipeline: Pipeline, inputs: Inputs) -> Figures:
    request = Request(
        data=inputs.data,
        image_size=inputs.image_size,
        workers=inputs.workers,
        seed=inputs.seed,
        device="cuda" if torch.cuda.is_available() else "cpu",
        options=dict(pipeline.options),
    )

    def batches(**changes: Any) -> Iterator[Batch]:
        with closing(registry.get(pipeline.backend).open(replace(request, **changes))) as stream:
            for images, labels in stream.batches(0):
                beat()
                yield images.cpu(), labels.cpu()

    registry.get(pipeline.backend).load()
    size = min(request.batch_size, max(len(inputs.data) // 4, 1))
    seen = [
        labels
        for _, labels in islice(batches(batch_size=size, image_size=THUMBNAIL), SHUFFLE_BATCHES)
    ]
    return Figures(
        **_samples(batches(train=False), inputs.reference, replace(request, train=False)),
        **_crops(batches(data=inputs.probe, cycle=True, image_size=64)),
        **_shuffle(seen, inputs.reference),
    )


def _samples(batches: Iterator[Batch], files: ImageFiles, request: Request) -> dict[str, Any]:
    """Backends deliver in their own order, so each image is matched to the nearest unused one."""
    transform, side = pillow_transform(request), request.image_size
    expected = torch.empty((len(files), 3, side, side), dtype=torch.uint8)
    for index, path in enumerate(files.files()):
        beat()
        expected[index] = transform(decode_image(read(path)))
    prints, truth = torch.stack([_thumbnail(each) for each in expected]), torch.tensor(files.labels)
    unused, differences, strangers, mislabelled = (
        torch.ones(len(files), dtype=torch.bool),
        [],
        0,
        [],
    )
    for images, labels in batches:
        for image, label in zip(images, labels, strict=True):
            # Among near-identical pictures, the one with the same label is meant.
            distances = (prints - _thumbnail(image)).abs().mean(1) + 0.5 * (truth != label)
            index = int(distances.masked_fill(~unused, math.inf).argmin())
            difference = float((image.float() - expected[index]).abs().mean())
            if (
                not unused[index]
                or difference > OTHER_PICTURE
                or distances[index] > distances.min() + 1
            ):
                strangers += 1
                continue
            unused[index] = False
            differences.append(difference)
            mislabelled += [files.name(index)] if truth[index] != label else []
    return {
        "samples": len(files),
        "missing": [files.name(index) for index in unused.nonzero().flatten().tolist()],
        "extra": strangers,
        "mislabelled": mislabelled,
        "pixel_difference": float(np.mean(differences)) if differences else None,
    }


def _thumbnail(image: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.adaptive_avg_pool2d(image.float(), THUMBNAIL).flatten()


def _crops(batches: Iterator[Batch]) -> dict[str, Any]:
    """The probe's red rises across it and its green down it, so a crop shows its own extent."""
    areas, flips = [], []
    for images, _ in batches:
        across, down = images[:, 0].float().mean(1), images[:, 1].float().mean(2)
        # The two halves' means lie half the extent apart.
        width, height = (
            2 * (second.mean(1) - first.mean(1)) / 255
            for first, second in (across.chunk(2, 1), down.chunk(2, 1))
        )
        areas += (width.abs() * height).tolist()
        flips += (width < 0).tolist()
        if len(areas) >= CROP_SAMPLES:
            break
    torch.manual_seed(0)
    blank = torch.empty(1, PROBE_SIZE[1], PROBE_SIZE[0])
    boxes = (
        transforms.RandomResizedCrop.get_params(blank, CROP_SCALE, CROP_RATIO)
        for _ in range(4 * CROP_SAMPLES)
    )
    stock = np.sort([height * width / math.prod(PROBE_SIZE) for _, _, height, width in boxes])
    ours = np.sort(areas)
    gap = np.abs(
        np.searchsorted(stock, ours) / len(stock) - (np.arange(len(ours)) + 0.5) / len(ours)
    )
    return {
        "crop_area": float(ours.mean()),
        "stock_crop_area": float(stock.mean()),
        "crop_distance": float(gap.max()),
        "flipped": float(np.mean(flips)),
    }


def _shuffle(batches: list[torch.Tensor], files: ImageFiles) -> dict[str, Any]:
    rng, size = np.random.default_rng(0), len(batches[0])
    uniform = [len(set(rng.choice(files.labels, size, replace=False))) for _ in range(256)]
    return {
        "classes_per_batch": float(np.mean([len(labels.unique()) for labels in batches])),
        "uniform_classes_per_batch": float(np.mean(uniform)),
    }
