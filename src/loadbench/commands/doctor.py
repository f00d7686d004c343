"""Check the machine, the backends and the data, with no training."""

from contextlib import closing

from loadbench.backend import registry
from loadbench.data.source import Notify
from loadbench.data.webdataset import Fields
from loadbench.measure.runner import Runner
from loadbench.planning.pipelines import stock_pipeline, stock_shared_bytes, stock_workers
from loadbench.planning.workload import Origin
from loadbench.report.findings import data_findings, machine_findings
from loadbench.schema.axes import BATCH_SIZE
from loadbench.schema.machine import Finding
from loadbench.settings.config import Config
from loadbench.system.host import describe_machine
from loadbench.util.errors import LoadbenchError

CHECKED_IMAGES = 1024


def examine(config: Config, status: Notify) -> list[Finding]:
    fields, image_size = (
        Fields(config.get("image_key"), config.get("label_key")),
        config.get("image_size", 224),
    )
    origin = (
        Origin(config["data"], fields, status, config.get("split")) if "data" in config else None
    )
    with closing(Runner()) as runner:
        status("Loading the libraries")
        backends = [_state(name, runner) for name in registry.names()]
        machine = describe_machine(runner.survey(stock_pipeline()).gpu)
    workers, batch_size = (
        max(config.get("workers", [stock_workers()])),
        max(config.get("batch_size", [BATCH_SIZE])),
    )
    findings = list(
        machine_findings(machine, workers, stock_shared_bytes(workers, batch_size, image_size))
    )
    if origin:
        limit = config.get("samples", CHECKED_IMAGES)
        info = origin.prepare(origin.own_formats, limit=limit, seed=0, scratch=None).info
        findings += data_findings(info, machine, image_size)
        findings += [
            Finding(topic="data", text=note.rstrip("."))
            for note in (*info.notes, *origin.unread_note)
        ]
    return findings + backends


def _state(name: str, runner: Runner) -> Finding:
    try:
        backend = registry.get(name)
    except LoadbenchError as error:
        return Finding(topic=name, text="broken", fix=str(error))
    if problem := backend.problem(None, registry.resolve_options(name, {})):
        return Finding(topic=name, text=f"missing: {problem.reason}", fix=problem.fix)
    # All are tried from one server, so that torch is imported once.
    if cause := runner.breakage(name, stock_pipeline()):
        return Finding(topic=name, text=f"broken: {cause}", fix="Reinstall its library.")
    return Finding(topic=name, text="ready", fix=" ".join(backend.improvements()))
