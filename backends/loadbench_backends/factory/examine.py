"""One look at the user's pipeline: its settings, its costs, and the usual mistakes."""

import pickle
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchvision.transforms import Compose, v2

from loadbench.backend import LoadbenchError, Request
from loadbench.backend.internal import Factory, images_in, leaves, samples_in
from loadbench_backends.factory.stream import own_loader, rebuilt

LOOK_S, MIN_BATCHES, MAX_BATCHES = 2.0, 6, 200
# Allocators settle in the first batches. Steady growth beyond this afterwards is the dataset's.
GROWTH_BYTES = 16 * 10**6


def examine(reference: str) -> dict[str, Any]:
    own, given = own_loader(reference)
    if (batch := next(iter(rebuilt(own)), None)) is None:
        raise LoadbenchError(f"{reference} returned a dataset that yields nothing. Check its path.")
    settings: dict[str, Any] = {"batch_size": [own.batch_size or samples_in(batch)]}
    if given:
        settings |= {"workers": [own.num_workers], "pin_memory": [own.pin_memory]}
    knobs = {
        "prefetch_factor": own.prefetch_factor or 2,
        "persistent_workers": own.persistent_workers,
    }
    samples = 0
    with suppress(TypeError):
        samples = len(cast(Sized, own.dataset))
    return {
        "data": Factory(reference, samples, tuple(images.shape[1:]), "uint8" in str(images.dtype))
        if (images := images_in(batch)) is not None
        else Factory(reference, samples),
        "settings": settings | {"set": {key: [str(value)] for key, value in knobs.items()}},
        "fixed_batch_size": not own.batch_size,
        "mistakes": dict(_mistakes(own, batch)),
    }


def _mistakes(own: "DataLoader[Any]", batch: Any) -> Iterator[tuple[str, str]]:
    if any(
        getattr(leaf, "dtype", None) in (torch.float64, np.float64) and getattr(leaf, "ndim", 0) > 1
        for leaf in leaves(batch)
    ):
        yield (
            "batches hold float64, twice the bytes of float32",
            "Convert to float32 or uint8 in the dataset.",
        )
    if isinstance(own.dataset, IterableDataset):
        # With equal seeds, random augmentation cannot hide that the samples are the same.
        twins = rebuilt(own, num_workers=2, worker_init_fn=partial(_seed_alike, own.worker_init_fn))
        seen = [
            pickle.dumps([np.asarray(leaf) for leaf in leaves(each)]) for each in islice(twins, 4)
        ]
        if seen[::2] == seen[1::2]:
            yield (
                "given equal seeds, every worker yields the same samples",
                "Unless it samples at random on purpose, "
                "split the work by torch.utils.data.get_worker_info().",
            )
    watched = rebuilt(own, num_workers=1, collate_fn=partial(_vitals, own.collate_fn))
    vitals, started = [], time.perf_counter()
    for each in islice(watched, MAX_BATCHES):
        vitals.append(each)
        if len(vitals) >= MIN_BATCHES and time.perf_counter() - started > LOOK_S:
            break
    if pools := {name: threads for name, threads in vitals[-1][1].items() if threads > 1}:
        yield (
            "each worker starts its own pool of threads "
            f"({', '.join(f'{n} {t}' for n, t in pools.items())})",
            "Together they oversubscribe the cores. Set each to 1 thread in a worker_init_fn.",
        )
    sizes = [size for size, _ in vitals]
    early, late = (min(sizes[third * len(sizes) // 3 :]) for third in (1, 2))
    if min(late - early, sizes[-1] - late) > GROWTH_BYTES / 2:
        yield (
            f"a worker's own memory grew by {(sizes[-1] - early) / 1e6:,.0f} MB within "
            f"{len(vitals)} batches",
            "Look for a cache in the dataset, and keep long lists of paths in NumPy arrays.",
        )


def _seed_alike(theirs: Callable[[int], None] | None, worker: int) -> None:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    if theirs:
        theirs(worker)


def _vitals(collate: Callable[[Any], Any], samples: Any) -> tuple[int, dict[str, int]]:
    """In a worker, in place of a batch: its private memory, and its libraries' thread counts."""
    collate(samples)
    pools = {"torch": torch.get_num_threads()}
    if opencv := sys.modules.get("cv2"):
        pools["OpenCV"] = opencv.getNumThreads()
    return psutil.Process().memory_full_info().uss, pools


def transform_costs(request: Request) -> dict[str, float]:
    """CPU seconds per sample: of the dataset's own work, each step of a Compose, and collating."""
    own, _ = own_loader(cast(Factory, request.data).reference)
    costs: Counter[str] = Counter()

    def timed(name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.process_time()
            result = step(*arguments)
            costs[name] += time.process_time() - started  # type: ignore[assignment]
            return result

        return call

    for compose in set(_composes(own.dataset)):
        compose.transforms = [
            timed(getattr(step, "__name__", type(step).__name__), step)
            for step in compose.transforms
        ]
    batches = iter(rebuilt(own, request.batch_size, collate_fn=timed("collate", own.collate_fn)))
    next(batches)
    costs.clear()
    images, started = 0, time.process_time()
    while time.process_time() - started < LOOK_S / 2 and images < MAX_BATCHES * request.batch_size:
        next(batches)
        images += request.batch_size
    rest = time.process_time() - started - sum(costs.values())
    return {
        name: seconds / images for name, seconds in {"read+decode": max(rest, 0), **costs}.items()
    }


def _composes(dataset: Any) -> Iterator[Any]:
    """torchvision's alone: other libraries' chains ask more of their steps than a call."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, Compose | v2.Compose):
            yield value
        elif name == "dataset":  # Subset and its like.
            yield from _composes(value)
        elif name == "datasets" and isinstance(value, list | tuple):
            for each in value:
                yield from _composes(each)
