"""A finished run, as commands return it."""

from dataclasses import dataclass
from pathlib import Path

from loadbench.report.document import Advice
from loadbench.schema.results import Results


@dataclass(frozen=True)
class Finished:
    """A run's results, the advice that follows from them, and where both were saved."""

    results: Results
    advice: Advice
    folder: Path | None
