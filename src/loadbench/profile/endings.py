"""Treat the exception that left a script as the interpreter would."""

import os
import signal
import sys
from types import TracebackType
from typing import NamedTuple

from loadbench.profile.measured import Ending
from loadbench.util.errors import Terminated

_OUR_FOLDER = os.path.dirname(__file__) + os.sep


class End(NamedTuple):
    ending: Ending
    status: int


def end_by(error: BaseException) -> End:
    """Show an exception if the interpreter would, and find the status to exit with."""
    if isinstance(error, Terminated):
        return End(Ending.INTERRUPTED, 128 + signal.SIGTERM)
    if isinstance(error, KeyboardInterrupt):
        return End(Ending.INTERRUPTED, 128 + signal.SIGINT)
    if not isinstance(error, SystemExit):
        _show_traceback(error)
        return End(Ending.CRASHED, 1)
    status = _exit_status(error)
    if isinstance(error.__context__, KeyboardInterrupt):  # As Lightning does.
        return End(Ending.INTERRUPTED, status)
    if status:
        return End(Ending.CRASHED, status)
    return End(Ending.FINISHED, 0)


def _show_traceback(error: BaseException) -> None:
    """Print an exception as the interpreter would, without the frames that loadbench added."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    entry = entry and entry.tb_next  # The first frame is the one that caught it.
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _exit_status(request: SystemExit) -> int:
    """Do with `sys.exit`'s argument what the interpreter does."""
    if request.code is None:
        return 0
    if isinstance(request.code, int):
        return request.code
    print(request.code, file=sys.stderr)
    return 1
