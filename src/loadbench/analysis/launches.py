"""Tell whether a ceiling is set by the GPU, or by the host that launches the GPU's kernels."""

from statistics import median

from loadbench.schema.axes import Compute
from loadbench.schema.record import Launches
from loadbench.schema.results import Results
from loadbench.schema.thresholds import LAUNCH_BOUND_SHARE

# With no figure from NVML, the launches must fill nearly all of the step.
SURELY_LAUNCH_BOUND_SHARE = 0.95


def launches(results: Results, compute: Compute) -> Launches | None:
    """Return the medians over the trials that timed this step alone. None off CUDA."""
    timed = [
        record.measurement.launches
        for record in results.records
        if record.measurement
        and record.measurement.launches
        and record.trial.setting.compute == compute
    ]
    if not timed:
        return None
    utilizations = [each.gpu_utilization for each in timed if each.gpu_utilization is not None]
    return Launches(
        step_s=median(each.step_s for each in timed),
        launch_s=median(each.launch_s for each in timed),
        gpu_utilization=median(utilizations) if utilizations else None,
    )


def is_launch_bound(timed: Launches) -> bool:
    """Tell whether the GPU runs out of work because the host cannot launch it fast enough."""
    launch_share = timed.launch_s / timed.step_s
    if timed.gpu_utilization is None:
        return launch_share >= SURELY_LAUNCH_BOUND_SHARE
    # Either sign alone can mislead: a step of very many kernels blocks on the device's queue, and
    # NVML's figure lags.
    return launch_share >= LAUNCH_BOUND_SHARE and timed.gpu_utilization < LAUNCH_BOUND_SHARE
