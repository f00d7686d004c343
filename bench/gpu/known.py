"""Four jobs whose limit is known by construction. Each must get its verdict."""

from dataclasses import dataclass
from pathlib import Path

from gpu.context import Context, Json
from gpu.outcomes import Status
from known_backend import environment

MODELS = Path(__file__).with_name("models.py")
BATCH_SIZE = 64
GPU_WINDOW_S = 1.0
# The CPU copies no batch, so large images would only cost it time.
CPU_IMAGE_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class Job:
    verdict: str
    model: str
    """A function of `models.py`."""
    cpu_model: str | None = None
    """The model with which a CPU has the same limit, if it can have that limit at all."""
    image_size: int = 8
    pin_memory: str = "on"
    slow_loader: str = "off"


JOBS = (
    Job(verdict="input-bound", model="light", cpu_model="light", slow_loader="on"),
    Job(verdict="compute-bound", model="heavy", cpu_model="heavy_for_cpu"),
    Job(verdict="launch-bound", model="many_kernels"),
    # A batch has 200 MB, and copying that from pageable memory takes 10 ms or more.
    Job(verdict="transfer-bound", model="light", image_size=512, pin_memory="off"),
)


def run(context: Context) -> None:
    for job in JOBS:
        with context.attempt(job.verdict):
            judge(context, job, _measure(context, job))


def _measure(context: Context, job: Job) -> Json:
    model = job.model
    image_size = job.image_size
    window_s = GPU_WINDOW_S
    if not context.on_gpu:
        model = job.cpu_model or job.model
        image_size = CPU_IMAGE_SIZE
        window_s = context.size.window_s
    with environment() as variables:
        report = context.measure(
            job.verdict,
            "run",
            context.pictures,
            env=variables,
            device=context.device,
            model=f"{MODELS}:{model}",
            backend="held",
            set=f"slow={job.slow_loader}",
            workers=0,
            normalize="workers",
            pin_memory=job.pin_memory,
            batch_size=BATCH_SIZE,
            image_size=image_size,
            seconds=window_s,
            repeats=context.size.repeats,
        )
    return report["best"]


def judge(context: Context, job: Job, point: Json) -> None:
    detail = f"called {point['verdict']}, at {point['ceiling_share']['value']:.0%} of the ceiling"
    if context.on_gpu or job.cpu_model:
        context.expect(job.verdict, point["verdict"] == job.verdict, detail, point=point)
    else:
        context.record(job.verdict, Status.SKIPPED, "It ran, but a CPU cannot have this limit.")
