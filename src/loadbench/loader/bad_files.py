"""The policy on files that cannot be loaded, which all of our loaders share."""

import logging
from collections.abc import Mapping

from loadbench.util.errors import LoadbenchError, UsageError, unknown
from loadbench.util.formatting import printable

ON_ERROR = ("raise", "skip")
# Beyond this, the cause is the storage or the download, and the model would learn less unnoticed.
MAX_BAD_SHARE = 0.01
SKIP_ADVICE = 'If only a few files are bad, on_error="skip" trains on without them.'

_log = logging.getLogger("loadbench")


def wants_skipping(on_error: str) -> bool:
    """Check the user's `on_error`."""
    if on_error not in ON_ERROR:
        raise unknown("on_error", str(on_error), ON_ERROR)
    return on_error == "skip"


def add_advice(error: LoadbenchError, advice: str = SKIP_ADVICE) -> None:
    """Make a failure to load say how to get past it."""
    message = str(error).rstrip().removesuffix(".")
    error.args = (f"{message}. {advice}",)


class BadFiles:
    """The files that one rank has skipped. It lives in the training process, not in a worker."""

    def __init__(self, samples: int, max_share: float = MAX_BAD_SHARE) -> None:
        if not isinstance(max_share, int | float) or not 0 <= max_share <= 1:
            raise UsageError(f"max_bad_share is {max_share!r}. Give a share from 0 to 1.")
        self.causes: dict[str, str] = {}
        """Each file's error, by the file's name."""
        self._samples = samples
        self._max_share = max_share

    def add(self, causes: Mapping[str, str]) -> None:
        """Name each new file in a warning, and fail if there are too many. One never is."""
        for name, cause in causes.items():
            if name not in self.causes:
                self.causes[name] = cause
                _log.warning("Skipped bad file %d: %s", len(self.causes), printable(cause))
        count = len(self.causes)
        if causes and count > max(1, self._max_share * self._samples):
            raise LoadbenchError(
                f"{count:,} of {self._samples:,} files are bad, which is over max_bad_share="
                f"{self._max_share}. Mend the files that were named, or raise max_bad_share."
            )
