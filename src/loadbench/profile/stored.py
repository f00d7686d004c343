"""A watched loop as a results file: one trial, of one setting."""

from collections.abc import Sized
from datetime import datetime, timezone
from typing import Any

from loadbench import __version__
from loadbench.profile.timeline import TOLERATED_WAIT, Block, Timeline
from loadbench.schema.axes import Compute
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Finding
from loadbench.schema.plan import Candidate, Job, Plan
from loadbench.schema.record import Measurement, Record, Steps
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, Trial
from loadbench.system.gpu import find_devices
from loadbench.system.host import describe_machine


def as_results(timeline: Timeline, loader: Any, on_cuda: bool) -> Results:
    total, starts = sum(timeline.blocks, Block()), timeline.epoch_starts
    batch_size = max(round(starts.images / starts.steps), 1)
    # A stored step stands for a block of steps, scaled so that the rate stays exact.
    scale = batch_size * len(timeline.blocks) / total.images
    waits, busy = (
        tuple(scale * getattr(b, name) for b in timeline.blocks) for name in ("wait_s", "busy_s")
    )
    steps = Steps(
        durations_s=tuple(max(w + b, 1e-9) for w, b in zip(waits, busy, strict=True)),
        phases_s={"wait": waits, "model": busy},
    )
    pipeline, workers = (
        Pipeline(backend="watch", format="factory"),
        getattr(loader, "num_workers", 0),
    )
    plan = Plan(
        job=Job(model="your model", device="cuda" if on_cuda else "cpu"),
        candidates=(Candidate(pipeline=pipeline, label="your loader", min_workers=0),),
        workers=(workers,),
        pin_memory=(bool(getattr(loader, "pin_memory", False)),),
        computes=(Compute(batch_size=batch_size),),
        notes=("This is one process, so its intervals rest on an assumed spread.",),
    )
    measurement = Measurement(
        steps=steps,
        ceiling_step_s=sum(busy) / len(busy),
        epoch_start_s=starts.wait_s / starts.steps,
    )
    dataset = getattr(loader, "dataset", None)
    samples = (
        len(dataset) if isinstance(dataset, Sized) else (total + starts).images // starts.steps
    )
    stall = Finding(
        topic="your loop",
        text=f"waiting for each epoch's first batch takes {timeline.start_share:.0%} of the run, "
        "which the rates leave out",
        fix="Keep the workers between epochs, with persistent_workers=True.",
    )
    return Results(
        loadbench_version=__version__,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command="watch",
        machine=describe_machine(find_devices().gpu if on_cuda else None),
        data=DataInfo.opaque(type(loader if dataset is None else dataset).__name__, samples),
        findings=(stall,) if timeline.start_share > TOLERATED_WAIT else (),
        plan=plan,
        records=(
            Record(
                trial=Trial("train", next(plan.grid())),
                status="ok",
                wall_s=total.wait_s + total.busy_s,
                measurement=measurement,
            ),
        ),
        finished=True,
    )
