"""What became of a check, and of a part. A part's status follows from its checks."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


class Status(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    MEASURED = "measured"
    """A figure that has no target, or none on this device."""
    UNFINISHED = "unfinished"
    """Still to run, or stopped before its end."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str = ""
    """One line, for the page."""
    evidence: dict[str, Any] = field(default_factory=dict)
    """What the line rests on, for the JSON file."""


@dataclass
class Outcome:
    """One part's entry in the JSON file."""

    name: str
    title: str
    status: Status = Status.UNFINISHED
    seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    """The `results.json` of each loadbench command that it ran."""
    log: str = ""


def status_of(checks: list[Check]) -> Status:
    """Judge a part that has ended. It passes only if some check passed, and none went wrong."""
    found = {check.status for check in checks}
    for status in (Status.FAILED, Status.UNFINISHED, Status.PASSED, Status.MEASURED):
        if status in found:
            return status
    return Status.SKIPPED


def succeeded(outcomes: list[Outcome]) -> bool:
    """Tell whether something passed, and nothing failed or was left unfinished."""
    found = {outcome.status for outcome in outcomes}
    return Status.PASSED in found and not found & {Status.FAILED, Status.UNFINISHED}
