"""Reasons to doubt the figures."""

from collections.abc import Iterator, Sequence
from statistics import median

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.scaling import layout_warnings
from loadbench.analysis.stats import outliers
from loadbench.analysis.verdict import THROTTLED_SHARE, too_large
from loadbench.backend.recipe import SHUFFLE_SAMPLES
from loadbench.schema.cluster import RankShare
from loadbench.util.formatting import count, figure, size

# A standard deviation between identical trials that hides differences which users care about.
NOISY_SPREAD = 0.05
# The share of the usable cores that other programs can take before it shows in the figures.
OTHER_LOAD_SHARE = 0.1
# Healthy GPUs of one kind differ by a few percent.
SLOW_DEVICE = 1.15

_NOT_COLD = {
    "not-evicted": "The kernel counted few bytes from storage in {}: eviction does not work on "
    "this file system, so treat those figures as warm.",
    "too-little-data": "The data ran out before a cold window could end in {}, so those figures "
    "are partly warm. Raise --samples, or give more data.",
}


def warnings(evidence: Evidence) -> Iterator[str]:
    results, job = evidence.results, evidence.job
    machine, data = results.machine, results.data
    measurements = [r.measurement for r in results.records if r.measurement and r.measurement.usage]
    usages = [m.usage for m in measurements if m.usage]
    if not results.finished:
        yield "The run was interrupted. `loadbench sweep --resume` goes on with a sweep."
    yield from layout_warnings(results.members)
    if names := untried(evidence):
        yield (
            f"Time ran out before these were tried: {'; '.join(names)}. "
            "Resume with a longer --budget."
        )
    if (spread := evidence.spread()) and spread > NOISY_SPREAD:
        remedy = "a longer --budget" if results.command == "sweep" else "more --repeats"
        yield (
            f"This machine is noisy: identical trials spread by ±{spread:.0%}. "
            f"The intervals allow for that, and {remedy} narrows them."
        )
    other = median([(u.other_cpu_s or 0) / u.seconds for u in usages] or [0])
    if other - (machine.cpus - machine.cores) > OTHER_LOAD_SHARE * machine.cores:
        yield f"Other programs used {figure(other, 2)} of the {machine.cpus} cores meanwhile."
    if held := sum((u.throttled_s or 0) > THROTTLED_SHARE * u.seconds for u in usages):
        yield (
            f"The CPU quota of {machine.cpu_quota or machine.cores:g} cores throttled "
            f"{count(held, 'trial')}. Raise the limit, or use fewer workers."
        )
    for state, text in _NOT_COLD.items():
        if trials := sum(m.cache == state for m in measurements):
            yield text.format(count(trials, "trial"))
    if job.cache == "warm" and data.size_bytes > machine.memory_bytes:
        yield (
            f"The subset fits in RAM and the dataset ({size(data.size_bytes)}) does not, so "
            "these warm figures will not hold. Use --cache cold."
        )
    if job.cache == "remote" and data.measured_samples < SHUFFLE_SAMPLES * max(
        len(results.members), 1
    ):
        yield (
            "The data does not fill a shuffle buffer, so a loader may fetch a sample once and "
            "use it several times. Give more data, or raise --samples."
        )
    slow = [_slow_device(m.ranks) for m in measurements if m.ranks]
    for rank in {each for each in slow if each is not None and 2 * slow.count(each) > len(slow)}:
        yield (
            f"Rank {rank}'s own step is slower than the others', and sets the ceiling. "
            "Check its device."
        )
    for setting in evidence.measured_settings():
        rates = [rate for record in evidence.records(setting) if (rate := record.images_per_s)]
        if odd := outliers(rates):
            yield (
                f"{evidence.plan.candidate(setting.pipeline).label} with "
                f"{count(setting.workers, 'worker')} had an outlier, kept: {figure(odd[0])} "
                f"images/s against a median of {figure(median(rates))}."
            )


def _slow_device(ranks: Sequence[RankShare]) -> int | None:
    *rest, last = sorted(ranks, key=lambda share: share.step_s or 0)
    return (
        last.rank
        if (last.step_s or 0) > SLOW_DEVICE * median(s.step_s or 0 for s in rest)
        else None
    )


def untried(evidence: Evidence) -> list[str]:
    """The pipelines and ceilings that have no trial at all, and the finalists if none ran."""
    plan, trials = evidence.plan, [record.trial for record in evidence.results.records]
    loaded = {trial.setting.pipeline for trial in trials if trial.kind != "ceiling"}
    names = [each.label for each in plan.candidates if each.pipeline not in loaded]
    if not plan.job.emulation:
        seen = {trial.setting.compute for trial in trials}
        names += [
            c.label(batch=True)
            for c in plan.computes
            if c not in seen and not too_large(evidence, c)
        ]
    if not any(trial.kind == evidence.final_kind for trial in trials):
        names.append("any setting end to end")
    return names


def notes(evidence: Evidence) -> Iterator[str]:
    results = evidence.results
    data = results.data
    if data.left_out:
        causes = ", ".join(f"{number:,} {cause}" for cause, number in data.left_out.items())
        yield f"Left out of every backend alike: {causes}."
    yield from data.notes
    yield from results.plan.notes
    if evidence.job.cache == "cold" and data.convert_s_per_image:
        yield f"Cold trials read the copy in {data.location}, not the source's own storage."
    if evidence.job.cache == "remote":
        yield "Trials fetch the same shards again and again, which a server's cache may flatter."
    if evidence.job.emulation and results.members:
        yield "Gradients went through gloo, which does not predict NCCL over RDMA or NVLink."
    if evidence.job.emulation:
        yield (
            "Emulation cannot show pin_memory, the copy to the GPU, GPU decoding, or the core "
            "that a real training loop spends launching kernels."
        )
