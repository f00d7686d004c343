"""Turn what the user asked for into a plan, with its data ready."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from loadbench import __version__
from loadbench.backend import SHUFFLE_SAMPLES, registry
from loadbench.data import storage
from loadbench.measure.runner import Runner
from loadbench.measure.team import Team
from loadbench.planning.computes import Target, check_conflicts, choose_target, current_compute
from loadbench.planning.factory import FactoryOrigin
from loadbench.planning.pipelines import Choices, stock_pipeline, stock_shared_bytes, stock_workers
from loadbench.planning.preparation import Preparation
from loadbench.planning.workload import Workload
from loadbench.report.findings import data_findings, machine_findings
from loadbench.schema.plan import Job, Plan
from loadbench.schema.results import Command, Results
from loadbench.schema.trial import Pipeline, Setting
from loadbench.settings.config import TIMEOUT_S, Config
from loadbench.system.cpu import usable_cores
from loadbench.system.host import describe_machine
from loadbench.util.redact import redacted_config

MIN_SAMPLES, SAMPLES_PER_CORE, MAX_SAMPLES = 4096, 1024, 32768
# A cold trial must end within one pass. Each worker loads two batches that are thrown away, four
# that are stepped on and two that wait in its queue, and a shuffle buffer reads further still.
COLD_BATCHES_PER_WORKER, MAX_COLD_SAMPLES = 8, 131072
REPEATS, MAX_REPEATS = 3, 8
# The default budget: a base, more for each backend up to a cap, and more for each real ceiling.
BASE_S, BACKEND_S, MAX_BACKENDS_S, CEILING_S, COMPILE_S = 30, 60, 280, 25, 180


@dataclass(frozen=True)
class Prepared:
    results: Results
    """With no records yet."""
    workload: Workload


def prepare(
    config: Config,
    command: Command,
    runner: Runner,
    status: Callable[[str], None],
    team: Team | None = None,
) -> Prepared:
    sweep = command == "sweep"
    check_conflicts(config)
    preparation = Preparation(config, sweep, runner, status)
    config = preparation.config
    devices = runner.survey(preparation.choices.pipelines[0], config.get("model"))
    today = {key: value for key, value in config.get("current", {}).items() if key == "batch_size"}
    target = choose_target(today | config, sweep, devices)
    if isinstance(origin := preparation.origin, FactoryOrigin) and origin.data.image_size:
        target.adopt(origin.data.image_size)
    cold = preparation.cache == "cold"
    samples = _subset_size(config, target, cold)
    if team:  # Each rank reads a part of one subset.
        samples = min(sum(team.exchange(samples)), MAX_COLD_SAMPLES if cold else MAX_SAMPLES)
    workload = preparation.load_data(samples)
    machine = describe_machine(devices.gpu)
    plan = _plan(config, sweep, preparation, target, workload)
    probed = None
    if config.get("data") and not (team and team.rank) and (sweep or plan.job.cache != "warm"):
        status("Probing the storage")
        probed = storage.probe(workload.source, plan.job.seed)
    if plan.job.cache == "warm":
        for data in workload.splits.values():
            storage.warm(data)
    start = plan.baseline or next(plan.grid())
    shared_bytes = stock_shared_bytes(start.workers, start.compute.batch_size, target.image_size)
    findings = machine_findings(machine, start.workers, shared_bytes)
    results = Results(
        loadbench_version=__version__,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command=command,
        config=redacted_config(config),
        machine=machine,
        data=workload.info,
        storage=probed,
        findings=(
            *findings,
            *preparation.findings,
            *(
                data_findings(workload.info, machine, target.image_size)
                if config.get("data")
                else ()
            ),
        ),
        plan=plan,
    )
    return Prepared(results, workload)


def _subset_size(config: Config, target: Target, cold: bool) -> int:
    cores = usable_cores()
    samples = min(max(MIN_SAMPLES, SAMPLES_PER_CORE * cores), MAX_SAMPLES)
    if not cold:
        return samples
    batches = COLD_BATCHES_PER_WORKER * max(config.get("workers", [2 * cores])) + 1
    one_pass = (
        batches * max(compute.batch_size for compute in target.computes) + 2 * SHUFFLE_SAMPLES
    )
    return int(min(max(samples, one_pass), MAX_COLD_SAMPLES))


def _plan(
    config: Config, sweep: bool, preparation: Preparation, target: Target, workload: Workload
) -> Plan:
    choices, cores = preparation.choices, usable_cores()
    notes = [*choices.notes, *target.notes]
    job = Job(
        model=target.model,
        image_size=target.image_size,
        augment=config.get("augment", "basic"),
        device=target.device,
        emulation=target.emulation,
        loader_only=config.get("loader_only", False),
        seconds=config.get("seconds", 2.0),
        cache=preparation.cache,
        seed=config.get("seed", 0),
        timeout_s=config.get("timeout", TIMEOUT_S),
    )
    candidates = tuple(preparation.candidate(p, workload, job.device) for p in choices.pipelines)
    workers = config.get("workers", [*range(cores + 1), 2 * cores] if sweep else [stock_workers()])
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
            workers=stock_workers(),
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
        current=_current(config["current"], choices.current, target) if choices.current else None,
        exhaustive=exhaustive,
        repeats=repeats,
        max_repeats=repeats if fixed else MAX_REPEATS if sweep else 2 * repeats,
        budget_s=config.get(
            "budget", None if exhaustive else _budget_s(job, choices, target, repeats)
        ),
        notes=tuple(dict.fromkeys(notes)),
    )


def _current(given: Config, pipeline: Pipeline, target: Target) -> Setting:
    workers = max(
        given.get("workers", [stock_workers()])[0], registry.get(pipeline.backend).min_workers
    )
    pinned = target.device == "cuda" and given.get("pin_memory", [True])[0]
    return Setting(
        pipeline=pipeline,
        workers=workers,
        pin_memory=pinned,
        compute=current_compute(given, target),
    )


def _budget_s(job: Job, choices: Choices, target: Target, repeats: int) -> float:
    backends = {pipeline.backend for pipeline in choices.pipelines} - {registry.STOCK_BACKEND}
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
