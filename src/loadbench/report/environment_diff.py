"""The table of what differs between two runs' machines and software, the likeliest cause first."""

from typing import NamedTuple

from loadbench.analysis.scaling import scaling
from loadbench.analysis.surroundings import (
    detail_changes,
    shares_differ,
    speeds_differ,
    surroundings,
)
from loadbench.schema.base import Frozen
from loadbench.schema.machine import Machine
from loadbench.schema.results import Results
from loadbench.util.formatting import size


class _Weight(NamedTuple):
    """How directly a fact sets the loader's speed, and the model's. Only the order matters."""

    loader: int
    model: int


# By the name of the row. Any other row goes last.
_WEIGHTS = {
    "usable cores": _Weight(loader=10, model=5),
    "cache": _Weight(loader=9, model=1),
    "throttled": _Weight(loader=8, model=6),
    "CPU quota": _Weight(loader=7, model=5),
    "other load": _Weight(loader=7, model=5),
    "processor": _Weight(loader=6, model=4),
    "storage": _Weight(loader=5, model=0),
    "file system": _Weight(loader=5, model=0),
    "decoder": _Weight(loader=5, model=0),
    "pillow": _Weight(loader=4, model=0),
    "libjpeg-turbo": _Weight(loader=4, model=0),
    "OMP_NUM_THREADS": _Weight(loader=3, model=7),
    "transport": _Weight(loader=1, model=12),
    "pods or nodes": _Weight(loader=1, model=11),
    "bus bandwidth": _Weight(loader=1, model=9),
    "GPU": _Weight(loader=1, model=10),
    "TF32": _Weight(loader=0, model=9),
    "cuDNN": _Weight(loader=0, model=8),
    "CUDA": _Weight(loader=0, model=7),
    "torch": _Weight(loader=2, model=7),
    "torchvision": _Weight(loader=3, model=2),
    "CPUs beside the GPU": _Weight(loader=3, model=3),
    "memory": _Weight(loader=2, model=0),
}
_NO_WEIGHT = _Weight(loader=0, model=0)


class Change(Frozen):
    """One row of the table: a fact, and its value in runs A and B."""

    what: str
    a: str
    b: str


def environment_diff(a: Results, b: Results, *, in_loader: bool) -> list[Change]:
    """List what differs between two runs, with the likeliest cause of a change in speed first.

    Args:
        a: The first run.
        b: The second.
        in_loader: Whether the change to explain is in the loader's speed, and not the model's.
    """

    def weight(change: Change) -> int:
        weights = _WEIGHTS.get(change.what, _NO_WEIGHT)
        return weights.loader if in_loader else weights.model

    return sorted(_changed_facts(a, b) + _changed_measurements(a, b), key=weight, reverse=True)


def _changed_facts(a: Results, b: Results) -> list[Change]:
    facts_a = _facts(a)
    facts_b = _facts(b)
    return [
        Change(what=name, a=facts_a.get(name, "not set"), b=facts_b.get(name, "not set"))
        for name in facts_a | facts_b
        if facts_a.get(name) != facts_b.get(name)
    ]


def _facts(results: Results) -> dict[str, str]:
    machine = results.machine
    facts = {
        "usable cores": f"{machine.cores:g}",
        "CPU quota": f"{machine.cpu_quota:g}" if machine.cpu_quota else "none",
        "processor": machine.cpu,
        "memory": size(machine.memory_bytes),
        "/dev/shm": size(machine.shared_memory_bytes or 0),
        "cache": results.plan.job.cache,
        "file system": results.data.file_system,
        "system": machine.system,
        "host": machine.hostname,
        "loadbench": results.loadbench_version,
    }
    facts |= _gpu_facts(machine)
    facts |= _cluster_facts(results)
    return facts | machine.versions | machine.environment


def _gpu_facts(machine: Machine) -> dict[str, str]:
    gpu = machine.gpu
    if not gpu:
        return {}
    return {
        "GPU": gpu.name,
        "CUDA": gpu.cuda,
        "cuDNN": gpu.cudnn,
        "TF32": f"convolutions {gpu.tf32_convolutions}, matmul {gpu.tf32_matmul}",
        "CPUs beside the GPU": ", ".join(str(place.local_cpus) for place in machine.gpu_placement),
    }


def _cluster_facts(results: Results) -> dict[str, str]:
    facts = {}
    if results.members:
        facts["pods or nodes"] = str(len({member.node for member in results.members}))
    scaled = scaling(results)
    if scaled and scaled.links:
        widest_link = scaled.links[-1]
        facts["transport"] = ", ".join(widest_link.transports) or widest_link.library
        facts["bus bandwidth"] = f"{size(widest_link.bus_bytes_per_s)}/s"
    return facts


def _changed_measurements(results_a: Results, results_b: Results) -> list[Change]:
    a = surroundings(results_a)
    b = surroundings(results_b)
    changes = []
    for name, share_a, share_b in (
        ("throttled", a.throttled_share, b.throttled_share),
        ("other load", a.other_load_share, b.other_load_share),
    ):
        if shares_differ(share_a, share_b):
            changes.append(Change(what=name, a=f"{share_a:.0%}", b=f"{share_b:.0%}"))
    speed_a = a.storage_bytes_per_s
    speed_b = b.storage_bytes_per_s
    if speed_a and speed_b and speeds_differ(speed_a, speed_b):
        changes.append(Change(what="storage", a=f"{size(speed_a)}/s", b=f"{size(speed_b)}/s"))
    for detail in detail_changes(a, b):
        changes.append(Change(what=detail.name, a=detail.a, b=detail.b))
    return changes
