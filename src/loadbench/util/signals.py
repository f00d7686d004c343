"""End a run on SIGTERM as on Ctrl-C. Slurm and Kubernetes send that before they kill a job."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from loadbench.util.errors import Terminated


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Raise `Terminated` in the block when the signal comes."""
    pid = os.getpid()

    def on_signal(number: int, frame: object) -> None:
        if os.getpid() == pid:
            raise Terminated
        # A forked child inherits this handler, and whoever terminates it expects it to die.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
