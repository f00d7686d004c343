"""Counters over a tree of processes. A counter that this system lacks is None."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from loadbench.system.cpu import allowed_cpus

SHARED_MEMORY = "/dev/shm"


def tree(pid: int | None = None) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    return _total(processes, lambda process: sum(process.cpu_times()[:2])) or 0.0


def read_bytes(processes: Iterable[psutil.Process]) -> float | None:
    """Bytes fetched from storage, as opposed to the page cache."""
    return _total(processes, lambda process: process.io_counters().read_bytes)


def pss_bytes(processes: Iterable[psutil.Process]) -> int | None:
    """Memory with each shared page counted once, however many workers map it."""
    total = _total(processes, lambda process: process.memory_full_info().pss)
    return None if total is None else int(total)


def busy_cpu_s() -> float | None:
    """The time that our cores have spent on any program, or lost to the hypervisor."""
    times = psutil.cpu_times(percpu=True)
    if max(allowed_cpus()) >= len(times):
        return None
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    return float(sum(getattr(times[cpu], kind, 0) for cpu in allowed_cpus() for kind in kinds))


def shared_memory() -> tuple[int, int] | None:
    """The size of /dev/shm, and how much of it is free."""
    if not os.path.isdir(SHARED_MEMORY):
        return None
    usage = shutil.disk_usage(SHARED_MEMORY)
    return usage.total, usage.free


def _total(
    processes: Iterable[psutil.Process], counter: Callable[[psutil.Process], float]
) -> float | None:
    values = []
    for process in processes:
        with suppress(psutil.Error, AttributeError, OSError, ValueError):
            values.append(counter(process))
    return sum(values) if values else None
