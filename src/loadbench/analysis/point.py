"""Everything that a report says about one setting."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

from pydantic import Field

from loadbench.analysis import verdict as verdicts
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.stats import Basis, Estimate
from loadbench.schema.axes import Amp, Compute, Value
from loadbench.schema.base import Frozen
from loadbench.schema.cluster import RankShare
from loadbench.schema.data import Format
from loadbench.schema.record import Measurement
from loadbench.schema.trial import Normalize, Pipeline, Setting

# A rank that waits for data this much longer than the others, as a share of the time, stands out.
STRAGGLER_SHARE = 0.1

_CARRIED = [
    "data",
    "factory",
    "augment",
    "model",
    "image_size",
    "device",
    "emulate",
    "loader_only",
    "cache",
]
_CARRIED += ["scratch", "image_key", "label_key"]


class Resources(Frozen):
    """Medians over the setting's trials. None where this system has no such counter."""

    cores_used: float | None = None
    pss_bytes: float | None = None
    shared_bytes: float | None = None
    read_bytes_per_s: float | None = None
    throttled_share: float | None = None
    first_batch_s: float | None = None
    epoch_start_s: float | None = None
    copy_s: float | None = None
    launch_s: float | None = None
    gpu_utilization: float | None = None
    gpu_memory_bytes: float | None = None


class Point(Frozen):
    label: str
    backend: str
    format: Format
    normalize: Normalize
    options: dict[str, Value]
    workers: int
    pin_memory: bool
    batch_size: int
    amp: Amp
    channels_last: bool
    compile: bool
    images_per_s: float
    interval: tuple[float, float]
    basis: Basis
    trials: int
    predicted_images_per_s: float | None
    """What the search expected before it ran this setting end to end."""
    ceiling_images_per_s: float | None
    ceiling_share: Estimate | None
    verdict: verdicts.Verdict | None
    limit: verdicts.Limit | None
    caveat: str | None
    epoch_s: float
    """Predicted from the rate and the size of the whole dataset."""
    losses: dict[str, float]
    step_s: dict[str, float]
    ranks: tuple[RankShare, ...]
    straggler: int | None
    """The rank whose loader holds up the others."""
    resources: Resources
    details: dict[str, str]
    code: str = Field(exclude=True)
    config: dict[str, Any]
    """The config with which `loadbench run` measures this setting again."""

    @property
    def rate(self) -> Estimate:
        return Estimate(self.images_per_s, *self.interval, self.basis, self.trials)

    @property
    def setting(self) -> Setting:
        options = tuple(self.options.items())
        return Setting(
            pipeline=Pipeline(
                backend=self.backend, format=self.format, normalize=self.normalize, options=options
            ),
            workers=self.workers,
            pin_memory=self.pin_memory,
            compute=Compute(
                batch_size=self.batch_size,
                amp=self.amp,
                channels_last=self.channels_last,
                compile=self.compile,
            ),
        )


def assess(
    evidence: Evidence, setting: Setting | None, before: Evidence | None = None
) -> Point | None:
    """`before` is the evidence without the end-to-end trials, for the prediction."""
    if not setting or not (rate := evidence.throughput(setting)):
        return None
    records = evidence.records(setting) or evidence.records(
        setting.but(compute=evidence.plan.computes[0]), "supply"
    )
    own = [r.measurement for r in evidence.records(setting) if r.measurement]
    steps = [m.steps for m in own if m.steps]
    usages = [m.usage for m in own if m.usage]
    candidate, ceiling = (
        evidence.plan.candidate(setting.pipeline),
        evidence.ceiling(setting.compute),
    )
    verdict = verdicts.verdict(evidence, setting)
    predicted = (
        before.predicted(setting) if before and own and not evidence.job.loader_only else None
    )
    described = records[0].measurement if records else None
    return Point(
        label=candidate.label,
        **setting.flat(),
        images_per_s=rate.value,
        interval=(rate.low, rate.high),
        basis=rate.basis,
        trials=rate.trials,
        predicted_images_per_s=predicted.value if predicted else None,
        ceiling_images_per_s=ceiling.value if ceiling else None,
        ceiling_share=evidence.share(setting),
        verdict=verdict,
        limit=verdicts.limit(evidence, setting) if verdict in ("input-bound", None) else None,
        caveat=candidate.caveat,
        epoch_s=evidence.results.data.samples
        / (rate.value * max(len(evidence.results.members), 1)),
        losses=verdicts.losses(evidence, setting),
        step_s={
            phase: fmean(each.share(phase) * each.mean_s for each in steps)
            for phase in (steps[0].phases_s if steps else ())
        },
        ranks=(ranks := _rank_shares(own)),
        straggler=_straggler(ranks),
        resources=Resources(
            cores_used=_median(u.cores for u in usages),
            pss_bytes=_median(m.pss_bytes for m in own),
            shared_bytes=_median(m.shared_bytes for m in own),
            read_bytes_per_s=_median(
                u.read_bytes / u.seconds for u in usages if u.read_bytes is not None
            ),
            throttled_share=_median(
                u.throttled_s / u.seconds for u in usages if u.throttled_s is not None
            ),
            first_batch_s=_median(m.first_batch_s for m in own),
            epoch_start_s=_median(m.epoch_start_s for m in own),
            copy_s=_median(s.copy_s for s in steps),
            launch_s=_median(s.launch_s for s in steps),
            gpu_utilization=_median(u.gpu_utilization for u in usages),
            gpu_memory_bytes=_median(u.gpu_memory_bytes for u in usages),
        ),
        details=described.details if described else {},
        code=described.code if described else "",
        config=_config(evidence, setting),
    )


def _rank_shares(measurements: Sequence[Measurement]) -> tuple[RankShare, ...]:
    return tuple(
        RankShare(
            rank=own[0].rank,
            step_s=_median(s.step_s for s in own),
            data_wait=fmean(s.data_wait for s in own),
            others_wait=fmean(s.others_wait for s in own),
        )
        for own in zip(*(m.ranks for m in measurements), strict=True)
    )


def _straggler(ranks: Sequence[RankShare]) -> int | None:
    if not ranks:
        return None
    *rest, last = sorted(ranks, key=lambda share: share.data_wait)
    return (
        last.rank if last.data_wait - median(s.data_wait for s in rest) > STRAGGLER_SHARE else None
    )


def _config(evidence: Evidence, setting: Setting) -> dict[str, Any]:
    asked, job = evidence.results.config, evidence.job
    config = {key: asked[key] for key in _CARRIED if key in asked}
    config |= {} if "factory" in asked else {"backend": [setting.pipeline.backend]}
    config["workers"] = [setting.workers]
    config |= {key: [v] for key, v in vars(setting.compute).items() if v not in (False, "off")}
    if "batch_size" not in asked | asked.get("current", {}):
        del config["batch_size"]
    if job.device == "cuda":
        config["pin_memory"] = [setting.pin_memory]
    return config | evidence.plan.candidate(setting.pipeline).flags


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
