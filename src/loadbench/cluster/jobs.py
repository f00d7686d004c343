"""Job files that run loadbench under torchrun: Kubeflow's two kinds, and Slurm."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from loadbench.advise.advice import advise
from loadbench.errors import UsageError
from loadbench.schema.results import Results

GIB = 2**30
# Room above what was measured, for a larger model's own needs and for bursts.
HEADROOM = 1.5
PORT = 29500
# A node that has not joined by then never will.
JOIN_S = 600


@dataclass(frozen=True)
class Needs:
    """For each GPU."""

    cores: int = 8
    memory_gib: int = 32
    shared_gib: int = 4


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    name: str
    image: str
    pods: int
    gpus_per_pod: int
    needs: Needs
    data_volume: str
    results_volume: str
    arguments: tuple[str, ...]
    """For loadbench."""


def needs_from(results: Results) -> Needs:
    """What the best setting needs to feed its ceiling, with a core for the training loop."""
    advice = advise(results)
    if not (best := advice.best):
        raise UsageError("those results have no measured setting. Give a finished run's.")
    cost_s = next(each.cpu_s_per_image for each in advice.loaders if each.label == best.label)
    feeding = (cost_s or 0) * (
        best.ceiling_images_per_s or best.images_per_s
    ) or best.resources.cores_used
    shared = math.ceil(HEADROOM * (best.resources.shared_bytes or 0) / GIB) or 1
    # An emulated run loaded no CUDA libraries, which take some gigabytes of their own.
    memory = math.ceil(HEADROOM * (best.resources.pss_bytes or 0) / GIB) + 4 * advice.emulated
    return Needs(math.ceil(feeding or best.workers) + 1, max(memory, 1) + shared, shared)


def pytorchjob(job: JobSpec) -> str:
    container = {
        "name": "pytorch",
        "image": job.image,
        "command": _command(job),
        "resources": _resources(job),
        "volumeMounts": _MOUNTS,
    }
    template = {"spec": {"containers": [container], "volumes": _volumes(job)}}
    counts = {"Master": 1, "Worker": job.pods - 1}
    replicas = {
        role: {"replicas": n, "restartPolicy": "Never", "template": template}
        for role, n in counts.items()
        if n
    }
    spec = {
        "nprocPerNode": str(job.gpus_per_pod),
        "runPolicy": {"cleanPodPolicy": "None"},
        "pytorchReplicaSpecs": replicas,
    }
    return _document("kubeflow.org/v1", "PyTorchJob", job, spec)


def trainjob(job: JobSpec) -> str:
    pod = {"containers": [{"name": "node", "volumeMounts": _MOUNTS}], "volumes": _volumes(job)}
    node = {"name": "node", "template": {"spec": {"template": {"spec": pod}}}}
    spec = {
        "runtimeRef": {
            "apiGroup": "trainer.kubeflow.org",
            "kind": "ClusterTrainingRuntime",
            "name": "torch-distributed",
        },
        "trainer": {
            "image": job.image,
            "command": _command(job),
            "numNodes": job.pods,
            "numProcPerNode": job.gpus_per_pod,
            "resourcesPerNode": _resources(job),
        },
        "runtimePatches": [
            {
                "manager": "loadbench/manifest",
                "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [node]}}},
            }
        ],
    }
    return _document("trainer.kubeflow.org/v1alpha1", "TrainJob", job, spec)


def slurm(job: JobSpec) -> str:
    cpus = job.needs.cores * job.gpus_per_pod
    return f"""\
#!/bin/bash
#SBATCH --job-name={job.name}
#SBATCH --nodes={job.pods}
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node={job.gpus_per_pod}
#SBATCH --cpus-per-task={cpus}
#SBATCH --mem={job.needs.memory_gib * job.gpus_per_pod}G
#SBATCH --time=01:00:00
set -eu

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Some versions of Slurm do not pass --cpus-per-task on to srun.
srun --cpus-per-task={cpus} --kill-on-bad-exit=1 \\
    bash -c 'exec torchrun --node-rank="$SLURM_PROCID" "$@"' torchrun \\
    --nnodes={job.pods} --nproc-per-node={job.gpus_per_pod} --rdzv-conf=timeout={JOIN_S} \\
    --master-addr="$head" --master-port="${{MASTER_PORT:-{PORT}}}" \\
    -m loadbench {shlex.join(job.arguments)}
"""


_MOUNTS = [
    {"name": "data", "mountPath": "/data", "readOnly": True},
    {"name": "results", "mountPath": "/results"},
    {"name": "shm", "mountPath": "/dev/shm"},
]


def _volumes(job: JobSpec) -> list[dict[str, Any]]:
    return [
        {"name": "data", "persistentVolumeClaim": {"claimName": job.data_volume}},
        {"name": "results", "persistentVolumeClaim": {"claimName": job.results_volume}},
        {
            "name": "shm",
            "emptyDir": {
                "medium": "Memory",
                "sizeLimit": f"{job.needs.shared_gib * job.gpus_per_pod}Gi",
            },
        },
    ]


def _resources(job: JobSpec) -> dict[str, Any]:
    """Equal requests and limits, in whole CPUs, let Kubernetes give the pod cores of its own."""
    gpus = job.gpus_per_pod
    amounts = {
        "cpu": str(job.needs.cores * gpus),
        "memory": f"{job.needs.memory_gib * gpus}Gi",
        "nvidia.com/gpu": str(gpus),
    }
    return {"requests": amounts, "limits": amounts}


def _command(job: JobSpec) -> list[str]:
    """The operator tells torchrun the rest. Kubernetes would expand a bare $(NAME)."""
    arguments = [word.replace("$", "$$") for word in job.arguments]
    return ["torchrun", f"--rdzv-conf=timeout={JOIN_S}", "-m", "loadbench", *arguments]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _document(version: str, kind: str, job: JobSpec, spec: dict[str, Any]) -> str:
    document = {"apiVersion": version, "kind": kind, "metadata": {"name": job.name}, "spec": spec}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)
