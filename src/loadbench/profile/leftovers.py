"""Leave no process behind a script that was stopped before its end."""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import NoReturn

import psutil

# The time that a process has to end by itself, once asked.
GRACE_S = 3.0
# The time that the script's threads and exit handlers have, as loggers upload what they hold.
EXIT_LIMIT_S = 15.0


def end_descendants() -> None:
    """End the processes that this one has started, and theirs."""
    # The tracker frees what the others leave in shared memory, and then ends by itself.
    tracker_pid = getattr(resource_tracker._resource_tracker, "_pid", None)
    descendants = psutil.Process().children(recursive=True)
    leftovers = [process for process in descendants if process.pid != tracker_pid]
    for process in leftovers:
        with suppress(psutil.Error):
            process.terminate()
    _, stubborn = psutil.wait_procs(leftovers, timeout=GRACE_S)
    for process in stubborn:
        with suppress(psutil.Error):
            process.kill()


def exit_now(status: int) -> NoReturn:
    """Exit without the script's consent."""
    try:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        end_descendants()
    finally:
        os._exit(status)


def exit_soon(status: int) -> None:
    """See that the process exits, though a thread or a child waits for the script's last lines."""
    timer = threading.Timer(EXIT_LIMIT_S, exit_now, args=(status,))
    timer.daemon = True
    timer.start()
