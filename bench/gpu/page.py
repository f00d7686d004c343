"""Write the JSON file and the page."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu.outcomes import Check, Outcome, Status, succeeded
from loadbench.report import markdown
from loadbench.report.blocks import Block, Heading, Paragraph, Table

JSON_FILE = "gpu-check.json"
PAGE_FILE = "gpu-check.md"
# A part with more checks than this lists only those that did not pass.
MAX_LISTED = 12
MAX_DETAIL_CHARACTERS = 200


def write(out: Path, about: dict[str, Any], outcomes: list[Outcome]) -> None:
    parts = [asdict(outcome) for outcome in outcomes]
    document = {"version": 1, "ok": succeeded(outcomes), **about, "parts": parts}
    _replace(out / JSON_FILE, json.dumps(document))
    _replace(out / PAGE_FILE, markdown.render(_blocks(about, outcomes)))


def tally(entries: list[Check] | list[Outcome]) -> str:
    """Count by status, as in "3 passed, 1 skipped"."""
    counts = Counter(entry.status for entry in entries)
    return ", ".join(f"{counts[status]} {status.value}" for status in Status if counts[status])


def _replace(path: Path, text: str) -> None:
    """Leave a whole file behind, even if the machine is taken away during the write."""
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _blocks(about: dict[str, Any], outcomes: list[Outcome]) -> list[Block]:
    machine = about["machine"]
    versions = machine["versions"]
    where = about["gpu"] or "the CPU, in a small version that says nothing about any GPU"
    overview = [
        [outcome.title, outcome.status.value, tally(outcome.checks), f"{outcome.seconds:.0f}"]
        for outcome in outcomes
    ]
    blocks: list[Block] = [
        Paragraph(
            f"The GPU check ran on {where}, with {machine['cores']:g} cores, Python "
            f"{versions['python']} and torch {versions.get('torch')}. It began at "
            f"{about['started']}. Its parts: {tally(outcomes)}."
        ),
        Table(["Part", "Status", "Checks", "Seconds"], overview, text_columns=3),
    ]
    for outcome in outcomes:
        if rows := [_row(check) for check in _listed(outcome.checks)]:
            blocks += [
                Heading(outcome.title),
                Table(["Check", "Status", "Detail"], rows, text_columns=3),
            ]
    return blocks


def _listed(checks: list[Check]) -> list[Check]:
    if len(checks) <= MAX_LISTED:
        return checks
    return [check for check in checks if check.status != Status.PASSED]


def _row(check: Check) -> list[str]:
    return [check.name, check.status.value, textwrap.shorten(check.detail, MAX_DETAIL_CHARACTERS)]
