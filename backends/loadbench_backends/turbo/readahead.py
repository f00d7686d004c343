"""Fetch a shuffle buffer's samples in stored order, one buffer ahead of their use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import islice

from loadbench_backends.turbo.sources import Sample, Source

# Neighbours that are shuffled as one. Of ImageNet's photographs, about 14 MB.
RUN_SAMPLES = 128
READERS = 8

Read = Callable[[Sequence[int]], list[Sample]]
Planned = tuple[list[int], Read]
"""A batch's sample numbers, and the way to get any of them."""


def read_ahead(
    batches: Iterator[list[int]], window: int, source: Source, pool: Executor
) -> Iterator[Planned]:
    ready: list[Planned] = []
    while ahead := list(islice(batches, window)):
        read = _start(sorted({index for batch in ahead for index in batch}), source, pool)
        yield from ready
        ready = [(batch, read) for batch in ahead]
    yield from ready


def _start(indices: list[int], source: Source, pool: Executor) -> Read:
    places: dict[int, tuple[Future[list[Sample]], int]] = {}
    for start in range(0, len(indices), RUN_SAMPLES):
        run = indices[start : start + RUN_SAMPLES]
        future = pool.submit(source.read, run)
        places |= {index: (future, at) for at, index in enumerate(run)}
    return lambda wanted: [future.result()[at] for future, at in map(places.__getitem__, wanted)]
