"""What a pipeline needs in order to feed a given demand. Every figure here is predicted."""

from loadbench.analysis.evidence import Evidence
from loadbench.schema.base import Frozen
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline
from loadbench.train import rates


class Need(Frozen):
    label: str
    cores_per_gpu: float
    storage_bytes_per_s: float
    """For all the GPUs together, when the data is not cached."""
    main_process_keeps_up: bool


class WhatIf(Frozen):
    name: str
    gpus: int
    images_per_s: float
    """For each GPU."""
    source: str
    needs: tuple[Need, ...]


def need(evidence: Evidence, pipeline: Pipeline, images_per_s: float, gpus: int = 1) -> Need | None:
    costs, candidate = evidence.costs(pipeline), evidence.plan.candidate(pipeline)
    if not costs or not candidate.reads_data:
        return None
    return Need(
        label=candidate.label,
        cores_per_gpu=images_per_s * costs.cpu_s_per_image,
        storage_bytes_per_s=images_per_s * gpus * evidence.results.data.bytes_per_image,
        main_process_keeps_up=costs.serial_images_per_s >= images_per_s,
    )


def cases(results: Results, gpu: str, model: str | None, gpus: int) -> tuple[WhatIf, ...]:
    """A case for each published rate of a GPU and model, or for a rate in images per second."""
    evidence, model = Evidence(results), (model or results.plan.job.model).lower()
    if given := rates.given_rate(gpu):
        demands = [("accelerator", given, rates.USER_SOURCE)]
    else:
        demands = [
            (f"{row.gpu.upper()} on {model}, {row.label}", row.images_per_s, row.source)
            for row in rates.published(gpu, model, results.plan.job.image_size, "--what-if")
        ]

    def needs(images_per_s: float) -> tuple[Need, ...]:
        found = (need(evidence, c.pipeline, images_per_s, gpus) for c in results.plan.candidates)
        return tuple(sorted(filter(None, found), key=lambda each: each.cores_per_gpu))

    return tuple(
        WhatIf(name=name, gpus=gpus, images_per_s=rate, source=source, needs=needs(rate))
        for name, rate, source in demands
    )
