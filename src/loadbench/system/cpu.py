"""How much CPU this process may use."""

import os

from loadbench.system.cgroup import Cgroups


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def local_ranks() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(ranks), 1) if ranks.isdecimal() else 1


def core_budget() -> float:
    """The smaller of affinity and quota, shared among the ranks on this node."""
    cpus = len(allowed_cpus())
    return min(cpus, Cgroups().cpu_quota() or cpus) / local_ranks()


def usable_cores() -> int:
    return max(int(core_budget()), 1)
