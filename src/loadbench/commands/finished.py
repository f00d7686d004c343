"""A finished run, as commands return it."""

from dataclasses import dataclass
from pathlib import Path

from loadbench.report.document import Advice
from loadbench.schema.results import Results
from loadbench.util.errors import LoadbenchError, UserCodeError


@dataclass(frozen=True)
class Finished:
    """A run's results, the advice that follows from them, and where both were saved."""

    results: Results
    advice: Advice
    folder: Path | None

    def require_a_measurement(self) -> None:
        """Raise the reason why no setting was measured, if none was."""
        if self.advice.best:
            return
        if not self.advice.problems:
            raise LoadbenchError(
                "time ran out before any setting was measured. Resume with a longer --budget."
            )
        first = self.advice.problems[0]
        message = f"{first.cause}. {first.remedy}"
        if self.results.command == "sweep":
            message = f"no setting could be measured. {first.what}: {message}"
        raise UserCodeError(message, first.traceback)
