"""Note moments on the device's own timeline, without making the host wait for the device."""

import sys
import time
from contextlib import suppress
from typing import Any, Protocol

POLL_S = 0.01

Mark = Any
"""A reading of the host's clock, or a CUDA event."""


class Marker(Protocol):
    gpu: int | None
    """The number of the CUDA device on whose timeline the marks lie."""

    def mark(self) -> Mark:
        """Note the moment at which the device will have done all that it has been given."""

    def has_passed(self, mark: Mark, wait: bool) -> bool:
        """Tell whether the device has reached a mark. With `wait`, first wait until it has."""

    def seconds_between(self, earlier: Mark, later: Mark) -> float:
        """Return the time between two marks that have passed."""


class HostMarker:
    """For a loop that computes on the CPU."""

    gpu: int | None = None

    def mark(self) -> float:
        return time.perf_counter()

    def has_passed(self, mark: float, wait: bool) -> bool:
        return True

    def seconds_between(self, earlier: float, later: float) -> float:
        return later - earlier


class CudaMarker:
    """While work is queued, two events pass back to back, however long the host waited between."""

    def __init__(self, gpu: int) -> None:
        self.gpu: int | None = gpu

    def mark(self) -> Mark:
        cuda = sys.modules["torch"].cuda
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self.gpu))
        return event

    def has_passed(self, mark: Mark, wait: bool) -> bool:
        if wait:
            mark.synchronize()
        return bool(mark.query())

    def seconds_between(self, earlier: Mark, later: Mark) -> float:
        return float(earlier.elapsed_time(later) / 1000)


def current_marker() -> Marker:
    """Choose the marker for the device that holds the user's model, without loading torch.

    That is the GPU on which this process's tensors take the most memory. It need not be the
    current device, and an event on that would start a CUDA context there.
    """
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized():
        return HostMarker()
    tensor_bytes = [torch.cuda.memory_allocated(gpu) for gpu in range(torch.cuda.device_count())]
    if not any(tensor_bytes):
        return HostMarker()
    return CudaMarker(tensor_bytes.index(max(tensor_bytes)))


def comes_to_rest(marker: Marker, limit_s: float) -> bool:
    """Tell whether the device ends its work. It never does in a collective that a rank has left."""
    deadline = time.monotonic() + limit_s
    with suppress(RuntimeError):  # After a device-side assert, every call fails.
        end = marker.mark()
        while time.monotonic() < deadline:
            if marker.has_passed(end, wait=False):
                return True
            time.sleep(POLL_S)
    return False
