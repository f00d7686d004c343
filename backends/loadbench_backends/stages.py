"""Time the stages of a pipeline in CPU seconds per image, for `Backend.stage_costs`."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

# Enough photographs for their sizes to average out, in well under a second a stage.
STAGE_IMAGES = 128
# These cover a pipeline's start-up, and whatever it prefetched meanwhile.
WARM_UP_BATCHES = 2
# Small, so that those batches are quick, whatever the size of the job's.
STAGE_BATCH_SIZE = 16


def time_steps(items: Iterable[Any], steps: Mapping[str, Callable[[Any], Any]]) -> dict[str, float]:
    """Pass each item through the steps in turn. Taking it from `items` counts as "read"."""
    all_steps = {"read": lambda item: item, **steps}
    totals_s = dict.fromkeys(all_steps, 0.0)
    images = 0
    step_started = time.process_time()
    for item in islice(items, STAGE_IMAGES):
        images += 1
        for name, step in all_steps.items():
            item = step(item)
            step_ended = time.process_time()
            totals_s[name] += step_ended - step_started
            step_started = step_ended
    return {name: total_s / images for name, total_s in totals_s.items()}


def time_prefixes(pipelines: Mapping[str, Callable[[], Iterable[Any]]]) -> dict[str, float]:
    """Time ever longer parts of a pipeline and subtract, for libraries that hide their steps.

    Each pipeline yields batches of `STAGE_BATCH_SIZE` without end, and adds one stage to the one
    before it.
    """
    costs_s = {}
    earlier_stages_s = 0.0
    for name, pipeline in pipelines.items():
        batches = iter(pipeline())
        _consume(batches, WARM_UP_BATCHES)
        started = time.process_time()
        _consume(batches, STAGE_IMAGES // STAGE_BATCH_SIZE)
        total_s = (time.process_time() - started) / STAGE_IMAGES
        costs_s[name] = max(total_s - earlier_stages_s, 0.0)
        earlier_stages_s = max(total_s, earlier_stages_s)
    return costs_s


def _consume(batches: Iterator[Any], count: int) -> None:
    for _ in islice(batches, count):
        pass
