"""What a trial's processes use between two moments."""

import time
from dataclasses import dataclass

from loadbench.schema.record import Usage
from loadbench.system import processes
from loadbench.system.cgroup import Cgroups


@dataclass(frozen=True)
class Counters:
    images: int
    clock_s: float
    cpu_s: float
    main_thread_cpu_s: float
    busy_cpu_s: float | None
    read_bytes: float | None
    throttled_s: float | None


class Meter:
    """Make it once the workers exist. Finding them is slow; reading their counters is not."""

    def __init__(self) -> None:
        self._tree, self._groups = processes.tree(), Cgroups()

    def read(self, images: int) -> Counters:
        return Counters(
            images,
            time.perf_counter(),
            time.process_time() + processes.cpu_s(self._tree[1:]),
            time.thread_time(),
            processes.busy_cpu_s(),
            processes.read_bytes(self._tree),
            self._groups.throttled_s(),
        )


def usage_between(start: Counters, end: Counters) -> Usage:
    def change(name: str) -> float | None:
        before, after = getattr(start, name), getattr(end, name)
        return None if before is None or after is None else max(after - before, 0)

    cpu_s, busy_s, read = change("cpu_s") or 0.0, change("busy_cpu_s"), change("read_bytes")
    return Usage(
        seconds=end.clock_s - start.clock_s,
        images=end.images - start.images,
        cpu_s=cpu_s,
        main_thread_cpu_s=end.main_thread_cpu_s - start.main_thread_cpu_s,
        other_cpu_s=None if busy_s is None else max(busy_s - cpu_s, 0.0),
        read_bytes=None if read is None else int(read),
        throttled_s=change("throttled_s"),
    )
