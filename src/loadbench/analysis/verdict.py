"""What limits a setting, and the fewest workers at which the loader no longer does."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.stats import Basis, Estimate
from loadbench.schema.axes import Compute
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE
from loadbench.schema.trial import Pipeline, Setting

Verdict = Literal[
    "compute-bound", "input-bound", "transfer-bound", "communication-bound", "borderline"
]
Limit = Literal[
    "cpu", "workers", "main-process", "storage", "latency", "bandwidth", "waiting", "contention"
]

# A core, a worker or a link that is busy for this share of the time has nothing more to give.
BUSY_SHARE = 0.8
# A quota that holds the trial back for this share of its time is the limit, idle cores or not.
THROTTLED_SHARE = 0.05
# Reading this share of the images' bytes from storage means that they were not cached.
UNCACHED_SHARE = 0.25


def losses(evidence: Evidence, setting: Setting) -> dict[str, float]:
    """The shares of time lost to waiting, the copy, the network, and the loader's contention."""
    records = evidence.records(setting, "train")
    steps = [r.measurement.steps for r in records if r.measurement and r.measurement.steps]
    if not steps:
        return {}
    lost = {phase: fmean(each.share(phase) for each in steps) for phase in ("wait", "transfer")}
    slowed = fmean(busy * (1 - speed) for busy, speed in map(evidence.busy_share, records))
    exchanges = [r.measurement.exchange_s or 0 for r in records if r.measurement]
    network = min(fmean(exchanges) / fmean(each.mean_s for each in steps), slowed)
    return lost | {"communication": network, "contention": slowed - network}


def verdict(evidence: Evidence, setting: Setting) -> Verdict | None:
    if not (share := evidence.share(setting)):
        return None
    if share.low >= COMPUTE_BOUND_SHARE:
        return "compute-bound"
    if share.high >= COMPUTE_BOUND_SHARE:
        return "borderline"
    if not (lost := losses(evidence, setting)):
        return "input-bound"
    causes: dict[Verdict, float] = {
        "input-bound": lost["wait"] + lost["contention"],
        "transfer-bound": lost["transfer"],
        "communication-bound": lost["communication"],
    }
    return max(causes, key=causes.__getitem__)


def limit(evidence: Evidence, setting: Setting) -> Limit | None:
    """What holds the loader back, judged from where its time went."""
    records = evidence.records(setting) or evidence.records(setting, "supply")
    usages = [r.measurement.usage for r in records if r.measurement and r.measurement.usage]
    if not usages:
        return None
    if (lost := losses(evidence, setting)) and lost["contention"] > lost["wait"]:
        return "contention"

    def per_s(name: str) -> float:
        return fmean((getattr(usage, name) or 0) / usage.seconds for usage in usages)

    results, used = evidence.results, per_s("cpu_s")
    machine = results.machine
    all_busy = (
        used >= BUSY_SHARE * machine.cores
        or used + per_s("other_cpu_s") >= (1 + BUSY_SHARE) / 2 * machine.cpus
    )
    if all_busy or per_s("throttled_s") > THROTTLED_SHARE:
        return "cpu"
    # Beside a real model, the main thread is busy with that model whatever the loader does.
    model_runs = records[0].trial.kind == "train" and not evidence.job.emulation
    main = per_s("main_thread_cpu_s")
    if main >= BUSY_SHARE and not (model_runs and setting.workers):
        return "main-process"
    if setting.workers and used - main >= BUSY_SHARE * setting.workers:
        return "workers"
    if results.storage and evidence.job.cache == "remote":
        # Rank 0 probed the link that its node's ranks share.
        fetched = results.local_ranks * per_s("images") * results.data.bytes_per_image
        full = fetched >= BUSY_SHARE * results.storage.sequential_bytes_per_s
        return "bandwidth" if full else "latency"
    if per_s("read_bytes") > UNCACHED_SHARE * per_s("images") * results.data.bytes_per_image:
        return "storage"
    return "main-process" if main >= BUSY_SHARE else "waiting"


