"""Time the steps of the user's pipeline."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torchvision.transforms import Compose, v2

from loadbench.backend import Request
from loadbench_backends.factory.stream import endless_loader, original_loader

# `Backend.stage_costs` is to take about a second.
TIMED_CPU_S = 1.0
# A pipeline that mostly waits would take far longer to use that much CPU.
MAX_BATCHES = 200


def transform_costs(request: Request) -> dict[str, float]:
    """Measure CPU seconds per sample: of the dataset, each step of a Compose, and collating."""
    loader = original_loader(request)
    step_totals_s: dict[str, float] = defaultdict(float)
    for compose in set(_find_composes(loader.dataset)):
        compose.transforms = [
            _timed(step, _name_of(step), step_totals_s) for step in compose.transforms
        ]
    collate = _timed(loader.collate_fn, "collate", step_totals_s)
    batches = iter(endless_loader(loader, request.batch_size, collate_fn=collate))
    next(batches)  # The first batch pays for starting up.
    step_totals_s.clear()

    images = 0
    started = time.process_time()
    for _ in range(MAX_BATCHES):
        next(batches)
        images += request.batch_size
        if time.process_time() - started >= TIMED_CPU_S:
            break
    dataset_s = time.process_time() - started - sum(step_totals_s.values())
    totals_s = {"read+decode": max(dataset_s, 0), **step_totals_s}
    return {name: total_s / images for name, total_s in totals_s.items()}


def _timed(step: Callable[..., Any], name: str, totals_s: dict[str, float]) -> Callable[..., Any]:
    """Wrap a step so that each call adds its CPU time to `totals_s[name]`."""

    def timed_step(*arguments: Any) -> Any:
        started = time.process_time()
        result = step(*arguments)
        totals_s[name] += time.process_time() - started
        return result

    return timed_step


def _name_of(step: Callable[..., Any]) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _find_composes(dataset: Any) -> Iterator[Any]:
    """Find torchvision's chains alone: other libraries ask more of their steps than a call."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, Compose | v2.Compose):
            yield value
        elif name == "dataset":  # Subset and its like.
            yield from _find_composes(value)
        elif name == "datasets" and isinstance(value, list | tuple):  # ConcatDataset.
            for part in value:
                yield from _find_composes(part)
