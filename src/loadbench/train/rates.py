"""The rates that the emulated accelerator can demand."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from loadbench.util.errors import UsageError, unknown

if TYPE_CHECKING:
    from loadbench.schema.axes import Compute

DEFAULT_GPU = "v100"
PUBLISHED_IMAGE_SIZE = 224
USER_SOURCE = "given by the user"
SOURCES = {
    "lambda": "Lambda's deeplearning-benchmark",
    "nvidia": "NVIDIA's DeepLearningExamples",
    "timm": "timm's training benchmarks",
}


@dataclass(frozen=True)
class Published:
    gpu: str
    model: str
    amp: bool
    channels_last: bool
    images_per_s: float
    source: str

    @property
    def label(self) -> str:
        return ("AMP" if self.amp else "fp32") + (", channels_last" if self.channels_last else "")

    def covers(self, compute: "Compute") -> bool:
        """A published rate is a level of demand, whatever the batch size or AMP type."""
        asked = (compute.amp != "off", compute.channels_last, compute.compile)
        return asked == (self.amp, self.channels_last, False)


def table() -> list[Published]:
    rows = csv.DictReader(files(__package__).joinpath("accelerators.csv").read_text().splitlines())
    return [
        Published(
            row["gpu"],
            row["model"],
            row["precision"] == "amp",
            row["channels_last"] == "true",
            float(row["images_per_s"]),
            SOURCES[row["source"]],
        )
        for row in rows
    ]


def gpu_key(text: str) -> str | None:
    """The table's name for a GPU as people write it: "RTX 3090", "H100 PCIe"."""
    keys = {re.sub(r"\W", "", row.gpu): row.gpu for row in table()}
    return keys.get(re.sub(r"[\W_]|^nvidia", "", text.lower()))


def published(
    gpu: str, model: str, image_size: int, flag: str = "--emulate"
) -> Sequence[Published]:
    key = gpu_key(gpu)
    if key is None:
        error = unknown("GPU", gpu, dict.fromkeys(row.gpu for row in table()))
        raise UsageError(f"{error} Or give a rate in images/s.")
    rows = [row for row in table() if (row.gpu, row.model) == (key, model)]
    fix = f"Give your training step's rate, as in {flag} 1500"
    fix += ", or train for real with --device cpu" if flag == "--emulate" else ""
    if not rows:
        others = sorted({row.gpu for row in table() if row.model == model})
        elsewhere = f", or choose {' or '.join(others)}" if others else ""
        raise UsageError(f"there is no published rate for {model} on {key}. {fix}{elsewhere}.")
    if image_size != PUBLISHED_IMAGE_SIZE:
        raise UsageError(f"published rates are for 224 pixels, not {image_size}. {fix}.")
    return rows


def given_rate(text: str) -> float | None:
    """`text` as images per second, if it is a number."""
    try:
        rate = float(text)
    except ValueError:
        return None
    if not math.isfinite(rate) or rate <= 0:
        raise UsageError(f"the rate {text} cannot be emulated. Give images per second above zero.")
    return rate


def names_results(text: str) -> bool:
    return gpu_key(text) is None and (Path(text).exists() or "/" in text or text.endswith(".json"))
