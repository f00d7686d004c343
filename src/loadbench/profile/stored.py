"""A watched loop as a results file: one trial, of one setting."""

from collections.abc import Sized
from datetime import datetime, timezone
from statistics import fmean

from loadbench import __version__
from loadbench.profile.timeline import LoopFigures, Pace, Timeline
from loadbench.schema.axes import Compute
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Finding
from loadbench.schema.plan import Candidate, Job, Plan
from loadbench.schema.record import Launches, Measurement, Record, Steps
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, Trial
from loadbench.system.gpu import find_devices
from loadbench.system.host import describe_machine
from loadbench.train.accelerator import MIN_STEP_S


def as_results(
    timeline: Timeline,
    figures: LoopFigures,
    loader: object,
    *,
    model_label: str,
    loader_label: str,
    notes: tuple[str, ...],
    findings: tuple[Finding, ...],
) -> Results:
    """Describe a timed loop as a finished run. The keyword arguments are its words."""
    starts = timeline.epoch_starts
    batch_size = max(round(starts.images / starts.steps), 1)
    job = Job(model=model_label, device="cpu")
    gpu = None
    if timeline.activity:
        import torch

        job = Job(model=model_label, device="cuda")
        with torch.cuda.device(timeline.activity.device):
            gpu = find_devices().gpu
    pipeline = Pipeline(backend="watch", format="factory")
    plan = Plan(
        job=job,
        candidates=(Candidate(pipeline=pipeline, label=loader_label, min_workers=0),),
        workers=(getattr(loader, "num_workers", 0),),
        pin_memory=(bool(getattr(loader, "pin_memory", False)),),
        computes=(Compute(batch_size=batch_size),),
        notes=notes,
    )
    record = Record(
        trial=Trial("train", next(plan.grid())),
        status="ok",
        wall_s=timeline.steady_state().total_s,
        measurement=_measurement(timeline, figures, batch_size),
    )
    return Results(
        loadbench_version=__version__,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command="watch",
        machine=describe_machine(gpu),
        data=_data_info(timeline, loader),
        findings=findings,
        plan=plan,
        records=(record,),
        finished=True,
    )


def _measurement(timeline: Timeline, figures: LoopFigures, batch_size: int) -> Measurement:
    # A stored step stands for a block of steps, scaled so that the rate stays exact.
    blocks = timeline.blocks
    scale = batch_size * len(blocks) / timeline.steady_state().images
    waits_s = tuple(scale * block.wait_s for block in blocks)
    busy_s = tuple(scale * block.busy_s for block in blocks)
    durations_s = tuple(max(scale * block.total_s, MIN_STEP_S) for block in blocks)
    phases_s = {"wait": waits_s, "model": busy_s}
    if figures.copy_share and figures.pace in (Pace.COPY, Pace.LAUNCH):
        copy_part = figures.copy_share / (1 - figures.wait_share)
        phases_s = {
            "wait": waits_s,
            "transfer": tuple(copy_part * step_s for step_s in busy_s),
            "model": tuple((1 - copy_part) * step_s for step_s in busy_s),
        }
    model_s = max(fmean(phases_s["model"]), MIN_STEP_S)
    launches = None
    if figures.pace is Pace.LAUNCH:
        # A GPU that runs out of work within a step follows the host, so their steps are as long.
        launches = Launches(
            step_s=model_s, launch_s=model_s, gpu_utilization=figures.step_utilization
        )
    return Measurement(
        steps=Steps(durations_s=durations_s, phases_s=phases_s),
        ceiling_step_s=model_s,
        launches=launches,
        epoch_start_s=timeline.epoch_starts.wait_s / timeline.epoch_starts.steps,
    )


def _data_info(timeline: Timeline, loader: object) -> DataInfo:
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, Sized):
        samples = len(dataset)
    else:
        images = timeline.steady_state().images + timeline.epoch_starts.images
        passes = timeline.epoch_starts.steps
        samples = images // passes
    if dataset is None:
        return DataInfo.opaque(type(loader).__name__, samples)
    return DataInfo.opaque(type(dataset).__name__, samples)
