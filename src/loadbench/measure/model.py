"""A trial's accelerator, warmed and timed on a batch that is already there. Loads torch."""

import time
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any, cast

import torch

from loadbench.backend.contract import Batch, Request
from loadbench.data.factory import Factory
from loadbench.measure.group import Group, bucket_sizes
from loadbench.measure.supervise import beat
from loadbench.measure.window import MIN_CYCLES
from loadbench.schema.plan import Job
from loadbench.schema.record import Steps
from loadbench.schema.trial import Trial
from loadbench.train.accelerator import Accelerator, Emulated, NoModel
from loadbench.train.core import Trainer
from loadbench.train.exchanging import EmulatedWithExchange
from loadbench.train.models import build_model, gradient_sizes

# cuDNN picks its kernels in the first steps, the loss scale settles, and DDP redraws its buckets.
WARM_STEPS = {"cuda": 10, "mps": 5, "cpu": 1}
# ImageNet's, so that the last layer costs what it does in the published figures. It also leaves
# room for the labels of shards without metadata, of which only some have been seen.
MIN_CLASSES = 1000


def warmed(
    trial: Trial, job: Job, request: Request, group: Group | None
) -> tuple[Accelerator, dict[str, Any]]:
    """The accelerator, and its figures without a loader, against which drift cancels."""
    if trial.kind == "supply":
        return NoModel(), {}
    if job.emulation:
        step_s = job.emulation.step_s(trial.setting.compute)
        if not group:
            return Emulated(step_s), {}
        buckets = bucket_sizes(sizes_bytes(job, request), trial.exchange.bucket_mb)
        return EmulatedWithExchange(step_s, buckets, trial.exchange), {"ceiling_step_s": step_s}
    real = trainer(trial, job, request)
    figures = {"ceiling_step_s": resident_steps(real, request, job.seconds / 2, group).mean_s}
    if group:
        real.distribute(trial.exchange)
        together_s = resident_steps(real, request, job.seconds / 2, group).mean_s
        figures["exchange_s"] = max(together_s - figures["ceiling_step_s"], 0)
    return real, figures


def trainer(trial: Trial, job: Job, request: Request) -> Trainer:
    model = build_model(job.model, _classes(request), job.image_size)
    return Trainer(model, request.device, trial.setting.compute, request.pin_memory)


def sizes_bytes(job: Job, request: Request) -> list[int]:
    return gradient_sizes(job.model, _classes(request), job.image_size)


def resident_steps(real: Trainer, request: Request, seconds: float, group: Group | None) -> Steps:
    """Warm the model on the exact batch shape, then time it."""
    shape: tuple[int, ...] = (request.batch_size, 3, request.image_size, request.image_size)
    uint8, data = request.uint8, cast(object, request.data)
    if isinstance(data, Factory) and data.image_shape:
        shape, uint8 = (request.batch_size, *data.image_shape), data.uint8
    images = torch.randint(256, shape, dtype=torch.uint8) if uint8 else torch.randn(shape)
    batch = (images.to(real.device), torch.arange(request.batch_size, device=real.device) % 2)

    def resident() -> Iterator[Batch]:
        for same in repeat(batch):
            beat()
            yield same

    steps, cycles, decide = real.train(resident()), 0, group.decider() if group else bool
    list(islice(steps, WARM_STEPS[real.device.type]))
    real.synchronize()
    if group:
        group.barrier()
    next(steps)  # Starts on an idle device, so it only marks the window's start.
    started = time.perf_counter()
    while decide(cycles < MIN_CYCLES or time.perf_counter() - started < seconds):
        list(islice(steps, real.cycle_steps))
        cycles += 1
    return real.last_steps(cycles * real.cycle_steps)


def _classes(request: Request) -> int:
    return max(len(request.data.classes), MIN_CLASSES)
