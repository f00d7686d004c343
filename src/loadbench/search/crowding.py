"""Search downwards where a loader's workers slow the training loop.

With too few workers the model waits for data, and with too many the loop waits for a core. A loader
alone cannot show the second, so the count between the two is found by bisection, from end to end.
"""

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.feasible import usable_workers
from loadbench.analysis.stats import TIE
from loadbench.schema.trial import Setting


def with_fewer_workers(evidence: Evidence) -> Setting | None:
    """Choose the next setting to train with. None if fewer workers could not take the lead."""
    contenders = choice.contenders(evidence)
    if not contenders:
        return None
    rate_to_beat = TIE * choice.rate(evidence, contenders[0])
    crowded = [each for each in evidence.measured_settings() if evidence.is_crowded(each)]
    crowded.sort(key=lambda setting: choice.rate(evidence, setting), reverse=True)
    for setting in crowded:
        untried = _untried_below(evidence, setting)
        hopeful = [each for each in untried if _rate_at_best(evidence, each) > rate_to_beat]
        if hopeful:
            return hopeful[len(hopeful) // 2]
    return None


def _untried_below(evidence: Evidence, crowded: Setting) -> list[Setting]:
    """List the settings with fewer workers than a crowded one, and more than any that was tried."""
    attempts = evidence.attempts(crowded.pipeline)
    tried = {record.trial.setting for record in attempts if record.trial.kind == "train"}
    untried: list[Setting] = []
    for workers in usable_workers(evidence, crowded.pipeline):
        setting = crowded.but(workers=workers)
        if not 0 < workers < crowded.workers or not evidence.plan.holds(setting):
            continue
        if evidence.is_crowded(setting):
            return []  # The search goes on from that one.
        if setting in tried:
            untried.clear()
        else:
            untried.append(setting)
    return untried


def _rate_at_best(evidence: Evidence, setting: Setting) -> float:
    """Return a setting's images a second if its loader and its loop did not disturb each other."""
    supply = evidence.supply(setting)
    ceiling = evidence.ceiling(setting.compute)
    if not supply or not ceiling:
        return 0.0
    return min(supply.value, ceiling.value)
