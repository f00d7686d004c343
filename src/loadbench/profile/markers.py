"""Note moments on the device's own timeline, without making the host wait for the device."""

import sys
import time
from typing import Any, Protocol

Mark = Any
"""A reading of the host's clock, or a CUDA event."""


class Marker(Protocol):
    def mark(self) -> Mark:
        """Note the moment at which the device will have done all that it has been given."""

    def has_passed(self, mark: Mark, wait: bool) -> bool:
        """Tell whether the device has reached a mark. With `wait`, first wait until it has."""

    def seconds_between(self, earlier: Mark, later: Mark) -> float:
        """Return the time between two marks that have passed."""


class HostMarker:
    """For a loop that computes on the CPU."""

    def mark(self) -> float:
        return time.perf_counter()

    def has_passed(self, mark: float, wait: bool) -> bool:
        return True

    def seconds_between(self, earlier: float, later: float) -> float:
        return later - earlier


class CudaMarker:
    """While work is queued, two events pass back to back, however long the host waited between."""

    def mark(self) -> Mark:
        event = sys.modules["torch"].cuda.Event(enable_timing=True)
        event.record()
        return event

    def has_passed(self, mark: Mark, wait: bool) -> bool:
        if wait:
            mark.synchronize()
        return bool(mark.query())

    def seconds_between(self, earlier: Mark, later: Mark) -> float:
        return float(earlier.elapsed_time(later) / 1000)


def current_marker() -> Marker:
    """Choose the marker for the device that the user's code has started, without loading torch."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return CudaMarker()
    return HostMarker()
