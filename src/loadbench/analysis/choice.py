"""Rank settings by speed, and by how much work each is to adopt.

Noise makes some setting the fastest even when all are equal. So a setting wins only over those
that it beats by more than the noise, and among the rest the easiest to adopt is the best.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from loadbench.analysis.evidence import Evidence
from loadbench.schema.axes import AXES
from loadbench.schema.trial import Setting

# What a change costs to adopt, on the scale of `Axis.effort`. Any other is one edited argument.
EFFORT = {"backend": 2, "format": 2} | {name: axis.effort for name, axis in AXES.items()}
ARGUMENT_EFFORT = 1
# A setting tried once has so wide an interval that it would tie with anything.
CONFIRMING_TRIALS = 2

Filter = Callable[[Setting], bool]


class Cost(NamedTuple):
    """What adopting a setting costs. The lower sorts first, and an earlier field counts more."""

    has_caveat: bool
    """Whether its loader does lighter work than the stock one, which may affect accuracy."""
    effort: int
    workers: int


def changes(before: Setting, after: Setting) -> dict[str, Any]:
    """Return the values of `after` that differ from `before`, by name.

    A backend's knobs are listed like any other value, unless the backend itself changes.

    Example:
        changes(setting, setting.but(workers=8)) == {"workers": 8}
    """
    old_values = before.flat()
    new_values = after.flat()
    old_knobs = old_values.pop("options")
    new_knobs = new_values.pop("options")
    changed = {name: value for name, value in new_values.items() if old_values[name] != value}
    if "backend" not in changed:
        changed |= {
            name: value for name, value in new_knobs.items() if old_knobs.get(name) != value
        }
    return changed


def cost(evidence: Evidence, setting: Setting) -> Cost:
    """Return what it costs to move to a setting from the user's baseline."""
    plan = evidence.plan
    start = plan.baseline or plan.setting(plan.candidates[0].pipeline, setting.workers)
    return Cost(
        has_caveat=bool(plan.candidate(setting.pipeline).caveat),
        effort=sum(EFFORT.get(name, ARGUMENT_EFFORT) for name in changes(start, setting)),
        workers=setting.workers,
    )


def rate(evidence: Evidence, setting: Setting) -> float:
    """Return a setting's images a second, measured or predicted, or 0 if there is no figure."""
    estimate = evidence.throughput(setting)
    if not estimate:
        return 0.0
    return estimate.value


def beats(evidence: Evidence, one: Setting, other: Setting) -> bool:
    """Tell whether `one` is faster than `other` by more than noise can explain."""
    if gain := evidence.gain(one, other):
        return gain.is_gain
    # Ceilings from different sources give no gain to quote, but still say which feeds more.
    throughput = evidence.throughput(one)
    other_throughput = evidence.throughput(other)
    if not throughput or not other_throughput:
        return False
    return throughput.over(other_throughput).is_gain


def contenders(evidence: Evidence, among: Filter = lambda setting: True) -> list[Setting]:
    """List the settings that could be recommended, the fastest first.

    They are the grid's settings that ran end to end. If none did, they are predicted ones.

    Args:
        evidence: The run.
        among: Accepts the settings to consider.
    """
    measured = _eligible(evidence, evidence.measured_settings(), among)
    if measured:
        settings = _best_confirmed(evidence, measured)
    else:
        predicted = _eligible(evidence, _predictable_settings(evidence), among)
        settings = [setting for setting in predicted if rate(evidence, setting)]
    return sorted(settings, key=lambda setting: rate(evidence, setting), reverse=True)


def best(evidence: Evidence, among: Filter = lambda setting: True) -> Setting | None:
    """Pick the setting to recommend: of those that tie with the fastest, the easiest to adopt.

    Args:
        evidence: The run.
        among: Accepts the settings to consider.

    Returns:
        The setting, or None if nothing ran.
    """
    settings = contenders(evidence, among)
    if not settings:
        return None
    fastest = settings[0]
    # Changing nothing is the easiest of all, so the baseline takes part however seldom it ran.
    baseline = evidence.plan.baseline
    if baseline and among(baseline) and evidence.plan.holds(baseline) and rate(evidence, baseline):
        settings.append(baseline)
    tied = [setting for setting in settings if not beats(evidence, fastest, setting)]
    return min(tied, key=lambda setting: cost(evidence, setting), default=None)


def _eligible(evidence: Evidence, settings: Iterable[Setting], among: Filter) -> list[Setting]:
    plan = evidence.plan
    on_grid = [setting for setting in settings if among(setting) and plan.holds(setting)]
    if not any(candidate.reads_data for candidate in plan.candidates):
        return on_grid
    # Nobody can train on a loader that makes up its batches.
    return [setting for setting in on_grid if plan.candidate(setting.pipeline).reads_data]


def _best_confirmed(evidence: Evidence, settings: list[Setting]) -> list[Setting]:
    """Leave out the settings that ran only once, unless all did."""
    confirmed = [each for each in settings if len(evidence.records(each)) >= CONFIRMING_TRIALS]
    return confirmed or settings


def _predictable_settings(evidence: Evidence) -> list[Setting]:
    """Pair each loader whose supply was measured with each setting of the training step."""
    failed_pipelines = set()
    supplied = []
    for record in evidence.results.records:
        if record.trial.kind == "train" and record.failure:
            failed_pipelines.add(record.trial.setting.pipeline)
        if record.trial.kind == "supply" and not record.failure:
            supplied.append(record.trial.setting)
    settings = []
    for setting in dict.fromkeys(supplied):
        if setting.pipeline not in failed_pipelines:
            settings += [setting.but(compute=compute) for compute in evidence.plan.computes]
    return settings
