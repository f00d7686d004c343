"""`loadbench manifest`."""

import re
from pathlib import Path

import click

from loadbench.cli.types import number
from loadbench.util.errors import UsageError

# What Kubernetes allows in a name, with room for the suffixes that the operators add.
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")


@click.command()
@click.argument(
    "kind", type=click.Choice(["pytorchjob", "trainjob", "slurm"], case_sensitive=False)
)
@click.argument("arguments", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--nodes", **number(), default=2, show_default=True, help="Machines in the job.")
@click.option(
    "--gpus-per-node", **number(), default=8, show_default=True, help="And as many ranks."
)
@click.option(
    "--layout",
    type=click.Choice(["node", "gpu"]),
    default="node",
    show_default=True,
    help="A pod for each node, or for each GPU.",
)
@click.option(
    "--name", metavar="NAME", default="loadbench", show_default=True, help="The job's name."
)
@click.option(
    "--image",
    metavar="NAME",
    default="loadbench:latest",
    show_default=True,
    help="A container image with loadbench.",
)
@click.option(
    "--data-volume", default="data", show_default=True, metavar="CLAIM", help="Mounted at /data."
)
@click.option(
    "--results-volume",
    default="results",
    show_default=True,
    metavar="CLAIM",
    help="Mounted at /results.",
)
@click.option(
    "--results",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Size CPU and memory from these results.",
)
@click.option(
    "--output", "-o", type=click.Path(path_type=Path, dir_okay=False), help="Write to this file."
)
def manifest(
    kind: str,
    arguments: tuple[str, ...],
    nodes: int,
    gpus_per_node: int,
    layout: str,
    name: str,
    results: Path | None,
    output: Path | None,
    **places: str,
) -> None:
    """Write a Kubeflow or Slurm job for many GPUs.

    COMMAND is what loadbench runs there. By default it is `scale`, on /data in Kubernetes, or
    `run` if there is only one GPU.

    \b
    Examples:
      loadbench manifest pytorchjob --nodes 2 --gpus-per-node 4 --image my/loadbench
      loadbench manifest slurm --results results/ -- sweep /scratch/imagenet
    """
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"--name is {name!r}. Give up to 40 lower-case letters, digits and hyphens."
        )
    if kind == "slurm" and layout == "gpu":
        raise UsageError(
            "--layout gpu makes a pod for each GPU, and Slurm has no pods. Leave it out."
        )
    if arguments and arguments[0] not in ("scale", "sweep", "run"):
        raise UsageError(
            f"COMMAND starts with {arguments[0]!r}. Start it with scale, sweep or run."
        )
    from loadbench.report import jobs
    from loadbench.schema.results import load
    from loadbench.util.files import write_text

    usual = "scale" if nodes * gpus_per_node > 1 else "run"
    needs, flags = jobs.sized_from(load(results)) if results else (jobs.Needs(), [])
    arguments = arguments or ((usual,) if kind == "slurm" else (usual, "/data", *flags))
    if not any(word.partition("=")[0] == "--out" for word in arguments):
        arguments += (
            "--out",
            f"loadbench-results/{name}" if kind == "slurm" else f"/results/{name}",
        )
    pods, gpus = (nodes, gpus_per_node) if layout == "node" else (nodes * gpus_per_node, 1)
    spec = jobs.JobSpec(
        name=name,
        pods=pods,
        gpus_per_pod=gpus,
        pod_per_node=layout == "node",
        needs=needs,
        arguments=arguments,
        **places,
    )
    text = getattr(jobs, kind)(spec)
    if output:
        write_text(output, text)
    else:
        click.echo(text.encode(errors="surrogateescape"), nl=False)
