"""What the backends built on torch's DataLoader share. Importing this loads torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from loadbench.backend.contract import Batch, Request, Stream
from loadbench.backend.recipe import CROP_RATIO, CROP_SCALE, MEAN, STD, eval_short_side
from loadbench.data.resize import resized as resized

_RECIPES = {"basic": [], "randaugment": ["RandAugment"], "trivialaugment": ["TrivialAugmentWide"]}
Transform = Callable[[Any], torch.Tensor]


def pillow_transform(request: Request) -> Transform:
    """The recipe in torchvision's own transforms, from a Pillow image to a tensor."""
    floats = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    finish = [transforms.PILToTensor()] if request.uint8 else floats
    composed: Transform = transforms.Compose([*_geometry(request), *finish])
    return composed


def tensor_transform(request: Request) -> Transform:
    """The same, from a uint8 tensor. Only the v2 transforms resize one without converting it."""
    from torchvision.transforms import v2

    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    composed: Transform = v2.Compose([*_geometry(request, v2), *([] if request.uint8 else floats)])
    return composed


def _geometry(request: Request, library: Any = transforms) -> list[Any]:
    size = request.image_size
    if request.train:
        crop = library.RandomResizedCrop(size, CROP_SCALE, CROP_RATIO)
        extra = [getattr(library, name)() for name in _RECIPES[request.augment]]
        return [crop, library.RandomHorizontalFlip(), *extra]
    return [library.Resize(eval_short_side(size)), library.CenterCrop(size)]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the transforms' draws, and give the caller's own random state back afterwards."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


class LoaderStream(Stream):
    """A stream over a DataLoader. The backend has a `prefetch_factor` knob."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        workers, options = request.workers, request.options
        self.arguments: dict[str, Any] = {"num_workers": workers, "pin_memory": request.pin_memory}
        if workers:
            self.arguments |= {
                key: options[key]
                for key in ("prefetch_factor", "persistent_workers")
                if key in options
            }
        self.burst_batches = max(workers, 1)
        self.queued_batches = workers * int(options["prefetch_factor"])
        self._running: Any = None

    def start(self, loader: "DataLoader[Any]") -> Iterator[Batch]:
        if not loader.persistent_workers:
            self.close()
        # A generator of its own keeps the DataLoader from drawing on the caller's random state.
        loader.generator = torch.Generator()
        self._running = iter(loader)
        return (batch for batch in self._running)

    def close(self) -> None:
        # DataLoader has no public way to stop its workers, other than garbage collection.
        getattr(self._running, "_shutdown_workers", lambda: None)()
        self._running = None

    def loader_code(self, *first: str) -> str:
        """The DataLoader call, for `code`."""
        arguments = {key: repr(value) for key, value in self.arguments.items()}
        if not self.request.device.startswith("cuda"):  # Pinning was not measured.
            arguments["pin_memory"] = 'device == "cuda"'
        lines = ["dataset", *first, *(f"{key}={value}" for key, value in arguments.items())]
        return (
            "loader = torch.utils.data.DataLoader(\n" + "".join(f"    {x},\n" for x in lines) + ")"
        )


def transform_code(request: Request, tensors: bool = False) -> str:
    """The training transform, for `Stream.code`. `T` is torchvision's transforms, or their v2."""
    steps = [f"T.RandomResizedCrop({request.image_size})", "T.RandomHorizontalFlip()"]
    steps += [f"T.{name}()" for name in _RECIPES[request.augment]]
    if not request.uint8:
        steps += [
            "T.ToDtype(torch.float32, scale=True)" if tensors else "T.ToTensor()",
            f"T.Normalize({MEAN}, {STD})",
        ]
    elif not tensors:
        steps.append("T.PILToTensor()")
    return "transform = T.Compose([\n" + "".join(f"    {step},\n" for step in steps) + "])"


def batching_costs(sample: torch.Tensor, request: Request) -> dict[str, float]:
    """CPU seconds per image to collate a batch, and to hand it over through shared memory."""
    samples = [sample.clone() for _ in range(request.batch_size)]
    batch = torch.stack(samples)
    started = time.process_time()
    torch.stack(samples, out=batch)
    collated = time.process_time()
    costs = {"collate": collated - started}
    if request.workers:
        # A worker stacks straight into new shared memory, so the extra is in mapping its pages.
        batch.share_memory_()
        del batch
        costs["hand-over"] = max(time.process_time() - collated - costs["collate"], 0.0)
    return {name: cost / request.batch_size for name, cost in costs.items()}
