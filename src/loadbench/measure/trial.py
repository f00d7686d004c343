"""What happens inside a trial's process."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from loadbench.backend import registry
from loadbench.backend.contract import Request, Stream
from loadbench.data import storage
from loadbench.data.splits import Split
from loadbench.measure.supervise import beat
from loadbench.measure.team import Place
from loadbench.measure.usage import Counters, Meter, usage_between
from loadbench.measure.window import Window, time_window
from loadbench.schema.plan import Job
from loadbench.schema.record import Measurement, Steps
from loadbench.schema.trial import Setting, Trial
from loadbench.system import processes
from loadbench.system.cpu import usable_cores
from loadbench.system.gpu import watching_gpu
from loadbench.train.accelerator import Accelerator


def request_for(setting: Setting, job: Job, data: Split, place: Place | None = None) -> Request:
    return Request(
        data=data,
        batch_size=setting.compute.batch_size,
        image_size=job.image_size,
        augment=job.augment,
        workers=setting.workers,
        uint8=setting.pipeline.normalize == "device",
        pin_memory=setting.pin_memory,
        device=f"cuda:{place.local_rank}" if place and job.device == "cuda" else job.device,
        seed=job.seed,
        rank=place.rank if place else 0,
        world_size=place.size if place else 1,
        cycle=True,
        options=dict(setting.pipeline.options),
    )


def measure(
    trial: Trial, job: Job, data: Split, place: Place | None, time_epoch_start: bool
) -> Measurement:
    import torch

    from loadbench.measure import model
    from loadbench.measure.group import Group

    backend = registry.get(trial.setting.pipeline.backend)
    request = request_for(trial.setting, job, data, place)
    backend.load()
    torch.manual_seed(job.seed)
    if "OMP_NUM_THREADS" not in os.environ:
        # torch would count the host's cores, whatever the quota.
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if trial.kind == "stages":
        torch.set_num_threads(1)
        return Measurement(stage_cpu_s=dict(backend.stage_costs(request)))
    group = Group(place, request.device, job.timeout_s) if place and place.size > 1 else None
    figures: dict[str, Any] = {}
    if group and trial.kind == "all-reduce":
        figures["all_reduce"] = group.time_all_reduce(model.sizes_bytes(job, request), job.seconds)
    elif trial.kind == "ceiling":
        figures["steps"] = model.resident_steps(
            model.trainer(trial, job, request), request, job.seconds, group
        )
    else:
        accelerator, figures = model.warmed(trial, job, request, group)
        if job.cache == "cold":
            storage.evict(storage.whole(data))
        if group:
            group.barrier()
        opening = time.perf_counter()
        with closing(backend.open(request)) as stream:
            decide = group.decider() if group else bool
            figures |= _steady_state(
                stream, accelerator, job, time.perf_counter() - opening, decide
            )
            if time_epoch_start:
                figures["epoch_start_s"] = _epoch_start_s(stream, figures["steps"])
            figures |= {"details": dict(stream.details), "code": stream.code}
    if group:
        group.barrier()  # A rank that left now would break the others' connections.
    return Measurement(**figures)


def _steady_state(
    stream: Stream,
    accelerator: Accelerator,
    job: Job,
    open_s: float,
    decide: Callable[[bool], bool],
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
    unread = len(request.own_range) - stream.buffered_samples
    last_batch = (
        unread // request.batch_size - stream.queued_batches if job.cache == "cold" else None
    )
    with ExitStack() as stack:
        window = time_window(
            stream,
            accelerator,
            job.seconds,
            last_batch=last_batch,
            decide=decide,
            on_stage=on_stage,
        )
    usage = usage_between(counters["drained"], counters["ended"]).model_copy(update=gpu)
    if job.cache == "remote":  # The kernel counts only what comes from a disk.
        usage = usage.model_copy(update={"read_bytes": None})
    drained = counters["drained"].images - counters["started"].images
    drain_cpu_s = counters["drained"].cpu_s - counters["started"].cpu_s
    return {
        "steps": window.steps,
        "usage": usage,
        "first_batch_s": open_s + window.first_batch_s,
        "loader_cpu_s_per_image": drain_cpu_s / drained if drained else 0.0,
        # From the fork server down, as it holds a share of the imported libraries' pages.
        "pss_bytes": processes.pss_bytes(processes.tree(os.getppid())),
        "cache": job.cache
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
