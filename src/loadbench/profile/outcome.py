"""What came of profiling one process of a script."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from loadbench.profile.endings import End

if TYPE_CHECKING:
    from loadbench.schema.results import Results


@dataclass(frozen=True)
class Outcome:
    """How it ended, and what it measured. Only rank 0 has results or a problem."""

    end: End
    results: "Results | None" = None
    problem: str | None = None
    """Why there are no results."""
    saw_a_loader: bool = False

    @property
    def worth(self) -> tuple[bool, ...]:
        """Of several processes, the one with the greatest has the most to tell."""
        trained = bool(self.results and self.results.loop and self.results.loop.saw_backward)
        return (trained, self.results is not None, self.saw_a_loader)

    def ended_by(self, end: End) -> "Outcome":
        """Take the whole script's ending. A rank that `spawn` stops cannot tell why it does."""
        results = self.results
        if results and results.loop:
            loop = results.loop.model_copy(update={"ending": end.ending.name.lower()})
            results = results.model_copy(update={"loop": loop})
        return replace(self, end=end, results=results)
