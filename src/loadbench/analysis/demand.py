"""Predict what a pipeline needs in order to feed a given demand."""

from loadbench.analysis.evidence import Evidence
from loadbench.schema.base import Frozen
from loadbench.schema.trial import Pipeline


class Need(Frozen):
    """What one pipeline is predicted to need."""

    label: str
    cores_per_gpu: float
    """For the loader alone. The training loop needs one more."""
    storage_bytes_per_s: float
    """For all the GPUs together, when the data is not cached."""
    main_process_keeps_up: bool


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
