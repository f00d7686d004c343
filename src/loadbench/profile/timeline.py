"""Add up a loop's waits and steps, on the device's own timeline and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from loadbench.profile.markers import CudaMarker, Mark, Marker, current_marker
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE
from loadbench.util.batches import samples_in

# When there are this many blocks of steps, neighbours are merged. It must be even.
MAX_BLOCKS = 512

AnyBatch = TypeVar("AnyBatch")
_END_OF_PASS: Any = object()


@dataclass(slots=True)
class Block:
    """The totals of some consecutive steps."""

    steps: int = 0
    images: int = 0
    wait_s: float = 0.0
    busy_s: float = 0.0

    @property
    def total_s(self) -> float:
        return self.wait_s + self.busy_s

    def __add__(self, other: "Block") -> "Block":
        return Block(
            self.steps + other.steps,
            self.images + other.images,
            self.wait_s + other.wait_s,
            self.busy_s + other.busy_s,
        )


@dataclass(frozen=True)
class LoopFigures:
    """A loop's speed. The fields are the keys of `Watched.figures`, which explains them."""

    steps: int
    images_per_s: float
    ceiling_images_per_s: float
    wait_share: float
    epoch_start_s: float
    epoch_start_share: float

    @property
    def input_bound(self) -> bool:
        return 1 - self.wait_share < COMPUTE_BOUND_SHARE

    @property
    def stalls_at_epoch_starts(self) -> bool:
        return 1 - self.epoch_start_share < COMPUTE_BOUND_SHARE


@dataclass(slots=True)
class _IssuedStep:
    """A step that the host has issued, and that the device may not have finished."""

    marker: Marker
    asked_at: Mark
    delivered_at: Mark
    ended_at: Mark
    images: int
    starts_epoch: bool


class Timeline:
    """The steps of every pass over a loader."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        """The steady state: all but the first step of each pass."""
        self.epoch_starts = Block()
        """The first step of each pass."""
        self.on_cuda = False
        self._steps_per_block = 1
        self._issued: deque[_IssuedStep] = deque()

    def time_pass(self, loader: Iterable[AnyBatch]) -> Iterator[AnyBatch]:
        """Yield the loader's batches, and time the wait for each and the caller's work on it."""
        marker = current_marker()
        self.on_cuda = isinstance(marker, CudaMarker)
        fallback_batch_size = getattr(loader, "batch_size", None) or 1
        starts_epoch = True
        asked_at = marker.mark()
        batches = iter(loader)
        while True:
            # The batch is popped from a list as it is yielded, so that nothing here refers to it.
            holder = [next(batches, _END_OF_PASS)]
            if holder[0] is _END_OF_PASS:
                return
            images = samples_in(holder[0], fallback_batch_size)
            delivered_at = marker.mark()
            yield holder.pop()
            ended_at = marker.mark()
            step = _IssuedStep(marker, asked_at, delivered_at, ended_at, images, starts_epoch)
            self._issued.append(step)
            self.count_finished_steps(wait=False)
            asked_at = ended_at
            starts_epoch = False

    def count_finished_steps(self, wait: bool) -> None:
        """Add up the steps that the device has finished. With `wait`, wait for all of them."""
        while self._issued:
            step = self._issued[0]
            if not step.marker.has_passed(step.ended_at, wait):
                return
            self._issued.popleft()
            block = self.epoch_starts if step.starts_epoch else self._open_block()
            block.steps += 1
            block.images += step.images
            block.wait_s += step.marker.seconds_between(step.asked_at, step.delivered_at)
            block.busy_s += step.marker.seconds_between(step.delivered_at, step.ended_at)

    def steady_state(self) -> Block:
        """Return the totals of all steps but the first of each pass."""
        return sum(self.blocks, Block())

    def figures(self) -> LoopFigures | None:
        """Summarise the finished steps, unless there is none in the steady state yet."""
        self.count_finished_steps(wait=False)
        steady = self.steady_state()
        if not steady.busy_s:
            return None
        starts = self.epoch_starts
        return LoopFigures(
            steps=steady.steps,
            images_per_s=steady.images / steady.total_s,
            ceiling_images_per_s=steady.images / steady.busy_s,
            wait_share=steady.wait_s / steady.total_s,
            epoch_start_s=starts.wait_s / starts.steps,
            epoch_start_share=starts.wait_s / (starts.total_s + steady.total_s),
        )

    def _open_block(self) -> Block:
        """Return the block that has room for the next step."""
        if self.blocks and self.blocks[-1].steps < self._steps_per_block:
            return self.blocks[-1]
        if len(self.blocks) == MAX_BLOCKS:
            neighbours = zip(self.blocks[::2], self.blocks[1::2], strict=True)
            self.blocks = [earlier + later for earlier, later in neighbours]
            self._steps_per_block *= 2
        self.blocks.append(Block())
        return self.blocks[-1]
