"""The arithmetic of exchanging gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadbench.train.accelerator import FORWARD_SHARE


def ring_traffic(ranks: int) -> float:
    """The bytes that each rank of a flat ring sends, for each byte of gradients."""
    return 2 * (ranks - 1) / ranks


def server_traffic(nodes: int, servers: int) -> float:
    """The same for BytePS-style parameter servers, on whichever side's link is the busier."""
    return max(1.0, nodes / servers)


def bus_bytes_per_s(size_bytes: float, seconds: float, ranks: int) -> float:
    return size_bytes * ring_traffic(ranks) / seconds


@dataclass(frozen=True)
class StepModel:
    """Buckets become ready evenly through the backward pass, and cross the link one at a time."""

    compute_s: float
    buckets_bytes: Sequence[int]
    latency_s: float = 0.0

    def step_s(self, bytes_per_s: float, traffic: float) -> float:
        total, done, free_at = sum(self.buckets_bytes), 0, 0.0
        for size in self.buckets_bytes:
            done += size
            ready = self.compute_s * (FORWARD_SHARE + (1 - FORWARD_SHARE) * done / total)
            free_at = max(free_at, ready) + self.latency_s + size * traffic / bytes_per_s
        return free_at

    def needed_bytes_per_s(self, efficiency: float, traffic: float) -> float | None:
        """None if latency alone costs more than that efficiency allows."""
        low, high, allowed_s = 1.0, 1e15, self.compute_s / efficiency
        if self.step_s(high, traffic) > allowed_s:
            return None
        while high > 1.001 * low:
            middle = (low * high) ** 0.5
            low, high = (
                (low, middle) if self.step_s(middle, traffic) <= allowed_s else (middle, high)
            )
        return high
