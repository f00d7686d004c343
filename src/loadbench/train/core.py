"""The training step that every backend feeds: forward, loss, backward and SGD."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from loadbench.backend.contract import Batch
from loadbench.loader.device import images_and_labels, normalized, prefetched
from loadbench.schema.axes import Compute
from loadbench.schema.record import Steps
from loadbench.schema.trial import Exchange
from loadbench.train.accelerator import Accelerator

_DTYPES = {"off": None, "fp16": torch.float16, "bf16": torch.bfloat16}
# Small enough that no model diverges without a warm-up; infinities would change the step's cost.
LEARNING_RATE = 0.01


class Trainer(Accelerator):
    phases = ("wait", "transfer", "forward", "backward", "optimizer")

    def __init__(
        self, model: torch.nn.Module, device: str, compute: Compute, pin_memory: bool = False
    ) -> None:
        super().__init__()
        torch.backends.cudnn.benchmark = True
        self.device, self._compute, self._pin_memory = torch.device(device), compute, pin_memory
        self._on_cuda = self.device.type == "cuda"
        layout = torch.channels_last if compute.channels_last else torch.contiguous_format
        self.model = model.to(self.device, memory_format=layout).train()  # type: ignore[call-overload]
        self._forward = torch.compile(self.model) if compute.compile else self.model
        self._optimizer = torch.optim.SGD(
            self.model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=1e-4
        )
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=compute.amp == "fp16")
        self._copies: list[tuple[Any, Any]] = []
        self._launches_s: list[float] = []
        self.loss: torch.Tensor | None = None
        self._ddp: DistributedDataParallel | None = None

    def distribute(self, exchange: Exchange) -> None:
        """From now on, exchange gradients with the other ranks of the default process group."""
        devices = [self.device] if self._on_cuda else None
        self._ddp = DistributedDataParallel(
            self.model,
            devices,
            bucket_cap_mb=exchange.bucket_mb
            if exchange.bucket_mb != Exchange().bucket_mb
            else None,
        )
        if exchange.compression != "off":
            hook = getattr(default_hooks, f"{exchange.compression}_compress_hook")
            self._ddp.register_comm_hook(None, hook)
        self._forward = torch.compile(self._ddp) if self._compute.compile else self._ddp
        self.cycle_steps = exchange.accumulate

    def train(self, batches: Iterator[Batch]) -> Iterator[None]:
        fetched: list[Any] = []

        def on_fetch() -> None:
            fetched[:] = [self._mark()]

        for batch in prefetched(
            map(images_and_labels, batches), self.device, self._pin_memory, on_fetch, self._copies
        ):
            started = time.perf_counter()
            self.marks.append([fetched[0], self._mark(), *self._step(*batch)])
            self._launches_s.append(time.perf_counter() - started)
            on_fetch()  # The last batch of an epoch follows no fetch.
            yield

    def _step(self, images: torch.Tensor, labels: torch.Tensor) -> list[Any]:
        dtype = _DTYPES[self._compute.amp]
        images = normalized(images, self._compute.channels_last)
        last = (len(self.marks) + 1) % self.cycle_steps == 0
        with self._ddp.no_sync() if self._ddp and not last else nullcontext():
            with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
                loss = cross_entropy(self._forward(images), labels)
            marks = [self._mark()]
            self._scaler.scale(loss).backward()
        marks.append(self._mark())
        if last:
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
        self.loss = loss.detach()
        return [*marks, self._mark()]

    def _mark(self) -> Any:
        if self._on_cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            return event
        self.synchronize()
        return time.perf_counter()

    def synchronize(self) -> None:
        if self._on_cuda:
            torch.cuda.synchronize(self.device)
        elif self.device.type == "mps":
            torch.mps.synchronize()

    def between(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later) / 1000 if self._on_cuda else later - earlier)

    def last_steps(self, count: int) -> Steps:
        steps = super().last_steps(count)
        if not self._on_cuda:
            return steps
        copy_s = sum(self.between(*copy) for copy in self._copies[-count:]) / count
        launch_s = sum(self._launches_s[-count:]) / count
        return steps.model_copy(update={"copy_s": copy_s, "launch_s": launch_s})
