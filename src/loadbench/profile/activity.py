"""Measure what a GPU does while a loop's body runs, which CUDA events cannot tell.

Between two events, a GPU that computes looks like one that waits for the host's next launch or for
a copy. The driver knows for how much of the time a kernel ran, and a copy can be timed apart.
"""

import sys
import threading
from contextlib import suppress
from typing import Any

from loadbench.util.batches import images_in

# The driver's figure covers the last sixth of a second, or on some GPUs the last whole second.
SAMPLE_EVERY_S = 0.2
SETTLE_S = 1.0
# With fewer samples, one pause would decide their mean.
MIN_SAMPLES = 10


class GpuActivity:
    """The share of the time in which one GPU runs kernels, and what a batch's copy to it takes."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._samples = 0
        self._busy_percents = 0
        self._copy_was_tried = False
        self._copy_events: tuple[Any, Any] | None = None

    def start_sampling(self, stop: threading.Event) -> None:
        """Ask the driver until `stop` is set. A thread does so, to keep out of the loop's way."""
        threading.Thread(target=self._sample, args=(stop,), daemon=True).start()

    def kernel_share(self) -> float | None:
        """Return the mean share of the time in which a kernel ran, if enough is known of it."""
        if self._samples < MIN_SAMPLES:
            return None
        return self._busy_percents / self._samples / 100

    def time_copy_once(self, batch: Any) -> None:
        """Queue a timed copy of the first batch's images, if the loader left them on the host."""
        if self._copy_was_tried:
            return
        self._copy_was_tried = True
        torch = sys.modules["torch"]
        images = images_in(batch)
        if not isinstance(images, torch.Tensor) or images.device.type != "cpu":
            return
        images = images.detach()
        try:
            # The loop's own copy takes this memory over, so the peak stays as it was.
            target = torch.empty_like(images, device=torch.device("cuda", self.device))
        except torch.cuda.OutOfMemoryError:
            return
        stream = torch.cuda.current_stream(self.device)
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record(stream)
        target.copy_(images, non_blocking=True)
        end.record(stream)
        self._copy_events = (start, end)

    def copy_s(self) -> float:
        """Return the time of that copy, or 0 if there was none or it has not ended."""
        if self._copy_events is None:
            return 0.0
        start, end = self._copy_events
        if not end.query():
            return 0.0
        return float(start.elapsed_time(end) / 1000)

    def _sample(self, stop: threading.Event) -> None:
        import pynvml

        # Or the first sample would cover the wait at the epoch's start.
        if stop.wait(SETTLE_S):
            return
        # NVML numbers the GPUs in its own way, so only this is sure to name the same one.
        properties = sys.modules["torch"].cuda.get_device_properties(self.device)
        if not hasattr(properties, "uuid"):  # torch is older than 2.5.
            return
        with suppress(pynvml.NVMLError):  # A MIG slice, for one, has no such figure.
            pynvml.nvmlInit()
            try:
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
                while not stop.wait(SAMPLE_EVERY_S):
                    self._busy_percents += pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
                    self._samples += 1
            finally:
                pynvml.nvmlShutdown()
