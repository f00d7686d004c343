"""A trial's process group: NCCL on GPUs, gloo on CPUs."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from loadbench.measure.supervise import beat
from loadbench.measure.team import Place
from loadbench.schema.cluster import AllReduce
from loadbench.schema.trial import Exchange

# DDP makes its first bucket small, so that the exchange can start early.
FIRST_BUCKET_BYTES = 1 << 20
MIN_REPEATS, MAX_REPEATS = 3, 50

_TRANSPORT = re.compile(
    r"(?:Ring|Channel) [\d/]+ : .* via (direct shared memory|[A-Z0-9]+(?:/[A-Za-z]+)?)(.*)"
)


class Group:
    def __init__(self, place: Place, device: str, timeout_s: float) -> None:
        self.size, self._device = place.size, torch.device(device)
        self._library = "nccl" if self._device.type == "cuda" else "gloo"
        self._log = Path(tempfile.gettempdir(), "nccl.log")
        if self._library == "nccl":
            torch.cuda.set_device(self._device)
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(self._log))
        timeout = timedelta(seconds=2 * timeout_s)  # The supervisor comes first: it can tell why.
        store = dist.PrefixStore(
            place.prefix, dist.TCPStore(place.host, place.port, None, False, timeout)
        )
        dist.init_process_group(
            self._library, store=store, rank=place.rank, world_size=place.size, timeout=timeout
        )
        # Decisions travel apart from gradients, and never wait behind work on the GPU.
        self._control: Any = dist.new_group(backend="gloo", timeout=timeout)

    def barrier(self) -> None:
        dist.barrier(self._control)

    def decider(self) -> Callable[[bool], bool]:
        """Gives every rank the answer that rank 0 gave one call earlier, so that none waits."""
        pending: list[tuple[Any, torch.Tensor]] = []

        def decide(own: bool) -> bool:
            answer = True
            if pending:
                work, flag = pending.pop()
                work.wait()
                answer = bool(flag)
            if answer:
                flag = torch.tensor([int(own)])
                pending.append((dist.broadcast(flag, 0, self._control, async_op=True), flag))
            return answer

        return decide

    def time_all_reduce(self, sizes_bytes: Sequence[int], seconds: float) -> AllReduce:
        buckets = bucket_sizes(sizes_bytes, Exchange().bucket_mb)
        times = [self._all_reduce_s(size, seconds / 3) for size in (4, max(buckets), sum(buckets))]
        log = self._log.read_text(errors="replace") if self._log.exists() else ""
        return AllReduce(
            gradient_bytes=sum(buckets),
            buckets_bytes=tuple(buckets),
            latency_s=times[0],
            bucket_s=times[1],
            gradient_s=times[2],
            library=self._library,
            transports=transports(log),
        )

    def _all_reduce_s(self, size_bytes: int, seconds: float) -> float:
        tensor, decide = torch.zeros(size_bytes // 4, device=self._device), self.decider()
        times: list[float] = []
        while decide(
            len(times) < MIN_REPEATS or (sum(times[1:]) < seconds and len(times) < MAX_REPEATS)
        ):
            beat()
            self.barrier()
            started = time.perf_counter()
            dist.all_reduce(tensor)
            if tensor.is_cuda:
                torch.cuda.synchronize(self._device)
            times.append(time.perf_counter() - started)
        return median(times[1:])  # The first one makes the connections.


def bucket_sizes(sizes_bytes: Sequence[int], bucket_mb: int) -> list[int]:
    """DDP's buckets for parameters of these sizes. The last layer's gradient is ready first."""
    buckets = [0]
    for size in reversed(sizes_bytes):
        if buckets[-1] >= (bucket_mb << 20 if len(buckets) > 1 else FIRST_BUCKET_BYTES):
            buckets.append(0)
        buckets[-1] += size
    return buckets


def transports(nccl_log: str) -> tuple[str, ...]:
    """What NCCL's channels really use. Its "Using network" line does not say that."""
    found = set()
    for name, rest in _TRANSPORT.findall(nccl_log):
        shared = name.startswith(("SHM", "direct"))
        found.add(
            "SHM"
            if shared
            else "P2P"
            if name.startswith("P2P")
            else name + " with GPUDirect" * ("GDRDMA" in rest)
        )
    return tuple(sorted(found))
