"""Job files that run loadbench under torchrun: Kubeflow's two kinds, and Slurm."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from loadbench.report.document import advise
from loadbench.schema.results import Results
from loadbench.settings.file import command_words
from loadbench.util.errors import UsageError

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
    pod_per_node: bool
    needs: Needs
    data_volume: str
    results_volume: str
    arguments: tuple[str, ...]
    """For loadbench."""


def sized_from(results: Results) -> tuple[Needs, list[str]]:
    """What the best setting needs to feed its ceiling and run its loop, and its flags."""
    advice = advise(results)
    if not (best := advice.best) or not results.plan.candidate(best.setting.pipeline).reads_data:
        raise UsageError("those results measured no real loader. Give a finished sweep's.")
    cost_s = next(each.cpu_s_per_image for each in advice.loaders if each.label == best.label)
    feeding = (cost_s or 0) * (
        best.ceiling_images_per_s or best.images_per_s
    ) or best.resources.cores_used
    shared = (
        math.ceil(HEADROOM * (best.resources.shared_bytes or 0) / results.local_ranks / GIB) or 1
    )
    # An emulated run loaded no CUDA libraries, which take some gigabytes of their own.
    memory = math.ceil(HEADROOM * (best.resources.pss_bytes or 0) / GIB) + 4 * advice.emulated
    cores = math.ceil(feeding or best.workers)
    flags = {
        key: value
        for key, value in best.config.items()
        if key not in ("data", "scratch", "emulate", "device")
    }
    flags["workers"] = [max(cores, best.workers)]
    return Needs(cores + 1, max(memory, 1) + shared, shared), command_words(flags)


def pytorchjob(job: JobSpec) -> str:
    def template(role: str) -> dict[str, Any]:
        # Rank 0 alone writes, so the results' volume need not be one that nodes can share.
        pod = _pod(job, "pytorch", "training.kubeflow.org/job-name", writes=role == "Master")
        pod["containers"][0] |= {
            "image": job.image,
            "command": _command(job),
            "resources": _resources(job),
        }
        return {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": pod}

    counts = {"Master": 1, "Worker": job.pods - 1}
    replicas = {
        role: {"replicas": n, "restartPolicy": "Never", "template": template(role)}
        for role, n in counts.items()
        if n
    }
    spec = {
        "nprocPerNode": str(job.gpus_per_pod),
        "runPolicy": {"cleanPodPolicy": "Running"},
        "pytorchReplicaSpecs": replicas,
    }
    return _document("kubeflow.org/v1", "PyTorchJob", job, spec)


def trainjob(job: JobSpec) -> str:
    pod = _pod(job, "node", "jobset.sigs.k8s.io/jobset-name", writes=True)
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


def _pod(job: JobSpec, container: str, job_label: str, writes: bool) -> dict[str, Any]:
    shared = f"{job.needs.shared_gib * job.gpus_per_pod}Gi"
    volumes: dict[str, Any] = {
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared}}
    }
    if any("/data" in word for word in job.arguments):
        volumes["/data"] = {
            "name": "data",
            "persistentVolumeClaim": {"claimName": job.data_volume, "readOnly": True},
        }
    if writes:
        volumes["/results"] = {
            "name": "results",
            "persistentVolumeClaim": {"claimName": job.results_volume},
        }
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
    pod: dict[str, Any] = {
        "containers": [{"name": container, "volumeMounts": mounts}],
        "volumes": list(volumes.values()),
    }
    if job.pod_per_node:
        apart = {
            "labelSelector": {"matchLabels": {job_label: job.name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        pod["affinity"] = {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        }
    return pod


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
