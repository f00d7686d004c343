"""`loadbench manifest`."""

from pathlib import Path
from typing import Any

import click

from loadbench.cli.console import emit
from loadbench.cli.flags import (
    FILE,
    PATH,
    number_flag,
)
from loadbench.util.parsing import WholeNumber


@click.command()
@click.argument(
    "kind", type=click.Choice(["pytorchjob", "trainjob", "slurm"], case_sensitive=False)
)
@click.argument("arguments", nargs=-1, metavar="[-- COMMAND...]")
@number_flag("--nodes", WholeNumber(), default=2, show_default=True, help="Machines in the job.")
@number_flag(
    "--gpus-per-node", WholeNumber(), default=8, show_default=True, help="And as many ranks."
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
    type=PATH,
    metavar="DIR",
    help="Size CPU and memory from these results.",
)
@click.option("--output", "-o", type=FILE, help="Write to this file.")
def manifest(output: Path | None, **flags: Any) -> None:
    """Write a Kubeflow or Slurm job for many GPUs.

    COMMAND is what loadbench runs there. By default it is `scale`, on /data in Kubernetes, or
    `run` if there is only one GPU.

    \b
    Examples:
      loadbench manifest pytorchjob --nodes 2 --gpus-per-node 4 --image my/loadbench
      loadbench manifest slurm --results results/ -- sweep /scratch/imagenet
    """
    from loadbench.commands.manifest import JobRequest, job_file
    from loadbench.util.files import write_text

    text = job_file(JobRequest(**flags))
    if output:
        write_text(output, text)
    else:
        emit(text)
