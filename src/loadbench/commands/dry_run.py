"""`shard --dry-run`: convert a sample elsewhere, and scale up what that took."""

import random
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from loadbench.analysis.stats import Estimate, Noise
from loadbench.backend import registry
from loadbench.backend.recipe import eval_short_side
from loadbench.data import images
from loadbench.data.dataset import open_dataset
from loadbench.data.splits import ImageFiles
from loadbench.measure.runner import Runner
from loadbench.report.phrases import gain
from loadbench.schema.manifest import ShardSettings
from loadbench.schema.plan import Job
from loadbench.schema.trial import Pipeline, Setting, Trial
from loadbench.shard import plan
from loadbench.shard.convert import convert
from loadbench.shard.encode import stored_jpeg
from loadbench.shard.output import refuse_inside_source
from loadbench.system.cpu import usable_cores
from loadbench.util.errors import LoadbenchError
from loadbench.util.formatting import count, duration, size

SAMPLE_IMAGES = 512
ROUNDS = 3
IMAGE_SIZE = 224


def predictions(
    splits: Mapping[str, ImageFiles], out: Path, settings: ShardSettings, workers: int | None
) -> Iterator[str]:
    """Lines for the user, each as soon as it is known. Nothing is written to `out`."""
    refuse_inside_source(out, splits.values())
    files, total = max(splits.values(), key=len), sum(map(len, splits.values()))
    sample = files.subset(
        sorted(
            random.Random(settings.seed).sample(range(len(files)), min(SAMPLE_IMAGES, len(files)))
        )
    )
    for name, split in splits.items():
        shards = plan.shard_count(len(split), plan.estimate_bytes(split), settings)
        yield f"{name}: {count(len(split), 'image')} in {count(shards, 'shard')}"
    with tempfile.TemporaryDirectory() as scratch:
        few = settings.model_copy(update={"shards": workers or usable_cores()})
        started = time.perf_counter()
        manifest = convert({"train": sample}, Path(scratch, "asked"), few, workers=workers)
        scale, seconds = total / len(sample), time.perf_counter() - started
        needed = scale * sum(file.size_bytes for file in manifest.files.values())
        home = next(
            folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists()
        )
        free = shutil.disk_usage(home).free
        yield (
            f"Predicted from {count(len(sample), 'image')}: {size(needed)}, "
            f"in {duration(seconds * scale)} on a disk like the temporary folder's."
        )
        yield f"Free space in {home}: {size(free)}." + " That is not enough." * (needed > free)
        if skipped := manifest.splits["train"].skipped:
            name, cause = next(iter(skipped.items()))
            yield f"Bad files in the sample: {len(skipped):,}, such as {name} ({cause})."
        if settings.short_side or settings.quality:
            yield (
                f"Evaluation pixels at {IMAGE_SIZE} change by a mean of "
                f"{_pixel_loss(sample, settings):.1f} levels in 255 (measured)."
            )
            copied = few.model_copy(update={"short_side": None, "quality": None})
            convert({"train": sample}, Path(scratch, "copied"), copied, workers=workers)
            ratio = _loader_gain(Path(scratch, "asked"), Path(scratch, "copied"))
            yield (
                f"{registry.DEFAULT_BACKEND} loads these shards at {gain(ratio)} its rate on "
                "unchanged ones (measured)."
            )


def _pixel_loss(files: ImageFiles, settings: ShardSettings) -> float:
    differences = []
    for path in files.files():
        with suppress(images.BadImage):
            before = images.decode_image(data := images.read(path))
            after = images.decode_image(stored_jpeg(data, settings)[0])
            # One shape for both, so that a rounded side does not pass for a loss.
            shape = [eval_short_side(IMAGE_SIZE) * side // min(before.size) for side in before.size]
            one, other = (
                np.asarray(each.resize((shape[0], shape[1]), Image.Resampling.BILINEAR), np.int16)
                for each in (before, after)
            )
            differences.append(float(np.abs(one - other).mean()))
    return fmean(differences)


def _loader_gain(ours: Path, theirs: Path) -> Estimate:
    name, job = registry.DEFAULT_BACKEND, Job(loader_only=True, seconds=0.5, image_size=IMAGE_SIZE)
    sources = [
        next(iter(open_dataset([path], print).split("train").values())) for path in (ours, theirs)
    ]
    options = tuple(registry.resolve_options(name, {}).items())
    pipeline = Pipeline(backend=name, format=sources[0].format, options=options)
    trial, rates = Trial("supply", Setting(pipeline=pipeline, workers=usable_cores())), ([], [])  # type: ignore[var-annotated]
    with closing(Runner()) as runner:
        for number in range(1, ROUNDS + 1):
            for source, samples in zip(sources, rates, strict=True):
                record = runner.run(job, {source.format: source.load(None)}, trial, 0)
                if record.failure:
                    raise LoadbenchError(f"the loader failed: {record.failure.cause}.")
                samples.append((number, record.images_per_s))
    noise = Noise(rates, assumed=0)
    ratio = noise.paired(rates[0], noise, rates[1], "measured")
    assert ratio
    return ratio
