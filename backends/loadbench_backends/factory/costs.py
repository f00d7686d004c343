"""Time the steps of the user's pipeline."""

from collections import defaultdict

from loadbench.backend import LoadbenchError, Request, diagnose
from loadbench_backends.factory.stream import endless_loader, original_loader

# `Backend.stage_costs` is to take about a second.
TIMED_S = 1.0
# The report's keys for the stages that are not transforms.
NAMES = {
    "read": "read+decode",
    "decode": "read+decode",
    "dataset": "read+decode",
    "collate": "collate",
}


def transform_costs(request: Request) -> dict[str, float]:
    """Measure CPU seconds per sample: of the dataset, each transform, and collating."""
    if request.options.get("speed_up"):  # It does all the steps that it knows in one pass.
        return {}
    loader = endless_loader(original_loader(request), request.batch_size)
    diagnosis = diagnose(loader, TIMED_S)
    if diagnosis.problem:
        raise LoadbenchError(diagnosis.problem)
    costs_s: dict[str, float] = defaultdict(float, {"read+decode": 0.0})
    for stage in diagnosis.stages:
        costs_s[NAMES.get(stage.kind, stage.name)] += stage.cpu_s
    return dict(costs_s)
