"""A trial's accelerator, warmed and timed on a batch that stays on the device. Loads torch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch

from loadbench.backend.contract import Batch, Request
from loadbench.data.factory import Factory
from loadbench.measure.group import Group, bucket_sizes
from loadbench.measure.heartbeat import beat
from loadbench.measure.window import MIN_CYCLES, Decide, advance, decide_alone
from loadbench.schema.plan import Job
from loadbench.schema.record import Steps, TrialPhase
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


@dataclass(frozen=True)
class WarmAccelerator:
    """An accelerator that is ready to be timed with a loader.

    Its times without a loader come from the same process, so drift cancels in a comparison.
    """

    accelerator: Accelerator
    ceiling_step_s: float | None = None
    exchange_s: float | None = None
    """What exchanging gradients with the other ranks adds to that step."""

    @property
    def is_real_model(self) -> bool:
        return isinstance(self.accelerator, Trainer)


def warm_accelerator(
    trial: Trial, job: Job, request: Request, group: Group | None
) -> WarmAccelerator:
    """Make what takes the loader's batches: nothing, the emulated accelerator or a real model."""
    if trial.kind == "supply":
        return WarmAccelerator(NoModel())
    if job.emulation:
        step_s = job.emulation.step_s(trial.setting.compute)
        if not group:
            return WarmAccelerator(Emulated(step_s))
        buckets = bucket_sizes(gradient_sizes_bytes(job, request), trial.exchange.bucket_mb)
        return WarmAccelerator(EmulatedWithExchange(step_s, buckets, trial.exchange), step_s)
    trainer = build_trainer(trial, job, request)
    ceiling_step_s = time_ceiling(trainer, request, job.seconds / 2, group).mean_s
    if not group:
        return WarmAccelerator(trainer, ceiling_step_s)
    trainer.distribute(trial.exchange)
    step_with_exchange_s = time_ceiling(trainer, request, job.seconds / 2, group).mean_s
    return WarmAccelerator(trainer, ceiling_step_s, max(step_with_exchange_s - ceiling_step_s, 0))


def build_trainer(trial: Trial, job: Job, request: Request) -> Trainer:
    """Put the job's model on the device, with the trial's settings."""
    beat(TrialPhase.WARMING_MODEL)
    model = build_model(job.model, _class_count(request), job.image_size)
    return Trainer(model, request.device, trial.setting.compute, request.pin_memory)


def gradient_sizes_bytes(job: Job, request: Request) -> list[int]:
    """Return the size of each gradient of the job's model."""
    beat(TrialPhase.WARMING_MODEL)
    return gradient_sizes(job.model, _class_count(request), job.image_size)


def time_ceiling(trainer: Trainer, request: Request, seconds: float, group: Group | None) -> Steps:
    """Warm the model on the exact batch shape, then time it with no loader."""
    steps = trainer.train(_repeat(_random_batch(request, trainer.device)))
    advance(steps, WARM_STEPS[trainer.device.type])
    trainer.synchronize()
    decide: Decide = decide_alone
    if group:
        group.barrier()
        decide = group.decider()
    next(steps)  # Starts on an idle device, so it only marks the window's start.
    started = time.perf_counter()
    cycles = 0
    while decide(cycles < MIN_CYCLES or time.perf_counter() - started < seconds):
        advance(steps, trainer.cycle_steps)
        cycles += 1
    return trainer.last_steps(cycles * trainer.cycle_steps)


def _random_batch(request: Request, device: torch.device) -> Batch:
    """Make a batch of the shape and type that the loader will give."""
    image_shape: tuple[int, ...] = (3, request.image_size, request.image_size)
    uint8 = request.uint8
    data = cast(object, request.data)
    if isinstance(data, Factory) and data.image_shape:
        image_shape = data.image_shape
        uint8 = data.uint8
    shape = (request.batch_size, *image_shape)
    images = torch.randint(256, shape, dtype=torch.uint8) if uint8 else torch.randn(shape)
    labels = torch.arange(request.batch_size, device=device) % 2
    return images.to(device), labels


def _repeat(batch: Batch) -> Iterator[Batch]:
    while True:
        beat(TrialPhase.WARMING_MODEL)
        yield batch


def _class_count(request: Request) -> int:
    return max(len(request.data.classes), MIN_CLASSES)
