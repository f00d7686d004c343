"""Prepare the data once, and examine each backend in a process of its own."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from loadbench.data.splits import ImageFiles
from loadbench.measure import faults
from loadbench.measure.runner import Runner
from loadbench.planning.preparation import Preparation
from loadbench.planning.workload import Workload
from loadbench.schema.data import Format
from loadbench.schema.trial import Pipeline
from loadbench.settings.config import Config
from loadbench.system.cpu import usable_cores
from loadbench.verify.findings import Finding, Verification
from loadbench.verify.probe import write_probe
from loadbench.verify.reference import originals, unpacked

SAMPLES = 1024
TIMEOUT_S = 120


def verify(config: Config, status: Callable[[str], None]) -> Verification:
    config = {"normalize": ["device"]} | config
    with closing(Runner()) as runner, tempfile.TemporaryDirectory() as scratch:
        preparation = Preparation(config, True, runner, status, timing=False)
        workload = preparation.load_data(SAMPLES)
        probes = write_probe(Path(scratch, "probe"))
        references = {
            form: _reference(workload, preparation.origin.split, form, Path(scratch, form))
            for form in workload.splits
        }
        findings = []
        for pipeline in preparation.choices.asked_for():
            known = preparation.candidate(pipeline, workload)
            status(f"Checking {known.label}")
            inputs = {
                "data": workload.splits[pipeline.format],
                "reference": references[pipeline.format],
                "probe": probes[pipeline.format],
                "image_size": config.get("image_size", 224),
                "workers": min(usable_cores(), 4),
                "seed": config.get("seed", 0),
            }
            outcome = runner.start(pipeline).call(partial(_examine, pipeline, inputs), TIMEOUT_S)
            if outcome.ok:
                mismatches = tuple(outcome.value.mismatches(bool(known.caveat)))
            else:
                mismatches = (faults.diagnose(outcome, TIMEOUT_S)[1].cause,)
            findings.append(
                Finding(
                    label=known.label,
                    backend=pipeline.backend,
                    caveat=known.caveat,
                    figures=outcome.value,
                    mismatches=mismatches,
                )
            )
    odd = [
        f"Left out of every backend: {path} ({cause})."
        for path, cause in workload.odd_files.items()
    ]
    return Verification(
        ok=not any(finding.mismatches for finding in findings),
        backends=tuple(findings),
        notes=(
            *preparation.origin.unread_note,
            *workload.info.notes,
            *odd,
            *preparation.choices.notes,
        ),
    )


def _reference(workload: Workload, split: str, form: Format, scratch: Path) -> ImageFiles:
    data, folder = workload.splits[form], workload.splits.get("folder")
    if isinstance(data, ImageFiles):
        return data
    if isinstance(folder, ImageFiles) and form not in workload.info.sources:
        return folder
    source = workload.source
    return (originals(data, source, split) if isinstance(source, ImageFiles) else None) or unpacked(
        data, scratch
    )


def _examine(pipeline: Pipeline, inputs: dict[str, Any]) -> object:
    from loadbench.verify.checks import Inputs, examine

    return examine(pipeline, Inputs(**inputs))
