"""The emulated accelerator on several ranks: real all-reduces overlap an emulated backward pass."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from loadbench.backend.contract import Batch
from loadbench.schema.trial import Exchange
from loadbench.train.accelerator import FORWARD_SHARE, Emulated

_DTYPES = {"off": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class EmulatedWithExchange(Emulated):
    phases = ("wait", "step", "exchange")

    def __init__(self, step_s: float, buckets_bytes: Sequence[int], exchange: Exchange) -> None:
        super().__init__(step_s)
        self.cycle_steps = exchange.accumulate
        self._buckets = [
            torch.zeros(size // 4, dtype=_DTYPES[exchange.compression]) for size in buckets_bytes
        ]
        self._device = ThreadPoolExecutor(1)  # Leaves the host free to fetch the next batch.
        self._running: Future[None] | None = None

    def train(self, batches: Iterator[Batch]) -> Iterator[None]:
        for number, _ in enumerate(batches, 1):
            before = self._running
            self._running = self._device.submit(
                self._step, self.clock.perf_counter(), number % self.cycle_steps == 0
            )
            if before:
                before.result()
            yield

    def synchronize(self) -> None:
        if self._running:
            self._running.result()

    def _step(self, arrival: float, exchanges: bool) -> None:
        start = max(arrival, self._busy_until)
        computed, total, done, works = start + self._step_s, sum(map(len, self._buckets)), 0, []
        for bucket in self._buckets if exchanges else ():
            done += len(bucket)
            self._sleep_until(
                start + self._step_s * (FORWARD_SHARE + (1 - FORWARD_SHARE) * done / total)
            )
            works.append(dist.all_reduce(bucket, async_op=True))
        for work in works:
            work.wait()
        self._sleep_until(computed)
        self._busy_until = self.clock.perf_counter() if exchanges else computed
        self.marks.append([start, computed, self._busy_until])
