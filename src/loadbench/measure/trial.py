"""What happens inside a trial's process."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice, repeat
from typing import Any

from loadbench import registry
from loadbench.backend.contract import Batch, Request, Stream
from loadbench.data.splits import Split
from loadbench.measure.supervise import beat
from loadbench.measure.usage import Counters, Meter, usage_between
from loadbench.measure.window import MIN_CYCLES, Window, time_window
from loadbench.schema.plan import Job
from loadbench.schema.record import Measurement, Steps
from loadbench.schema.trial import Setting, Trial
from loadbench.system import processes, storage
from loadbench.system.cpu import usable_cores
from loadbench.system.gpu import watching_gpu
from loadbench.train.accelerator import Accelerator, Emulated, NoModel

# cuDNN picks its kernels in the first steps, and the loss scale settles in a few more.
WARM_STEPS = {"cuda": 10, "mps": 5, "cpu": 1}
# ImageNet's, so that the last layer costs what it does in the published figures.
MIN_CLASSES = 1000


def request_for(setting: Setting, job: Job, data: Split) -> Request:
    return Request(
        data=data,
        batch_size=setting.compute.batch_size,
        image_size=job.image_size,
        workers=setting.workers,
        uint8=setting.pipeline.normalize == "device",
        pin_memory=setting.pin_memory,
        device=job.device,
        seed=job.seed,
        cycle=True,
        options=dict(setting.pipeline.options),
    )


def measure(trial: Trial, job: Job, data: Split, time_epoch_start: bool) -> Measurement:
    import torch

    backend, request = (
        registry.get(trial.setting.pipeline.backend),
        request_for(trial.setting, job, data),
    )
    backend.load()
    torch.manual_seed(job.seed)
    if "OMP_NUM_THREADS" not in os.environ:
        # torch would count the host's cores, whatever the quota.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if trial.kind == "stages":
        torch.set_num_threads(1)
        return Measurement(stage_cpu_s=dict(backend.stage_costs(request)))
    accelerator, ceiling_step_s = _accelerator(trial, job, request), None
    if trial.kind != "supply" and not job.emulation:
        # A train trial takes its own ceiling too, so that drift between trials cancels.
        alone = _ceiling(accelerator, request, job.seconds / (1 if trial.kind == "ceiling" else 2))
        if trial.kind == "ceiling":
            return Measurement(steps=alone)
        ceiling_step_s = alone.mean_s
    if job.cache == "cold":
        storage.evict(storage.whole(data))
    opening = time.perf_counter()
    with closing(backend.open(request)) as stream:
        figures = _steady_state(stream, accelerator, job, time.perf_counter() - opening)
        if time_epoch_start:
            figures["epoch_start_s"] = _epoch_start_s(stream, figures["steps"])
        details = dict(stream.details)
        return Measurement(
            **figures, ceiling_step_s=ceiling_step_s, details=details, code=stream.code
        )


def _accelerator(trial: Trial, job: Job, request: Request) -> Accelerator:
    compute = trial.setting.compute
    if trial.kind == "supply":
        return NoModel()
    if job.emulation and (rate := job.emulation.rate(compute)):
        return Emulated(compute.batch_size / rate.images_per_s)
    from loadbench.train.core import Trainer, build_model

    # Shards without metadata show only some of their labels, so the head leaves room for more.
    model = build_model(job.model, max(len(request.data.classes), MIN_CLASSES), job.image_size)
    return Trainer(model, request.device, compute, request.pin_memory)


def _ceiling(accelerator: Accelerator, request: Request, seconds: float) -> Steps:
    """Warm the model on the exact batch shape, then time it on a batch that is already there."""
    import torch

    shape = (request.batch_size, 3, request.image_size, request.image_size)
    images = torch.randint(256, shape, dtype=torch.uint8) if request.uint8 else torch.randn(shape)
    batch = (images.to(request.device), torch.arange(request.batch_size, device=request.device) % 2)

    def resident() -> Iterator[Batch]:
        for same in repeat(batch):
            beat()
            yield same

    steps, count = accelerator.train(resident()), 0
    list(islice(steps, WARM_STEPS[request.device]))
    accelerator.synchronize()
    next(steps)  # Starts on an idle device, so it only marks the window's start.
    started = time.perf_counter()
    while count < MIN_CYCLES or time.perf_counter() - started < seconds:
        next(steps)
        count += 1
    return accelerator.last_steps(count)


def _steady_state(
    stream: Stream, accelerator: Accelerator, job: Job, open_s: float
) -> dict[str, Any]:
    request = stream.request
    meters: list[Meter] = []
    counters: dict[str, Counters] = {}
    gpu: dict[str, float] = {}

    def on_stage(stage: str, batches: int) -> None:
        beat()
        if stage == "started":
            meters.append(Meter())
        elif stage == "drained":  # Until now no model has run, and workers were being forked.
            stack.enter_context(watching_gpu(request.device, gpu))
        if stage != "step":
            counters[stage] = meters[0].read(batches * request.batch_size)

    # After this batch, the loader's read-ahead reaches data that it has already cached.
    unread = len(request.data) - stream.buffered_samples
    last_batch = (
        unread // request.batch_size - stream.queued_batches if job.cache == "cold" else None
    )
    with ExitStack() as stack:
        window = time_window(
            stream, accelerator, job.seconds, last_batch=last_batch, on_stage=on_stage
        )
    usage = usage_between(counters["drained"], counters["ended"]).model_copy(update=gpu)
    drained = counters["drained"].images - counters["started"].images
    drain_cpu_s = counters["drained"].cpu_s - counters["started"].cpu_s
    return {
        "steps": window.steps,
        "usage": usage,
        "first_batch_s": open_s + window.first_batch_s,
        "loader_cpu_s_per_image": drain_cpu_s / drained if drained else 0.0,
        # From the fork server down, as it holds a share of the imported libraries' pages.
        "pss_bytes": processes.pss_bytes(processes.tree(os.getppid())),
        "cache": "warm"
        if last_batch is None
        else _coldness(request, window, last_batch, counters["ended"]),
    }


def _coldness(request: Request, window: Window, last_batch: int, end: Counters) -> str:
    if window.batches_taken > last_batch:
        return "too-little-data"
    image_bytes = sum(map(os.path.getsize, request.data.files())) / len(request.data)
    fetched = (end.read_bytes or 0) >= storage.CONFIRMING_SHARE * end.images * image_bytes
    return "cold" if fetched else "not-evicted"


def _epoch_start_s(stream: Stream, steps: Steps) -> float:
    """The wait for the first batch of a later epoch."""
    # At a real epoch's end the workers are idle, so they are left to fill the queue first.
    time.sleep(min(stream.queued_batches * steps.mean_s, 1.0))
    started = time.perf_counter()
    next(stream.batches(1))
    return time.perf_counter() - started
