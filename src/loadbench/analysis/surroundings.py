"""The differences between two runs' environments, ranked by how well each explains a change."""

import math
from collections.abc import Iterator
from statistics import median

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.scaling import scaling
from loadbench.schema.base import Frozen
from loadbench.util.formatting import size

# Measured quantities differ a little between any two runs. These are the least that count.
NOTABLE_RATIO, NOTABLE_SHARE = 1.5, 0.1
# How directly a fact sets the loader's speed, and the model's. Anything else ranks last.
_WEIGHTS = {
    "usable cores": (10, 5),
    "cache": (9, 1),
    "throttled": (8, 6),
    "CPU quota": (7, 5),
    "other load": (7, 5),
    "processor": (6, 4),
    "storage": (5, 0),
    "file system": (5, 0),
    "decoder": (5, 0),
    "pillow": (4, 0),
    "libjpeg-turbo": (4, 0),
    "OMP_NUM_THREADS": (3, 7),
    "transport": (1, 12),
    "pods or nodes": (1, 11),
    "bus bandwidth": (1, 9),
    "GPU": (1, 10),
    "TF32": (0, 9),
    "cuDNN": (0, 8),
    "CUDA": (0, 7),
    "torch": (2, 7),
    "torchvision": (3, 2),
    "CPUs beside the GPU": (3, 3),
    "memory": (2, 0),
}


class Change(Frozen):
    what: str
    a: str
    b: str


def changes(a: Evidence, b: Evidence, in_loader: bool) -> list[Change]:
    before, after = _facts(a), _facts(b)
    found = [
        Change(what=name, a=before.get(name, "not set"), b=after.get(name, "not set"))
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    found += _measured(a, b)
    return sorted(found, key=lambda change: -_WEIGHTS.get(change.what, (0, 0))[not in_loader])


def _facts(evidence: Evidence) -> dict[str, str]:
    results = evidence.results
    machine, gpu = results.machine, results.machine.gpu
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
    if gpu:
        facts |= {"GPU": gpu.name, "CUDA": gpu.cuda, "cuDNN": gpu.cudnn}
        facts["TF32"] = f"convolutions {gpu.tf32_convolutions}, matmul {gpu.tf32_matmul}"
        facts["CPUs beside the GPU"] = ", ".join(
            str(each.local_cpus) for each in machine.gpu_placement
        )
    if results.members:
        facts["pods or nodes"] = str(len({member.node for member in results.members}))
    if (found := scaling(results)) and found.links:
        link = found.links[-1]
        facts["transport"] = ", ".join(link.transports) or link.library
        facts["bus bandwidth"] = f"{size(link.bus_bytes_per_s)}/s"
    return facts | machine.versions | machine.environment


def _measured(a: Evidence, b: Evidence) -> Iterator[Change]:
    for name, field in (("throttled", "throttled_s"), ("other load", "other_cpu_s")):
        before, after = (_share(each, field) for each in (a, b))
        if abs(before - after) > NOTABLE_SHARE:
            yield Change(what=name, a=f"{before:.0%}", b=f"{after:.0%}")
    probes = [
        p.random_bytes_per_s
        for e in (a, b)
        if (p := e.results.storage) and p.random_bytes_per_s and e.job.cache != "warm"
    ]
    if len(probes) == 2 and abs(math.log(probes[0] / probes[1])) > math.log(NOTABLE_RATIO):
        yield Change(what="storage", a=f"{size(probes[0])}/s", b=f"{size(probes[1])}/s")
    used = [
        {
            (r.trial.setting.pipeline, k): v
            for r in e.results.records
            if r.measurement
            for k, v in r.measurement.details.items()
        }
        for e in (a, b)
    ]
    differing = {
        (key[1], value, used[1][key])
        for key, value in used[0].items()
        if used[1].get(key, value) != value
    }
    yield from (Change(what=name, a=one, b=other) for name, one, other in sorted(differing))


def _share(evidence: Evidence, field: str) -> float:
    usages = [
        r.measurement.usage
        for r in evidence.results.records
        if r.measurement and r.measurement.usage
    ]
    cpus = evidence.results.machine.cpus if field == "other_cpu_s" else 1
    return float(median([(getattr(u, field) or 0) / u.seconds / cpus for u in usages] or [0]))
