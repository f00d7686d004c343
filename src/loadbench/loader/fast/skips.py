"""What a loader does about a file that cannot be read: stop, or skip it and keep count."""

import logging
import math

import torch

from loadbench.util.errors import LoadbenchError, unknown
from loadbench.util.formatting import printable

ON_ERROR = ("raise", "skip")
# Large datasets have a few bad files in a million. One in a hundred means a wrong path, a failed
# copy or a lost mount, which training must not hide.
MAX_BAD_SHARE = 0.01

_log = logging.getLogger("loadbench")


def check_on_error(on_error: str) -> str:
    """Refuse an `on_error` that is none of the choices."""
    if on_error not in ON_ERROR:
        raise unknown("on_error", str(on_error), ON_ERROR)
    return on_error


class BadFiles:
    """The bad files that one loader has met. Its threads and worker processes share the count.

    Args:
        on_error: "raise" or "skip".
        samples: The size of the dataset.
    """

    def __init__(self, on_error: str, samples: int) -> None:
        self.skips = check_on_error(on_error) == "skip"
        self._is_bad = torch.zeros(0, dtype=torch.bool)
        if self.skips:
            self._is_bad = torch.zeros(samples, dtype=torch.bool).share_memory_()

    def __len__(self) -> int:
        return int(self._is_bad.count_nonzero())

    def report(self, index: int, problem: str) -> None:
        """Note a bad file. If this returns, the caller loads another sample in its place.

        Args:
            index: The sample's number in the dataset.
            problem: Whole sentences that name the file and say what is wrong with it.

        Raises:
            LoadbenchError: If files are not to be skipped, or too many have been.
        """
        if not self.skips:
            raise LoadbenchError(f'{problem} To train on without such files, use on_error="skip".')
        samples = len(self._is_bad)
        index %= samples  # A sampler may count from the end.
        is_new = not self._is_bad[index]
        self._is_bad[index] = True
        count = len(self)
        if count > math.ceil(MAX_BAD_SHARE * samples):
            raise LoadbenchError(
                f"{count:,} of {samples:,} files are bad, and at most {MAX_BAD_SHARE:.0%} are "
                f"skipped. Check the data and its disk. The last one: {problem}"
            )
        if is_new:
            _log.warning("%s It is skipped (%d so far).", printable(problem), count)
