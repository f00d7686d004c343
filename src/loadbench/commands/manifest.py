"""`loadbench manifest`: decide what a cluster job runs, and how large it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loadbench.report import jobs
from loadbench.schema.results import load
from loadbench.settings.model import MEASURING_COMMANDS
from loadbench.util.errors import UsageError

# What Kubernetes allows in a name, with room for the suffixes that the operators add.
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")
_WRITERS = {"pytorchjob": jobs.pytorchjob, "trainjob": jobs.trainjob, "slurm": jobs.slurm}


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """The command's arguments and flags."""

    kind: str
    arguments: tuple[str, ...]
    nodes: int
    gpus_per_node: int
    layout: str
    name: str
    image: str
    data_volume: str
    results_volume: str
    results: Path | None


def job_file(request: JobRequest) -> str:
    """Return the text of a Kubeflow or Slurm job."""
    _check(request)
    needs = jobs.Needs()
    mount = None if request.kind == "slurm" else "/data"
    setting_words = [mount] if mount else []
    if request.results:
        needs, setting_words = jobs.sized_from(load(request.results), mount)
    pods = request.nodes
    gpus_per_pod = request.gpus_per_node
    if request.layout == "gpu":
        pods = request.nodes * request.gpus_per_node
        gpus_per_pod = 1
    spec = jobs.JobSpec(
        name=request.name,
        image=request.image,
        pods=pods,
        gpus_per_pod=gpus_per_pod,
        pod_per_node=request.layout == "node",
        needs=needs,
        data_volume=request.data_volume,
        results_volume=request.results_volume,
        arguments=tuple(_arguments(request, setting_words)),
    )
    return _WRITERS[request.kind](spec)


def _check(request: JobRequest) -> None:
    if not _NAME.fullmatch(request.name):
        raise UsageError(
            f"--name is {request.name!r}. Give up to 40 lower-case letters, digits and hyphens."
        )
    if request.kind == "slurm" and request.layout == "gpu":
        raise UsageError(
            "--layout gpu makes a pod for each GPU, and Slurm has no pods. Leave it out."
        )
    if request.arguments and request.arguments[0] not in MEASURING_COMMANDS:
        raise UsageError(
            f"COMMAND starts with {request.arguments[0]!r}. Start it with scale, sweep or run."
        )


def _arguments(request: JobRequest, setting_words: Sequence[str]) -> list[str]:
    """Complete what loadbench is given in the job."""
    on_slurm = request.kind == "slurm"
    words = list(request.arguments)
    if not words:
        words = ["scale" if request.nodes * request.gpus_per_node > 1 else "run"]
        words += setting_words
    if not any(word.partition("=")[0] == "--out" for word in words):
        home = "loadbench-results" if on_slurm else "/results"
        words += ["--out", f"{home}/{request.name}"]
    return words
