"""Turn what the user asked for into a plan, with its data ready."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from loadbench import __version__, registry
from loadbench.config import Config
from loadbench.data.webdataset import Fields
from loadbench.data.workload import Origin, Workload
from loadbench.errors import LoadbenchError, unknown
from loadbench.measure.runner import Runner
from loadbench.schema.machine import Machine
from loadbench.schema.plan import Candidate, Job, Plan
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline, Setting
from loadbench.search.computes import Target, check_conflicts, choose_target
from loadbench.search.pipelines import STOCK_BACKEND, Choices, flags, label, stock_pipeline
from loadbench.system import storage
from loadbench.system.cpu import usable_cores
from loadbench.system.host import describe_machine

STOCK_WORKERS = 4
# A cold window must end within one pass, so the subset grows with the cores that read it.
MIN_SAMPLES, SAMPLES_PER_CORE, MAX_SAMPLES = 4096, 1024, 32768
REPEATS, MAX_REPEATS = 3, 8
# The default budget: a base, more for each backend up to a cap, and more for each real ceiling.
BASE_S, BACKEND_S, MAX_BACKENDS_S, CEILING_S, COMPILE_S = 30, 60, 280, 25, 180


@dataclass(frozen=True)
class Prepared:
    results: Results
    """With no records yet."""
    workload: Workload


def prepare(config: Config, sweep: bool, runner: Runner, status: Callable[[str], None]) -> Prepared:
    check_conflicts(config)
    for name in config.get("backend", ()):
        registry.get(name)
    origin = Origin(
        config.get("data", ()), Fields(config.get("image_key"), config.get("label_key")), status
    )
    choices = Choices(config, sweep, origin.formats, origin.own_formats)
    _require_some(choices)
    status("Loading the libraries")
    for pipeline in choices.pipelines:
        runner.start(pipeline)
    devices, models = runner.survey(choices.pipelines[0])
    target = choose_target(config, sweep, devices)
    if target.model not in models:
        raise unknown("model", target.model, models)
    broken: dict[object, str | None] = {}
    for pipeline in list(choices.pipelines):
        if (server := runner.start(pipeline)) not in broken:
            broken[server] = runner.breakage(pipeline)
        if cause := broken[server]:
            choices.drop(
                pipeline, f"it is installed but broken ({cause})", "Reinstall its library."
            )
    _require_some(choices)
    machine = describe_machine(devices.gpu)
    limit = min(max(MIN_SAMPLES, SAMPLES_PER_CORE * usable_cores()), MAX_SAMPLES)
    workload = origin.prepare(
        {pipeline.format for pipeline in choices.pipelines},
        limit=config.get("samples", limit),
        seed=config.get("seed", 0),
        scratch=Path(config["scratch"]) if "scratch" in config else None,
    )
    for pipeline in list(choices.pipelines):
        data = workload.splits[pipeline.format]
        if problem := registry.get(pipeline.backend).problem(data, dict(pipeline.options)):
            choices.drop(pipeline, problem.reason, problem.fix)
    _require_some(choices)
    plan = _plan(config, sweep, choices, target, machine, workload)
    probed = None
    if config.get("data") and (sweep or plan.job.cache == "cold"):
        status("Probing the storage")
        probed = storage.probe(workload.source, plan.job.seed)
    if plan.job.cache == "warm":
        for data in workload.splits.values():
            storage.warm(data)
    results = Results(
        loadbench_version=__version__,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command="sweep" if sweep else "run",
        config=config,
        machine=machine,
        data=workload.info,
        storage=probed,
        plan=plan,
    )
    return Prepared(results, workload)


def _require_some(choices: Choices) -> None:
    if not set(choices.pipelines) - set(choices.reference):
        raise LoadbenchError(f"no backend can run. {' '.join(choices.notes)}")


def _plan(
    config: Config,
    sweep: bool,
    choices: Choices,
    target: Target,
    machine: Machine,
    workload: Workload,
) -> Plan:
    cores, notes = usable_cores(), [*choices.notes, *target.notes]
    too_big = workload.info.size_bytes > machine.memory_bytes
    if too_big and "cache" not in config:
        notes.append("The dataset is larger than RAM, so the trials read it cold.")
    job = Job(
        model=target.model,
        image_size=target.image_size,
        device=target.device,
        emulation=target.emulation,
        loader_only=config.get("loader_only", False),
        seconds=config.get("seconds", 2.0),
        cache=config.get("cache", "cold" if too_big else "warm"),
        seed=config.get("seed", 0),
        timeout_s=config.get("timeout", 120.0),
    )
    candidates = tuple(
        _candidate(each, job, workload, each in choices.reference) for each in choices.pipelines
    )
    stock_workers = min(STOCK_WORKERS, cores)
    workers = config.get("workers", [*range(cores + 1), 2 * cores] if sweep else [stock_workers])
    for name in dict.fromkeys(pipeline.backend for pipeline in choices.pipelines):
        backend = registry.get(name)
        notes += filter(None, [backend.remark(job.device)])
        if "workers" in config and min(workers) < backend.min_workers:
            notes.append(
                f"{name} cannot load without a worker, "
                f"so it ran with {backend.min_workers} in place of {min(workers)}."
            )
    stock = None
    if choices.has_stock and stock_pipeline() in choices.pipelines:
        stock = Setting(
            pipeline=stock_pipeline(),
            workers=stock_workers,
            pin_memory=job.device == "cuda",
            compute=target.stock,
        )
    exhaustive = config.get("exhaustive", False) or not sweep
    fixed = "repeats" in config or config.get("exhaustive")
    repeats = config.get("repeats", REPEATS)
    return Plan(
        job=job,
        candidates=candidates,
        workers=tuple(sorted(workers)),
        pin_memory=tuple(sorted(target.pin_memory, reverse=True)),
        computes=tuple(target.computes),
        stock=stock,
        exhaustive=exhaustive,
        repeats=repeats,
        max_repeats=repeats if fixed else MAX_REPEATS if sweep else 2 * repeats,
        budget_s=config.get(
            "budget", None if exhaustive else _budget_s(job, choices, target, repeats)
        ),
        notes=tuple(dict.fromkeys(notes)),
    )


def _candidate(pipeline: Pipeline, job: Job, workload: Workload, reference: bool) -> Candidate:
    backend = registry.get(pipeline.backend)
    lossy = pipeline.format in workload.info.lossy_formats and backend.reads_data
    caveats = (backend.caveat(dict(pipeline.options)), "re-encoded shards" if lossy else None)
    return Candidate(
        pipeline=pipeline,
        label=label(pipeline),
        flags=flags(pipeline),
        min_workers=backend.min_workers,
        reads_data=backend.reads_data,
        shares_device=backend.computes_on(job.device),
        reference=reference,
        caveat=", ".join(filter(None, caveats)) or None,
    )


def _budget_s(job: Job, choices: Choices, target: Target, repeats: int) -> float:
    backends = {pipeline.backend for pipeline in choices.pipelines} - {STOCK_BACKEND}
    budget_s = BASE_S + min(BACKEND_S * max(len(backends), 1), MAX_BACKENDS_S)
    if not job.emulation and not job.loader_only:
        # Each end-to-end trial also builds, warms and times the model.
        budget_s *= 2
        budget_s += sum(COMPILE_S if compute.compile else CEILING_S for compute in target.computes)
    # Longer windows, more repeats and more cores to sweep over all take longer.
    scale = (
        max(job.seconds / 2, 1) * max(repeats / REPEATS, 1) * max(math.log2(usable_cores()) / 2, 1)
    )
    return round(budget_s * scale)
