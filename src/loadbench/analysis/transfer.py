"""What it costs to get a loader's batches to the GPU, which only its training trials show."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from loadbench.schema.record import Record


@dataclass(frozen=True)
class Transfer:
    copy_s_per_image: float
    """How long the GPU waits for the copy in a plain loop. Any other loop copies ahead."""
    pinned_images_per_s: float
    """The most that the one thread that pins batches can pass on."""


def measured_transfer(records: Iterable[Record], pin_memory: bool) -> Transfer:
    """Summarise those of one pipeline's trials that trained with this value of `pin_memory`."""
    copies_s = []
    pinning_rates = []
    for record in records:
        setting = record.trial.setting
        measurement = record.measurement
        if record.trial.kind != "train" or setting.pin_memory != pin_memory or not measurement:
            continue
        if measurement.plain_loop and measurement.steps:
            copy_s = measurement.stall_share("transfer") * measurement.steps.mean_s
            copies_s.append(copy_s / setting.compute.batch_size)
        usage = measurement.usage
        if usage and usage.pin_thread_cpu_s:
            pinning_rates.append(usage.images / usage.pin_thread_cpu_s)
    return Transfer(median(copies_s or [0.0]), max(pinning_rates, default=math.inf))
