"""Errors that the user can act on. The command line prints them as one line."""

from collections.abc import Iterable
from difflib import get_close_matches

from loadbench.util.formatting import shortened

# More names than this make an error unreadable, so only the nearest ones are offered.
MAX_LISTED = 12
NEAREST_LISTED = 5
# A path longer than this is a mistake, and its two ends are enough to recognise it.
MAX_PATH_SHOWN = 400


class LoadbenchError(Exception):
    """A failure that the user can act on, such as a missing folder or an unknown backend.

    Its message states the value, the problem and the fix. loadbench raises it, or a subclass,
    for every failure that it can explain. A backend should do the same: the command line
    prints the message as one line, with no traceback.

    Example:
        >>> import loadbench
        >>> try:
        ...     loader = loadbench.create_loader("no/such/folder")
        ... except loadbench.LoadbenchError as error:
        ...     print("no/such/folder" in str(error))
        True
    """


class UsageError(LoadbenchError):
    """The request itself is wrong: a bad path, name or value."""


class BusyError(LoadbenchError):
    """Another run holds the folder or the lock."""


class CacheError(LoadbenchError):
    """The cache cannot be written, or has lost what a run was using."""


class UserCodeError(LoadbenchError):
    """The user's own code failed, and its traceback is shown above the message."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class Terminated(KeyboardInterrupt):
    """The process was sent SIGTERM."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """Make the error for a name that is not among `valid`, suggesting the nearest that is."""
    names = list(valid)
    name = shortened(name)
    message = f"unknown {kind} {name!r}."
    if close_names := get_close_matches(name.lower(), names, n=1):
        message += f" Did you mean {close_names[0]!r}?"
    if len(names) <= MAX_LISTED:
        return UsageError(f"{message} Choose from: {', '.join(names)}.")
    nearest = get_close_matches(name.lower(), names, n=NEAREST_LISTED, cutoff=0)
    return UsageError(f"{message} The nearest of {len(names)}: {', '.join(nearest)}.")


def os_error_text(error: OSError) -> str:
    """Word an error of the system's, with the file that it is about."""
    if error.filename:
        return f"{shortened(str(error.filename), MAX_PATH_SHOWN)}: {error.strerror}."
    return str(error)
