"""Add up a loop's waits and steps, on the device's own timeline and in bounded memory."""

import sys
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

# When there are this many blocks of steps, neighbours are merged.
MAX_BLOCKS = 512
# The complement of the 95% of the ceiling at which a job is compute-bound.
TOLERATED_WAIT = 0.05


class Marker(Protocol):
    def mark(self) -> Any:
        """Note the moment at which the device will have done all that it has been given."""

    def has_passed(self, mark: Any, wait: bool) -> bool: ...

    def between(self, earlier: Any, later: Any) -> float: ...


class HostMarker:
    def mark(self) -> float:
        return time.perf_counter()

    def has_passed(self, mark: float, wait: bool) -> bool:
        return True

    def between(self, earlier: float, later: float) -> float:
        return later - earlier


class CudaMarker:
    """While work is queued, two events pass back to back, however long the host waited between."""

    def mark(self) -> Any:
        event = sys.modules["torch"].cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, mark: Any, wait: bool) -> bool:
        if wait:
            mark.synchronize()
        return bool(mark.query())

    def between(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later) / 1000)


def current_marker() -> Marker:
    torch = sys.modules.get("torch")
    return CudaMarker() if torch and torch.cuda.is_initialized() else HostMarker()


@dataclass
class Block:
    steps: int = 0
    images: int = 0
    wait_s: float = 0.0
    busy_s: float = 0.0

    def __add__(self, other: "Block") -> "Block":
        return Block(
            self.steps + other.steps,
            self.images + other.images,
            self.wait_s + other.wait_s,
            self.busy_s + other.busy_s,
        )


class Timeline:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.epoch_starts = Block()
        """Each pass's first step, which is kept apart from the steady state."""
        self._block_steps = 1
        self._pending: deque[tuple[Marker, Any, Any, Any, int, bool]] = deque()

    @property
    def start_share(self) -> float:
        """The share of all the time that went on waiting for a pass's first batch."""
        whole = sum(self.blocks, self.epoch_starts)
        return self.epoch_starts.wait_s / (whole.wait_s + whole.busy_s)

    def add(
        self, marker: Marker, asked: Any, got: Any, ended: Any, images: int, first: bool
    ) -> None:
        self._pending.append((marker, asked, got, ended, images, first))
        self.settle(wait=False)

    def settle(self, wait: bool) -> None:
        """Count the steps that the device has finished."""
        while self._pending and self._pending[0][0].has_passed(self._pending[0][3], wait):
            marker, asked, got, ended, images, first = self._pending.popleft()
            step = Block(1, images, marker.between(asked, got), marker.between(got, ended))
            if first:
                self.epoch_starts += step
            elif self.blocks and self.blocks[-1].steps < self._block_steps:
                self.blocks[-1] += step
            elif len(self.blocks) < MAX_BLOCKS:
                self.blocks.append(step)
            else:
                self.blocks = [*map(Block.__add__, self.blocks[::2], self.blocks[1::2]), step]
                self._block_steps *= 2
