"""Counters over a tree of processes. A counter that this system lacks is None."""

import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from loadbench.system.cpu import allowed_cpus

SHARED_MEMORY = "/dev/shm"
# psutil's names for the states in which a CPU is not free. Not every system has them all.
_BUSY_STATES = ("user", "nice", "system", "irq", "softirq", "steal")


class SharedMemory(NamedTuple):
    total_bytes: int
    free_bytes: int


def tree(pid: int | None = None) -> list[psutil.Process]:
    """List a process, by default this one, and all its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_s(processes: Iterable[psutil.Process]) -> float:
    """Add up the CPU time that the processes have used so far."""

    def used_s(process: psutil.Process) -> float:
        times = process.cpu_times()
        return times.user + times.system

    return _total(processes, used_s) or 0.0


def read_bytes(processes: Iterable[psutil.Process]) -> float | None:
    """Add up the bytes fetched from storage, as opposed to the page cache."""
    return _total(processes, lambda process: process.io_counters().read_bytes)


def pss_bytes(processes: Iterable[psutil.Process]) -> int | None:
    """Add up the memory in use, counting each shared page once, however many workers map it."""
    total = _total(processes, lambda process: process.memory_full_info().pss)
    if total is None:
        return None
    return int(total)


def busy_cpu_s() -> float | None:
    """Add up the time that our cores have spent on any program, or lost to the hypervisor."""
    times = psutil.cpu_times(percpu=True)
    cpus = allowed_cpus()
    if max(cpus) >= len(times):  # The system does not list all our CPUs.
        return None
    busy_s = 0.0
    for cpu in cpus:
        busy_s += sum(getattr(times[cpu], state, 0) for state in _BUSY_STATES)
    return busy_s


def shared_memory() -> SharedMemory | None:
    """Return the size of /dev/shm, and how much of it is free."""
    if not os.path.isdir(SHARED_MEMORY):
        return None
    usage = shutil.disk_usage(SHARED_MEMORY)
    return SharedMemory(usage.total, usage.free)


def _total(
    processes: Iterable[psutil.Process], counter: Callable[[psutil.Process], float]
) -> float | None:
    values = []
    for process in processes:
        # The process may have ended, or this system may lack the counter.
        with suppress(psutil.Error, AttributeError, OSError, ValueError):
            values.append(counter(process))
    if not values:
        return None
    return sum(values)
