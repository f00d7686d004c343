"""The changes that lead from the baseline to the best setting, as cumulative steps."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.point import Point, assess
from loadbench.analysis.stats import Estimate
from loadbench.report import snippets
from loadbench.schema.base import Frozen
from loadbench.schema.results import Results
from loadbench.schema.trial import Setting
from loadbench.util.formatting import count, duration, size, switch

# Memory differences below this are within what identical trials show.
NOTABLE_BYTES = 100 * 10**6

_COSTS = {
    "amp": "Changes the numerics; check accuracy once.",
    "batch_size": "Changes the optimisation; retune the learning rate.",
    "compile": "Compiling delays the first step, often by minutes.",
    "pin_memory": "Pinned batches cannot be swapped out.",
}


class Recommendation(Frozen):
    title: str
    changes: dict[str, Any]
    gain: Estimate | None
    """Over the step before. None where the two ceilings come from different sources."""
    before: Estimate | None
    after: Estimate | None
    costs: tuple[str, ...]
    command: str = ""
    """What to run first, if anything."""
    code: str = ""


def recommend(evidence: Evidence, best: Setting | None) -> Iterator[Recommendation]:
    """Nothing, unless the best setting surely beats the baseline or the baseline cannot run."""
    start = evidence.plan.baseline
    if not start or not best or start == best:
        return
    runs = evidence.throughput(start) is not None
    if runs and not choice.beats(evidence, best, start):
        return
    steps = choice.path(evidence, start, best) if runs else [best]
    for before, after in pairwise([start, *steps]):
        changes = choice.changes(before, after)
        old, new = assess(evidence, before), assess(evidence, after)
        assert new
        command = snippets.conversion(new, evidence.results) if "format" in changes else None
        yield Recommendation(
            title=_title(changes, before, new),
            changes=changes,
            gain=evidence.gain(after, before),
            before=old.rate if old else None,
            after=new.rate,
            costs=tuple(_costs(evidence, changes, old, new, bool(command))),
            command=command or "",
            code="\n".join(_code(evidence.results, changes, new)),
        )


def _title(changes: dict[str, Any], before: Setting, new: Point) -> str:
    changes, parts = dict(changes), []
    if {"backend", "format"} & changes.keys():
        parts.append(f"load with {new.label} and {count(new.workers, 'worker')}")
        changes = {
            k: v for k, v in changes.items() if k in vars(before.compute) or k == "pin_memory"
        }
    for key, value in changes.items():
        if key == "workers":
            parts.append(f"use {count(value, 'worker')}, not {before.workers}")
        elif key == "normalize":
            parts.append(
                "hand over uint8 and normalise on the device"
                if value == "device"
                else "normalise in the workers"
            )
        elif key == "amp":
            parts.append("turn AMP off" if value == "off" else f"train with AMP ({value})")
        elif isinstance(value, bool):
            parts.append(f"turn {key} {switch(value)}")
        else:
            parts.append(f"set {key} to {value}")
    title = "; ".join(parts)
    return title[0].upper() + title[1:]


def _costs(
    evidence: Evidence, changes: dict[str, Any], old: Point | None, new: Point, converts: bool
) -> Iterator[str]:
    data = evidence.results.data
    yield from (
        text for key, text in _COSTS.items() if changes.get(key) not in (None, False, "off")
    )
    if new.caveat and not (old and old.caveat == new.caveat):
        yield f"The gain comes with {new.caveat}."
    elif "backend" in changes:
        yield "Another library resizes, so pixels differ slightly."
    if converts and data.convert_s_per_image:
        convert_s = data.convert_s_per_image * data.samples
        saved_s = old.epoch_s - new.epoch_s if old else 0
        repaid = (
            f", repaid in {count(math.ceil(convert_s / saved_s), 'epoch')}" if saved_s > 0 else ""
        )
        yield (
            f"Shards take {size(data.size_bytes)} of disk and {duration(convert_s)} to write from "
            f"cached files{repaid} (predicted)."
        )
    if old and old.resources.pss_bytes and new.resources.pss_bytes:
        more = new.resources.pss_bytes - old.resources.pss_bytes
        if more > NOTABLE_BYTES:
            yield f"Uses {size(more)} more host memory."


def _code(results: Results, changes: dict[str, Any], new: Point) -> Iterator[str]:
    loading = changes.keys() - {"amp", "channels_last", "compile"}
    if loading and not results.data.sources:
        values = {
            "num_workers" if key == "workers" else key: changes[key] for key in sorted(loading)
        }
        yield f"settings = {values!r}  # For your DataLoader."
    elif loading:
        plain = snippets.pytorch_loader(new, results)
        if plain and "backend" not in changes:
            yield plain
            if changes.get("normalize") == "device":
                yield (
                    f"{snippets.STATISTICS}\n# In the loop, once the batch is on the device:\n"
                    f"{snippets.NORMALIZE}"
                )
        else:
            yield snippets.create_call(new, results)
    if changes.get("channels_last"):
        yield "model = model.to(memory_format=torch.channels_last)"
    if changes.get("compile"):
        yield "model = torch.compile(model)"
    if "amp" in changes:
        if new.amp == "fp16":
            yield "scaler = torch.amp.GradScaler(device)  # Once, before the loop."
        yield from snippets.step_lines(new)
