"""The folder that a run saves its results and reports in."""

import itertools
import time
from dataclasses import dataclass, replace
from pathlib import Path

from loadbench.schema.results import RESULTS_FILE
from loadbench.util.errors import UsageError

RESULTS_HOME = Path("loadbench-results")


@dataclass(frozen=True)
class Output:
    """Where to save a run, and how."""

    folder: Path | None = None
    overwrite: bool = False
    trace: bool = False

    def with_folder(self) -> "Output":
        """Name a new folder after the time, unless one is named already."""
        if self.folder:
            return self
        stamp = time.strftime("%Y%m%d-%H%M%S")
        folder = RESULTS_HOME / stamp
        numbers = itertools.count(2)
        while folder.exists():
            folder = RESULTS_HOME / f"{stamp}-{next(numbers)}"
        return replace(self, folder=folder)

    def refuse_to_overwrite(self) -> None:
        if not self.folder or self.overwrite:
            return
        if self.folder.exists() and not self.folder.is_dir():
            raise UsageError(f"--out {self.folder} is a file. Give a folder.")
        if (self.folder / RESULTS_FILE).exists():
            raise UsageError(
                f"{self.folder} already holds results. Choose another --out, or add --overwrite "
                "(or --resume, for a sweep)."
            )
