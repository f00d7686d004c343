"""Pick the best setting, and find the steps that lead to it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from loadbench.analysis.evidence import Evidence
from loadbench.schema.trial import Setting

# What a change costs to adopt, where that is more than editing one argument.
EFFORT = {"backend": 2, "format": 2, "compile": 2, "batch_size": 2}

Filter = Callable[[Setting], bool]


def changes(before: Setting, after: Setting) -> dict[str, Any]:
    """The values that differ, with a backend's knobs beside the other settings."""
    old, new = (each.flat() for each in (before, after))
    knobs, old_knobs = new.pop("options"), old.pop("options")
    found = {key: value for key, value in new.items() if old[key] != value}
    return found | {
        key: v for key, v in knobs.items() if "backend" not in found and old_knobs.get(key) != v
    }


def cost(evidence: Evidence, setting: Setting) -> tuple[bool, int, int]:
    """Sorts cheaper and simpler settings first."""
    plan = evidence.plan
    start = plan.baseline or plan.setting(plan.candidates[0].pipeline, setting.workers)
    effort = sum(EFFORT.get(key, 1) for key in changes(start, setting))
    return bool(plan.candidate(setting.pipeline).caveat), effort, setting.workers


def rate(evidence: Evidence, setting: Setting) -> float:
    estimate = evidence.throughput(setting)
    return estimate.value if estimate else 0.0


def contenders(evidence: Evidence, among: Filter = lambda setting: True) -> list[Setting]:
    """The grid's best-confirmed settings, the fastest first; predicted ones if none was run."""
    plan = evidence.plan
    real = any(candidate.reads_data for candidate in plan.candidates)

    def eligible(settings: Iterable[Setting]) -> list[Setting]:
        return [
            setting
            for setting in settings
            if among(setting)
            and plan.holds(setting)
            and plan.candidate(setting.pipeline).reads_data == real
        ]

    found = eligible(evidence.measured_settings())
    if found:
        # A setting tried once has so wide an interval that it would tie with anything.
        needed = min(max(len(evidence.records(each)) for each in found), 2)
        found = [each for each in found if len(evidence.records(each)) >= needed]
    else:
        records = evidence.results.records
        failed = {
            r.trial.setting.pipeline for r in records if r.failure and r.trial.kind == "train"
        }
        supplied = [r.trial.setting for r in records if r.trial.kind == "supply" and not r.failure]
        settings = (s.but(compute=c) for s in dict.fromkeys(supplied) for c in plan.computes)
        found = [s for s in eligible(settings) if s.pipeline not in failed and rate(evidence, s)]
    return sorted(found, key=lambda setting: -rate(evidence, setting))


def best(evidence: Evidence, among: Filter = lambda setting: True) -> Setting | None:
    """The cheapest of the settings that the fastest does not surely beat."""
    found = contenders(evidence, among)
    start = evidence.plan.baseline
    if found and start and among(start) and evidence.plan.holds(start) and rate(evidence, start):
        found.append(start)
    tied = [setting for setting in found if not beats(evidence, found[0], setting)]
    return min(tied, key=lambda setting: cost(evidence, setting), default=None)


def beats(evidence: Evidence, one: Setting, other: Setting) -> bool:
    if gain := evidence.gain(one, other):
        return gain.is_gain
    # Ceilings from different sources give no gain to quote, but still say which feeds more.
    ours, theirs = evidence.throughput(one), evidence.throughput(other)
    return bool(ours and theirs and ours.over(theirs).is_gain)


def path(evidence: Evidence, start: Setting, goal: Setting) -> list[Setting]:
    """The settings after each step from `start` to `goal`, taking the largest gain each time."""
    steps, here = [], start
    while here != goal:
        options = [s for s in _moves(evidence, here, goal) if s != here and rate(evidence, s)]
        # A step that cannot be given a number goes last, so that the others keep theirs.
        here = max(
            options,
            key=lambda s, at=here: (evidence.comparable(s.compute, at.compute), rate(evidence, s)),  # type: ignore[misc]
            default=goal,
        )
        steps.append(here)
    return _without_idle_steps(evidence, start, steps)


def _without_idle_steps(evidence: Evidence, start: Setting, steps: list[Setting]) -> list[Setting]:
    """A step that is no sure gain by itself is taken together with its neighbour."""
    kept = [start]
    for step in steps:
        gain = evidence.gain(step, kept[-1])
        if not gain or gain.is_gain:
            kept.append(step)
    while kept[-1] != steps[-1] and len(kept) > 1 and not beats(evidence, steps[-1], kept[-1]):
        kept.pop()
    return list(dict.fromkeys([*kept[1:], steps[-1]]))


def _moves(evidence: Evidence, here: Setting, goal: Setting) -> Iterator[Setting]:
    """Each single change towards `goal`."""
    known = {candidate.pipeline for candidate in evidence.plan.candidates}
    ours, theirs = here.pipeline, goal.pipeline
    if (ours.backend, ours.format) != (theirs.backend, theirs.format):
        yield here.but(pipeline=theirs, workers=goal.workers)
    else:
        parts = (replace(ours, normalize=theirs.normalize), replace(ours, options=theirs.options))
        single = [part for part in parts if part != ours and part in known]
        yield from (here.but(pipeline=part) for part in single or [theirs])
        yield here.but(workers=goal.workers)
    yield here.but(pin_memory=goal.pin_memory)
    for key, value in vars(goal.compute).items():
        yield here.but(compute=replace(here.compute, **{key: value}))
