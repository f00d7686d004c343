"""Predict what a pipeline needs in order to feed a given demand."""

from loadbench.analysis.evidence import Evidence
from loadbench.schema.base import Frozen
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline
from loadbench.train import rates


class Need(Frozen):
    """What one pipeline is predicted to need."""

    label: str
    cores_per_gpu: float
    storage_bytes_per_s: float
    """For all the GPUs together, when the data is not cached."""
    main_process_keeps_up: bool


class WhatIf(Frozen):
    """A demand, and what each pipeline needs to feed it, the cheapest first."""

    name: str
    gpus: int
    images_per_s: float
    """For each GPU."""
    source: str
    needs: tuple[Need, ...]


def need(evidence: Evidence, pipeline: Pipeline, images_per_s: float, gpus: int = 1) -> Need | None:
    """Predict what feeds `images_per_s` to each GPU. None if no real loading was measured."""
    costs = evidence.costs(pipeline)
    candidate = evidence.plan.candidate(pipeline)
    if not costs or not candidate.reads_data:
        return None
    return Need(
        label=candidate.label,
        cores_per_gpu=images_per_s * costs.cpu_s_per_image,
        storage_bytes_per_s=images_per_s * gpus * evidence.results.data.bytes_per_image,
        main_process_keeps_up=costs.serial_images_per_s >= images_per_s,
    )


def cases(results: Results, gpu: str, model: str | None, gpus: int) -> tuple[WhatIf, ...]:
    """Size the measured pipelines for another accelerator.

    Args:
        results: A run that measured the pipelines.
        gpu: A GPU's name, or a rate in images per second.
        model: The model to look up, if not the run's own.
        gpus: How many GPUs read from the same storage.

    Returns:
        A case for each published rate of that GPU and model, or one for the given rate.

    Example:
        cases(results, "h100", "resnet50", gpus=8)[0].needs[0].cores_per_gpu
    """
    evidence = Evidence(results)
    given_rate = rates.given_rate(gpu)
    if given_rate:
        return (_case(evidence, "accelerator", given_rate, rates.USER_SOURCE, gpus),)

    model = (model or evidence.job.model).lower()
    published = []
    for row in rates.published(gpu, model, evidence.job.image_size, "--what-if"):
        name = f"{row.gpu.upper()} on {model}, {row.label}"
        published.append(_case(evidence, name, row.images_per_s, row.source, gpus))
    return tuple(published)


def _case(evidence: Evidence, name: str, images_per_s: float, source: str, gpus: int) -> WhatIf:
    needs = []
    for candidate in evidence.plan.candidates:
        if needed := need(evidence, candidate.pipeline, images_per_s, gpus):
            needs.append(needed)
    needs.sort(key=lambda needed: needed.cores_per_gpu)
    return WhatIf(
        name=name, gpus=gpus, images_per_s=images_per_s, source=source, needs=tuple(needs)
    )
