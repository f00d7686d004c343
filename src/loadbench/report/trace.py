"""The trials' steps as a timeline in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from loadbench.schema.plan import Plan
from loadbench.schema.record import Steps
from loadbench.schema.results import Results
from loadbench.schema.trial import Trial
from loadbench.util.formatting import count

# The format's codes for an event that names a track, and for one with a start and a duration.
_METADATA = "M"
_SPAN = "X"


def render(results: Results) -> str:
    """Write each trial as a process whose window starts at zero, so that trials line up."""
    events: list[dict[str, Any]] = []
    for number, record in enumerate(results.records, 1):
        if record.measurement is None or record.measurement.steps is None:
            continue
        track = {"pid": number, "tid": number}
        name = _trial_name(record.trial, results.plan)
        events.append({"ph": _METADATA, "name": "process_name", "args": {"name": name}, **track})
        events += [span | track for span in _spans(record.measurement.steps)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _trial_name(trial: Trial, plan: Plan) -> str:
    setting = trial.setting
    loader = f"{plan.candidate(setting.pipeline).label}, {count(setting.workers, 'worker')}"
    compute = setting.compute.label(batch=True)
    if trial.kind == "ceiling":
        return f"ceiling: {compute}"
    if trial.kind == "supply":
        return f"supply: {loader}"
    name = f"{trial.kind}: {loader}, {compute}"
    if trial.kind == "train" and plan.job.emulation:
        return f"emulated {name}"
    return name


def _spans(steps: Steps) -> Iterator[dict[str, Any]]:
    """Lay the phases of every step end to end, leaving out those that took no time."""
    start_us = 0
    for step, phase_times_s in enumerate(zip(*steps.phases_s.values(), strict=False)):
        for phase, seconds in zip(steps.phases_s, phase_times_s, strict=True):
            duration_us = round(seconds * 1e6)
            if duration_us == 0:
                continue
            yield {
                "ph": _SPAN,
                "name": phase,
                "ts": start_us,
                "dur": duration_us,
                "args": {"step": step},
            }
            start_us += duration_us
