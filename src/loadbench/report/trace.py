"""The trials' steps as a timeline in the Chrome trace format, which Perfetto opens."""

import json
from typing import Any

from loadbench.schema.results import Results
from loadbench.util.formatting import count


def render(results: Results) -> str:
    """Each trial is a process whose window starts at zero, so that trials line up."""
    events: list[dict[str, Any]] = []
    emulated = "emulated " if results.plan.job.emulation else ""
    for number, record in enumerate(results.records, 1):
        if not (steps := record.measurement and record.measurement.steps):
            continue
        kind, setting = record.trial.kind, record.trial.setting
        loader = (
            f"{results.plan.candidate(setting.pipeline).label}, {count(setting.workers, 'worker')}"
        )
        parts = {"ceiling": [setting.compute.label(batch=True)], "supply": [loader]}
        what = ", ".join(parts.get(kind, [loader, setting.compute.label(batch=True)]))
        name = f"{emulated if kind == 'train' else ''}{kind}: {what}"
        place = {"pid": number, "tid": number}
        events.append({"ph": "M", "name": "process_name", "args": {"name": name}, **place})
        now_us = 0
        for step, spans in enumerate(zip(*steps.phases_s.values(), strict=False)):
            for phase, seconds in zip(steps.phases_s, spans, strict=True):
                if span_us := round(seconds * 1e6):
                    events.append(
                        {
                            "ph": "X",
                            "name": phase,
                            "ts": now_us,
                            "dur": span_us,
                            "args": {"step": step},
                            **place,
                        }
                    )
                    now_us += span_us
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