@dataclass(frozen=True)
class Knee:
    """The fewest workers that reach 95% of the ceiling; with no model, of the best supply."""

    workers: int | None
    """The best guess. None if no count seems to reach it."""
    low: int | None
    """The fewest that might. None if every count surely falls short."""
    high: int | None
    """The fewest that surely do. None if no count surely does."""
    basis: Basis
    unsure: tuple[int, ...]
    fed_at: int | None
    """The fewest whose supply alone surely suffices. With no knee, contention takes the rest."""


def knee(evidence: Evidence, pipeline: Pipeline, compute: Compute) -> Knee | None:
    shares = _shares(evidence, pipeline, compute)
    if not shares or compute not in usable_computes(evidence, pipeline):
        return None

    def first(end: str) -> int | None:
        return next((w for w, s in shares.items() if getattr(s, end) >= COMPUTE_BOUND_SHARE), None)

    guess, low, high = first("value"), first("high"), first("low")
    unsure = tuple(
        workers
        for workers, share in shares.items()
        if share.high >= COMPUTE_BOUND_SHARE and (high is None or workers < high)
    )
    deciding = shares[guess] if guess is not None else max(shares.values(), key=lambda s: s.value)
    ceiling = evidence.ceiling(compute)
    supplies = ((w, evidence.supply(evidence.plan.setting(pipeline, w, compute))) for w in shares)
    fed_at = next((w for w, s in supplies if w and s and ceiling and s.low >= ceiling.high), None)
    return Knee(guess, low, high, deciding.basis, unsure, fed_at)


def _shares(evidence: Evidence, pipeline: Pipeline, compute: Compute) -> dict[int, Estimate]:
    plan = evidence.plan
    settings = {w: plan.setting(pipeline, w, compute) for w in usable_workers(evidence, pipeline)}
    if not evidence.job.loader_only:
        return {w: share for w, each in settings.items() if (share := evidence.share(each))}
    rates = {w: rate for w, each in settings.items() if (rate := evidence.throughput(each))}
    top = max(rates, key=lambda w: (rates[w].trials > 0, rates[w].value), default=0)
    return {w: gain for w in rates if (gain := evidence.gain(settings[w], settings[top]))}


def usable_workers(evidence: Evidence, pipeline: Pipeline) -> list[int]:
    """The grid's counts, without those that failed and those that would need still more memory."""
    counts = evidence.plan.workers_of(pipeline)
    own = [r for r in evidence.results.records if r.trial.setting.pipeline == pipeline]
    # Any other failure of an end-to-end trial may be the model's.
    own = [
        r
        for r in own
        if r.trial.kind == "supply" or (r.trial.kind == "train" and (r.ran_short or not r.failure))
    ]
    working = {record.trial.setting.workers for record in own if record.status == "ok"}
    for record in own:
        if (workers := record.trial.setting.workers) not in working:
            counts = [w for w in counts if w < workers or (w > workers and not record.ran_short)]
    return counts


def usable_computes(evidence: Evidence, pipeline: Pipeline) -> list[Compute]:
    """The grid's compute settings, without those that failed with this pipeline and never ran."""
    own = [
        r
        for r in evidence.results.records
        if r.trial.kind == "train" and r.trial.setting.pipeline == pipeline
    ]
    working = {record.trial.setting.compute for record in own if not record.failure}
    failed = {
        record.trial.setting.compute for record in own if record.failure and not record.ran_short
    }
    return [compute for compute in evidence.plan.computes if compute not in failed - working]


def too_large(evidence: Evidence, compute: Compute) -> bool:
    """Whether the same settings have already run out of memory at a batch no larger."""
    return any(
        record.status in ("gpu-memory", "host-memory")
        and record.trial.kind == "ceiling"
        and (failed := record.trial.setting.compute).batch_size <= compute.batch_size
        and replace(failed, batch_size=compute.batch_size) == compute
        for record in evidence.results.records
    )
