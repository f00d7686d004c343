"""Write job files that run loadbench under torchrun: Kubeflow's two kinds, and Slurm."""

import shlex
from dataclasses import dataclass
from typing import Any

import yaml

from loadbench.advise.sizing import Needs as Needs
from loadbench.advise.sizing import size_job
from loadbench.analysis.evidence import Evidence
from loadbench.schema.results import Results
from loadbench.settings.writing import command_words
from loadbench.util.errors import UsageError

# torchrun's own default.
PORT = 29500
# A node that has not joined by then never will.
JOIN_S = 600
# The config keys that describe the machine which was measured, and not the job's.
_LOCAL_KEYS = ("scratch", "emulate", "device")


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What a job file asks for."""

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


def sized_from(results: Results, mount: str | None) -> tuple[Needs, list[str]]:
    """Return what a sweep's best setting needs with each GPU, and the words that ask for it.

    `mount` is where the job finds the data, if not where the sweep did. A URL stays as it is.
    """
    size = size_job(Evidence(results))
    if not size:
        raise UsageError("those results measured no real loader. Give a finished sweep's.")
    config = {key: value for key, value in size.best.config.items() if key not in _LOCAL_KEYS}
    config["workers"] = [size.workers]
    if mount and results.data.sources and results.plan.job.cache != "remote":
        config["data"] = [mount]
    return size.needs, command_words(config)


def pytorchjob(job: JobSpec) -> str:
    """Write a PyTorchJob, for Kubeflow's Training Operator."""
    # Rank 0 alone writes, so the results' volume need not be one that nodes can share.
    replicas = {"Master": _replicas(job, 1, writes_results=True)}
    if job.pods > 1:
        replicas["Worker"] = _replicas(job, job.pods - 1, writes_results=False)
    spec = {
        "nprocPerNode": str(job.gpus_per_pod),
        "runPolicy": {"cleanPodPolicy": "Running"},
        "pytorchReplicaSpecs": replicas,
    }
    return _document("kubeflow.org/v1", "PyTorchJob", job, spec)


def trainjob(job: JobSpec) -> str:
    """Write a TrainJob, for Kubeflow Trainer."""
    pod = _pod(job, "node", "jobset.sigs.k8s.io/jobset-name", writes_results=True)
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
    """Write a script for sbatch."""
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


def _replicas(job: JobSpec, pods: int, writes_results: bool) -> dict[str, Any]:
    pod = _pod(job, "pytorch", "training.kubeflow.org/job-name", writes_results)
    pod["containers"][0] |= {
        "image": job.image,
        "command": _command(job),
        "resources": _resources(job),
    }
    template = {"metadata": {"annotations": {"sidecar.istio.io/inject": "false"}}, "spec": pod}
    return {"replicas": pods, "restartPolicy": "Never", "template": template}


def _pod(job: JobSpec, container: str, job_label: str, writes_results: bool) -> dict[str, Any]:
    """Describe a pod's volumes and placement. The operator gives a job's pods `job_label`."""
    shared_size = f"{job.needs.shared_gib * job.gpus_per_pod}Gi"
    volumes: dict[str, Any] = {
        "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_size}}
    }
    if any("/data" in word for word in job.arguments):
        volumes["/data"] = {
            "name": "data",
            "persistentVolumeClaim": {"claimName": job.data_volume, "readOnly": True},
        }
    if writes_results:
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
        one_pod_per_host = {
            "labelSelector": {"matchLabels": {job_label: job.name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        pod["affinity"] = {
            "podAntiAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": [one_pod_per_host]
            }
        }
    return pod


def _resources(job: JobSpec) -> dict[str, Any]:
    gpus = job.gpus_per_pod
    amounts = {
        "cpu": str(job.needs.cores * gpus),
        "memory": f"{job.needs.memory_gib * gpus}Gi",
        "nvidia.com/gpu": str(gpus),
    }
    # Equal requests and limits, in whole CPUs, let Kubernetes give the pod cores of its own.
    return {"requests": amounts, "limits": amounts}


def _command(job: JobSpec) -> list[str]:
    """Write the container's command. The operator tells torchrun about the nodes."""
    # Kubernetes would expand a bare $(NAME).
    arguments = [word.replace("$", "$$") for word in job.arguments]
    return ["torchrun", f"--rdzv-conf=timeout={JOIN_S}", "-m", "loadbench", *arguments]


class _Dumper(yaml.SafeDumper):
    """Writes a repeated value out in full, so that editing one copy leaves the other."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _document(version: str, kind: str, job: JobSpec, spec: dict[str, Any]) -> str:
    document = {"apiVersion": version, "kind": kind, "metadata": {"name": job.name}, "spec": spec}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False)
