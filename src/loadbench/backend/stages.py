"""Time the stages of a pipeline in CPU seconds, for `Backend.stage_costs`."""

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

# Enough photographs for their sizes to average out, in well under a second a stage.
STAGE_IMAGES = 128


def time_steps(items: Iterable[Any], steps: Mapping[str, Callable[[Any], Any]]) -> dict[str, float]:
    """Pass each item through the steps in turn. Taking it from `items` counts as "read"."""
    totals = dict.fromkeys(["read", *steps], 0.0)
    count, mark = 0, time.process_time()
    for count, item in enumerate(islice(items, STAGE_IMAGES), 1):  # noqa: B007
        for name, step in {"read": lambda same: same, **steps}.items():
            item = step(item)
            now = time.process_time()
            totals[name] += now - mark
            mark = now
    return {name: total / count for name, total in totals.items()}


def time_prefixes(
    pipelines: Mapping[str, Callable[[], Iterable[Any]]], batch_size: int
) -> dict[str, float]:
    """For libraries that hide their steps: run ever longer parts, and take the differences.

    Each pipeline yields batches without end, and adds one stage to the one before it.
    """
    costs, before = {}, 0.0
    batches = max(STAGE_IMAGES // batch_size, 2)
    for name, pipeline in pipelines.items():
        stream = iter(pipeline())
        for _ in islice(stream, 2):  # Start-up, and whatever it prefetched.
            pass
        started = time.process_time()
        for _ in islice(stream, batches):
            pass
        cost = (time.process_time() - started) / (batches * batch_size)
        costs[name], before = max(cost - before, 0.0), max(cost, before)
    return costs
