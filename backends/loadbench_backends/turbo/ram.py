"""The RAM cache, and the batch buffers that are reused."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loadbench_backends.turbo.engine import decoded
from loadbench_backends.turbo.sources import Sample, Source

# What Python spends on an entry beside its bytes.
ENTRY_BYTES = 400


class Cached(Source):
    """Keeps samples until its budget is full, and evicts none.

    Every sample is read once an epoch, so no other choice of samples would be hit more often.
    """

    def __init__(self, source: Source, budget_bytes: int, decode: bool) -> None:
        self._source, self._decode = source, decode
        self._samples: dict[int, Sample] = {}
        self._lock, self._full = threading.Lock(), False
        self.free_bytes = budget_bytes

    def read(self, indices: Sequence[int]) -> list[Sample]:
        missing = [index for index in indices if index not in self._samples]
        fresh = dict(zip(missing, self._source.read(missing) if missing else (), strict=True))
        for index, (image, label) in fresh.items():
            if self._full:
                break
            # A copy, since a view would keep a whole long read alive.
            kept = decoded(image, self.name(index)) if self._decode else bytes(image)
            fresh[index] = (kept, label)
            self._keep(index, fresh[index], memoryview(kept).nbytes + ENTRY_BYTES)  # type: ignore[arg-type]
        return [fresh.get(index) or self._samples[index] for index in indices]

    def name(self, index: int) -> str:
        return self._source.name(index)

    def _keep(self, index: int, sample: Sample, size_bytes: int) -> None:
        with self._lock:
            self._full = self._full or size_bytes > self.free_bytes
            if not self._full and index not in self._samples:
                self._samples[index] = sample
                self.free_bytes -= size_bytes


class Buffers:
    """Batches whose memory is used again once nothing refers to it, and no sooner."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, pinned: bool, spares: int
    ) -> None:
        self._shape, self._dtype, self._pinned, self._spares = shape, dtype, pinned, spares
        self._free: list[Any] = []

    def take(self) -> torch.Tensor:
        if self._pinned:
            # torch reuses pinned memory itself, and waits for any copy that is still reading it.
            return torch.empty(self._shape, dtype=self._dtype, pin_memory=True)
        del self._free[self._spares :]
        kind = np.uint8 if self._dtype == torch.uint8 else np.float32
        memory = self._free.pop() if self._free else np.empty(self._shape, kind)
        # The tensor's storage, and so every view of it, keeps this one array object alive.
        lease = memory.view()
        weakref.finalize(lease, self._free.append, memory)
        return torch.from_numpy(lease)
