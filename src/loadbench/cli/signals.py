"""End a run on SIGTERM as on Ctrl-C. Slurm and Kubernetes send that before they kill a job."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """The process was sent SIGTERM."""


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """Raise `Terminated` in the block when the signal comes."""
    earlier = signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _raise_terminated(number: int, frame: object) -> None:
    raise Terminated
