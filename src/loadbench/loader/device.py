"""Move batches to the device, and normalise them there."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from loadbench.backend.contract import Batch
from loadbench.backend.recipe import MEAN, STD
from loadbench.util.batches import named_leaves
from loadbench.util.errors import LoadbenchError

_LABEL_NAMES = ("label", "labels", "target", "targets", "class", "cls", "y")


def images_and_labels(batch: Any) -> Batch:
    """From a tuple or a dict, as the user's own loader may give."""
    tensors = [pair for pair in named_leaves(batch) if isinstance(pair[1], torch.Tensor)]
    tensors.sort(key=lambda pair: pair[0].lower() not in _LABEL_NAMES)
    images = next((each for _, each in tensors if each.ndim == 4), None)
    labels = next((each for _, each in tensors if each.ndim == 1), None)
    if images is None or labels is None:
        raise LoadbenchError(
            "a batch needs images of shape (N, 3, H, W) and labels of shape (N,) to train on. "
            "For other batches, use --loader-only or --emulate."
        )
    return images, labels.long()


def normalized(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Float32 in the model's layout. Floats are taken to be normalised already."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if images.dtype != torch.uint8:
        return images.float().contiguous(memory_format=layout)
    if images.shape[1] != len(MEAN):
        return images.to(torch.float32, memory_format=layout).div_(255)
    mean, std = _statistics(images.device)
    return images.to(torch.float32, memory_format=layout).sub_(mean).div_(std)


@cache
def _statistics(device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(255 * torch.tensor(each, device=device).view(3, 1, 1) for each in (MEAN, STD))


def prefetched(
    batches: Iterator[Batch],
    device: torch.device,
    pin_memory: bool,
    on_fetch: Callable[[], object] = lambda: None,
    copies: list[tuple[Any, Any]] | None = None,
) -> Iterator[Batch]:
    """Batches on the device. On CUDA, each is copied on a side stream one step ahead.

    `on_fetch` is called when the loader has delivered. `copies` collects each copy's CUDA events.
    """
    if device.type != "cuda":
        for images, labels in batches:
            on_fetch()
            yield images.to(device), labels.to(device)
        return
    side, timed = torch.cuda.Stream(device), copies is not None

    def send(batch: Batch) -> tuple[Batch, Any]:
        if pin_memory:  # Free for a tensor that the loader has already pinned.
            batch = (batch[0] if batch[0].is_cuda else batch[0].pin_memory(), batch[1])
        begun, done = (torch.cuda.Event(enable_timing=timed) for _ in range(2))
        with torch.cuda.stream(side):
            begun.record(side)
            images, labels = (each.to(device, non_blocking=True) for each in batch)
            done.record(side)
        if copies is not None:
            copies.append((begun, done))
        return (images, labels), done

    def receive(batch: Batch, done: Any) -> Batch:
        main = torch.cuda.current_stream(device)
        main.wait_event(done)
        for tensor in batch:
            # Or the side stream could reuse this memory while the model still reads it.
            tensor.record_stream(main)
        return batch

    ahead = None
    for batch in batches:
        on_fetch()
        ready, ahead = ahead, send(batch)
        if ready:
            yield receive(*ready)
    if ahead:
        yield receive(*ahead)
