"""`results.json`: raw samples, the resolved settings and the machine. Summaries are not stored."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError, model_validator

from loadbench.schema.base import Frozen
from loadbench.schema.cluster import Member
from loadbench.schema.data import DataInfo
from loadbench.schema.machine import Finding, Machine, Storage
from loadbench.schema.plan import Candidate, Plan
from loadbench.schema.record import Record
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.files import read_user_text, write_text

RESULTS_FILE = "results.json"
SCHEMA_VERSION = 1

Command = Literal["sweep", "run", "scale", "watch"]


class Results(Frozen):
    schema_version: Literal[1] = 1
    loadbench_version: str
    created: str
    command: Command = "sweep"
    config: dict[str, Any] = {}
    """What the user asked for, under the keys of a config file."""
    machine: Machine
    members: tuple[Member, ...] = ()
    """The ranks, under torchrun. `machine` is rank 0's."""
    data: DataInfo
    storage: Storage | None = None
    findings: tuple[Finding, ...] = ()
    """What `doctor` would have said of the machine and the data."""
    plan: Plan
    records: tuple[Record, ...] = ()
    finished: bool = False

    @model_validator(mode="after")
    def _names_only_planned_pipelines(self) -> "Results":
        planned = {candidate.pipeline for candidate in self.plan.candidates}
        settings = [self.plan.stock, self.plan.current, *(r.trial.setting for r in self.records)]
        if any(setting and setting.pipeline not in planned for setting in settings):
            raise ValueError("a trial uses a pipeline that the plan lacks")
        return self

    @property
    def local_ranks(self) -> int:
        """The ranks on rank 0's node."""
        return sum(member.node == self.members[0].node for member in self.members) or 1

    def adding(self, record: Record) -> "Results":
        return self.model_copy(update={"records": (*self.records, record)})


def save(results: Results, folder: Path) -> None:
    # The standard library's encoder escapes the bytes of a path that are not UTF-8.
    write_text(
        folder / RESULTS_FILE, json.dumps(results.model_dump(), separators=(",", ":")) + "\n"
    )


def locate(path: Path) -> Path:
    """The results file at `path`, in it, or in the latest of its subfolders."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise UsageError(f"{path} does not exist. Give the folder that a sweep wrote.")
    found = [*path.glob(RESULTS_FILE)] or [*path.glob(f"*/{RESULTS_FILE}")]
    if not found:
        raise UsageError(f"{path} has no {RESULTS_FILE}. Give the folder that a sweep wrote.")
    return max(found, key=lambda file: file.stat().st_mtime_ns)


def load(path: Path) -> Results:
    file = locate(path)
    try:
        stored = json.loads(read_user_text(file))
        version = stored["schema_version"]
        if version > SCHEMA_VERSION:
            raise LoadbenchError(
                f"{file} has schema version {version}, and this loadbench reads up to "
                f"{SCHEMA_VERSION}. Upgrade loadbench."
            )
        return _with_readers_knobs(Results.model_validate(stored))
    except ValidationError as error:
        first = error.errors()[0]
        detail = f"{'.'.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"
    except (ValueError, RecursionError):
        detail = "it is not whole JSON"
    except (KeyError, TypeError):
        detail = "it has no schema_version"
    raise LoadbenchError(
        f"{file} is damaged or is not a results file ({detail}). Restore it, or sweep again."
    )


def _with_readers_knobs(results: Results) -> Results:
    """Fill in `Candidate.readers_knob` for a file that was written without that key."""
    candidates = tuple(_with_readers_knob(candidate) for candidate in results.plan.candidates)
    plan = results.plan.model_copy(update={"candidates": candidates})
    return results.model_copy(update={"plan": plan})


def _with_readers_knob(candidate: Candidate) -> Candidate:
    if "readers_knob" in candidate.model_fields_set:
        return candidate
    # In such a file, the knob of this name sets the reads in flight, whatever the backend.
    knob = "readers"
    if knob not in dict(candidate.pipeline.options):
        return candidate
    return candidate.model_copy(update={"readers_knob": knob})
