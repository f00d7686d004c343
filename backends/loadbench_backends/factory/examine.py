"""Look once at the user's pipeline, for its settings and for the usual mistakes."""

import pickle
import random
import sys
import time
from collections.abc import Callable, Sized
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from loadbench.backend import Examination, Factory, LoadbenchError
from loadbench_backends.factory.stream import as_loader, call_factory, endless_loader
from loadbench_backends.loader_knobs import PREFETCH_FACTOR

# A worker is watched for about this long, since the user waits for it before the first trial.
WATCH_S = 2.0
# Memory is compared over thirds of the batches, so each third needs more than one.
MIN_BATCHES = 6
# A fast pipeline has shown its growth by then.
MAX_BATCHES = 200
# Allocators settle in the first batches. Steady growth beyond this afterwards is the dataset's.
GROWTH_BYTES = 16 * 10**6


class _WorkerState(NamedTuple):
    private_bytes: int
    threads_by_library: dict[str, int]


def examine(reference: str) -> Examination:
    factory = Factory(reference)
    result = call_factory(factory)
    loader = as_loader(result, factory)
    batch = next(iter(endless_loader(loader)), None)
    if batch is None:
        raise LoadbenchError(f"{reference} returned a dataset that yields nothing. Check its path.")
    data = Factory(reference, _length(loader.dataset)).with_first_batch(batch)

    settings: dict[str, Any] = {"batch_size": [loader.batch_size or data.batch_size]}
    if isinstance(result, DataLoader):  # With a bare dataset, the user chose neither.
        settings["workers"] = [loader.num_workers]
        settings["pin_memory"] = [loader.pin_memory]
    settings["set"] = {
        "prefetch_factor": [str(loader.prefetch_factor or PREFETCH_FACTOR.default)],
        "persistent_workers": [str(loader.persistent_workers)],
    }
    return Examination(
        data=data,
        settings=settings,
        fixed_batch_size=not loader.batch_size,
        mistakes=_find_mistakes(loader, batch),
    )


def _length(dataset: Any) -> int:
    try:
        return len(cast(Sized, dataset))
    except TypeError:
        return 0


def _find_mistakes(loader: "DataLoader[Any]", batch: Any) -> dict[str, str]:
    mistakes = {}
    if any(map(_is_float64_data, Factory.leaves(batch))):
        mistake = "batches hold float64, twice the bytes of float32"
        mistakes[mistake] = "Convert to float32 or uint8 in the dataset."
    if isinstance(loader.dataset, IterableDataset) and _workers_yield_the_same(loader):
        mistake = "given equal seeds, every worker yields the same samples"
        mistakes[mistake] = (
            "Unless it samples at random on purpose, "
            "split the work by torch.utils.data.get_worker_info()."
        )
    states = _watch_a_worker(loader)
    thread_counts = states[-1].threads_by_library.items()
    pools = [f"{library} {threads}" for library, threads in thread_counts if threads > 1]
    if pools:
        mistake = f"each worker starts its own pool of threads ({', '.join(pools)})"
        mistakes[mistake] = (
            "Together they oversubscribe the cores. Set each to 1 thread in a worker_init_fn."
        )
    growth_mb = _steady_growth_bytes([state.private_bytes for state in states]) / 1e6
    if growth_mb:
        mistake = f"a worker's own memory grew by {growth_mb:,.0f} MB within {len(states)} batches"
        mistakes[mistake] = (
            "Look for a cache in the dataset, and keep long lists of paths in NumPy arrays."
        )
    return mistakes


def _is_float64_data(leaf: Any) -> bool:
    is_float64 = getattr(leaf, "dtype", None) in (torch.float64, np.float64)
    # One number for each sample, such as a weight, is too small to matter.
    return is_float64 and getattr(leaf, "ndim", 0) > 1


def _workers_yield_the_same(loader: "DataLoader[Any]") -> bool:
    # With equal seeds, random augmentation cannot hide that the samples are the same.
    init_worker = partial(_seed_alike, loader.worker_init_fn)
    two_workers = endless_loader(loader, num_workers=2, worker_init_fn=init_worker)
    contents = [_content_of(batch) for batch in islice(two_workers, 4)]
    return contents[::2] == contents[1::2]  # The workers take turns.


def _content_of(batch: Any) -> bytes:
    return pickle.dumps([np.asarray(leaf) for leaf in Factory.leaves(batch)])


def _seed_alike(original_init: Callable[[int], None] | None, worker: int) -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if original_init:
        original_init(worker)


def _watch_a_worker(loader: "DataLoader[Any]") -> list[_WorkerState]:
    """Run one worker for a while, and return its state after each batch."""
    collate = partial(_collate_and_report, loader.collate_fn)
    one_worker = endless_loader(loader, num_workers=1, collate_fn=collate)
    states = []
    started = time.perf_counter()
    for state in islice(one_worker, MAX_BATCHES):
        states.append(state)
        if len(states) >= MIN_BATCHES and time.perf_counter() - started > WATCH_S:
            break
    return states


def _collate_and_report(collate: Callable[[Any], Any], samples: Any) -> _WorkerState:
    """Make a batch in a worker, and send the worker's state in its place."""
    collate(samples)
    threads_by_library = {"torch": torch.get_num_threads()}
    if opencv := sys.modules.get("cv2"):
        threads_by_library["OpenCV"] = opencv.getNumThreads()
    return _WorkerState(psutil.Process().memory_full_info().uss, threads_by_library)


def _steady_growth_bytes(sizes_bytes: list[int]) -> int:
    """Return the growth over the last two thirds, or 0 unless memory grew in both of them."""
    after_one_third = min(sizes_bytes[len(sizes_bytes) // 3 :])
    after_two_thirds = min(sizes_bytes[2 * len(sizes_bytes) // 3 :])
    at_end = sizes_bytes[-1]
    lesser_growth = min(after_two_thirds - after_one_third, at_end - after_two_thirds)
    if lesser_growth <= GROWTH_BYTES / 2:
        return 0
    return at_end - after_one_third
