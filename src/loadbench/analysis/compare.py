"""What differs between two runs: in speed, in the phase that holds it, and in the environment."""

from collections.abc import Iterator
from typing import Literal

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.point import assess
from loadbench.analysis.stats import TIE, Estimate
from loadbench.analysis.surroundings import Change, changes
from loadbench.schema.base import Frozen
from loadbench.schema.results import Results
from loadbench.schema.trial import Setting
from loadbench.util.formatting import count


class Difference(Frozen):
    what: str
    headline: bool
    """Whether it is the runs' own answer, the baseline or the best, and not a supporting trial."""
    a: Estimate
    b: Estimate
    ratio: Estimate
    """B over A."""
    outcome: Literal["faster", "slower", "within noise"]
    phase: str | None = None
    """The part of a step that changed the most, in the direction of the whole."""
    phase_s_per_image: float | None = None


class Comparison(Frozen):
    report_version: Literal[1] = 1
    emulated: bool
    differences: tuple[Difference, ...]
    environment: tuple[Change, ...]
    """The likeliest explanation first."""
    failures: tuple[str, ...]
    """What ran in A and only failed in B."""
    warnings: tuple[str, ...]
    """Why the runs are not comparable."""

    def slower_by(self, share: float) -> list[Difference]:
        headlines = (each for each in self.differences if each.headline)
        return [d for d in headlines if d.outcome == "slower" and d.ratio.value < 1 - share]


def compare(first: Results, second: Results) -> Comparison:
    a, b = Evidence(first), Evidence(second)
    found = [*_settings(a, b), *_supplies(a, b), *_ceilings(a, b)]
    phase = next((each.phase for each in found if each.phase), None)
    return Comparison(
        emulated=bool(a.job.emulation or b.job.emulation),
        differences=tuple(found),
        environment=tuple(changes(a, b, in_loader=phase in (None, "wait"))),
        failures=tuple(dict.fromkeys(_failures(a, b))),
        warnings=tuple(_incomparable(first, second)),
    )


def _difference(what: str, a: Estimate, b: Estimate, headline: bool = False) -> Difference:
    ratio = b.over(a)
    outcome = "faster" if ratio.is_gain else "slower" if ratio.high < 1 / TIE else "within noise"
    return Difference(what=what, headline=headline, a=a, b=b, ratio=ratio, outcome=outcome)  # type: ignore[arg-type]


def _name(evidence: Evidence, setting: Setting) -> str:
    return f"{evidence.plan.candidate(setting.pipeline).label}, {count(setting.workers, 'worker')}"


def _settings(a: Evidence, b: Evidence) -> Iterator[Difference]:
    """The baselines and the bests, though their settings may differ, then every shared setting."""
    roles = {
        (a.plan.baseline, b.plan.baseline): "baseline",
        (choice.best(a), choice.best(b)): "best",
    }
    shared = [(each, each) for each in a.measured_settings() if b.records(each)]
    for ours, theirs in dict.fromkeys([*roles, *shared]):
        before, after = assess(a, ours), assess(b, theirs)
        if not (ours and theirs and before and after):
            continue
        role = roles.get((ours, theirs))
        what = (
            f"{_name(a, ours)}, "
            f"{ours.compute.label(batch=len({s.compute.batch_size for s, _ in shared}) > 1)}"
        )
        if ours != theirs:
            what = f"{role}: {_name(a, ours)} / {_name(b, theirs)}"
        found = _difference(what, before.rate, after.rate, headline=bool(role))
        sign = {"slower": 1, "faster": -1, "within noise": 0}[found.outcome]
        growth = {
            phase: after.step_s[phase] / after.batch_size - seconds / before.batch_size
            for phase, seconds in before.step_s.items()
            if sign and phase in after.step_s
        }
        phase = max(growth, key=lambda name: sign * growth[name], default=None)
        yield found.model_copy(
            update={"phase": phase, "phase_s_per_image": growth.get(phase or "")}
        )


def _supplies(a: Evidence, b: Evidence) -> Iterator[Difference]:
    if a.job.loader_only and b.job.loader_only:
        return  # Those are the settings themselves.
    trials = (record.trial for record in a.results.records if record.trial.kind == "supply")
    for setting in dict.fromkeys(trial.setting for trial in trials):
        before, after = (
            e.supply_model(setting.pipeline, setting.compute.batch_size).measured.get(
                setting.workers
            )
            for e in (a, b)
        )
        if before and after:
            yield _difference(f"supply of {_name(a, setting)}", before, after)


def _ceilings(a: Evidence, b: Evidence) -> Iterator[Difference]:
    for compute in () if a.job.emulation or b.job.emulation else a.plan.computes:
        if (before := a.ceiling(compute)) and (after := b.ceiling(compute)):
            yield _difference(f"ceiling at {compute.label(batch=True)}", before, after)


def _failures(a: Evidence, b: Evidence) -> Iterator[str]:
    for record in b.results.records:
        kind, setting = record.trial.kind, record.trial.setting
        ran = a.records(setting, kind) or (setting == b.plan.baseline and a.measured_settings())
        if record.failure and ran and not b.records(setting, kind):
            yield f"{_name(b, setting)} fails in B: {record.failure.cause}."


def _incomparable(a: Results, b: Results) -> Iterator[str]:
    def behind(results: Results) -> str:
        job = results.plan.job
        if job.loader_only:
            return "no model"
        return f"an emulated {job.emulation.name}" if job.emulation else f"a real {job.model}"

    if a.data.fingerprint != b.data.fingerprint:
        yield "The runs read different samples. Use the same DATA, --samples and --seed."
    if len(a.members) != len(b.members):
        yield f"A has {count(len(a.members) or 1, 'rank')}, and B has {len(b.members) or 1}."
    if behind(a) != behind(b):
        yield f"A has {behind(a)}, and B has {behind(b)}."
    elif (
        (one := a.plan.job.emulation)
        and (other := b.plan.job.emulation)
        and any(other.rate(r.compute) not in (None, r) for r in one.rates)
    ):
        yield "The emulated rates differ."
    for key in (
        "image_size",
        "augment",
        *(["model"] if a.plan.job.emulation and b.plan.job.emulation else []),
    ):
        if (before := getattr(a.plan.job, key)) != (after := getattr(b.plan.job, key)):
            yield f"A has {key} {before}, and B has {after}."
