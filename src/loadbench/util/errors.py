"""Errors that the user can act on. The command line prints them as one line."""

from collections.abc import Iterable
from difflib import get_close_matches

# More names than this make an error unreadable, so only the nearest ones are offered.
MAX_LISTED = 12


class LoadbenchError(Exception):
    """The work failed. The message states the value, the problem and the fix."""


class UsageError(LoadbenchError):
    """The request itself is wrong: a bad path, name or value."""


class UserCodeError(LoadbenchError):
    """The user's own code failed, and its traceback is shown above the message."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """The error for a name that is not among `valid`, with the nearest one that is."""
    names = list(valid)
    nearest = get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if len(names) > MAX_LISTED:
        listed = ", ".join(get_close_matches(name.lower(), names, n=5, cutoff=0))
        return UsageError(f"unknown {kind} {name!r}.{hint} The nearest of {len(names)}: {listed}.")
    return UsageError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")
