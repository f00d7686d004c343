"""The answer to `--what-if`: the machine that would feed the user's GPUs."""

from collections.abc import Iterator

from loadbench.report.blocks import Block, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.util.formatting import figure, size


def what_if(advice: Advice) -> Iterator[Block]:
    """Say what each loader would need to feed the GPUs that `--what-if` names."""
    for case in advice.what_if:
        needs = "these cores"
        if case.needs:
            needs += f", and {size(case.needs[0].storage_bytes_per_s)}/s from storage"
        yield Paragraph(
            f"Predicted for {case.gpus} × {case.name}, each at {figure(case.images_per_s)} "
            f"images/s ({case.source}): {needs}."
        )
        rows = []
        for need in case.needs:
            cores_per_gpu = figure(need.cores_per_gpu, 2)
            total_cores = figure(need.cores_per_gpu * case.gpus, 2)
            main_process = "keeps up" if need.main_process_keeps_up else "too slow"
            rows.append([need.label, cores_per_gpu, total_cores, main_process])
        yield Table(["Loader", "cores per GPU", "cores in all", "main process"], rows)
