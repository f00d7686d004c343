"""A fork server: it imports a backend's libraries once, and forks a fresh process for each trial.

The server runs no trial and starts no runtime itself, so every trial begins from the same state.
It sits in a session of its own, outlives a killed sweep for long enough to clean up, then exits.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

from loadbench.backend import registry
from loadbench.measure.supervise import PR_SET_PDEATHSIG, Outcome, prctl, supervise

# A server gets this long to clean up after its trial, before it is killed.
STOP_S = 10


class Server:
    """The parent's handle on a server process, which making it starts."""

    def __init__(self, backend: str, environment: Mapping[str, str]) -> None:
        # With -m or -c, a folder such as ./webdataset in the user's own would shadow the library.
        program = (
            f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as s; s.serve()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, backend, str(os.getpid())],
            env=os.environ | dict(environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[[], object], timeout_s: float) -> Outcome:
        """Call `function`, which must pickle, in a fresh process.

        It is stopped after `timeout_s` without a `beat`. Until its first, it is taken to be
        importing, and has at least `IMPORT_TIMEOUT_S`.
        """
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((pickle.dumps(function), timeout_s), self._process.stdin)
            self._process.stdin.flush()
            outcome: Outcome = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return Outcome(exit_code=self._process.wait() or 1)
        return outcome

    def stop(self) -> None:
        """End the server, and any trial that it is running."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_S)
        self._process.kill()
        with suppress(OSError), self._process:
            pass  # Closes the pipes and waits.


def serve() -> None:
    """Answer the parent's calls until it stops this process, or dies."""
    backend = sys.argv[1]
    parent_pid = int(sys.argv[2])
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    calls, replies = _take_pipes()
    if sys.platform == "linux":  # Elsewhere, trials are spawned and inherit no import.
        _preload(backend)
    stop_requested = False

    def request_stop(number: int, frame: object) -> None:
        nonlocal stop_requested
        stop_requested = True

    def abandoned() -> bool:
        orphaned = sys.platform != "win32" and os.getppid() != parent_pid
        return stop_requested or orphaned

    with suppress(EOFError, OSError):
        while not abandoned():
            call, timeout_s = pickle.load(calls)
            # During a trial there are processes to clean up, so SIGTERM must not end this one.
            signal.signal(signal.SIGTERM, request_stop)
            outcome = supervise(call, timeout_s, abandoned)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            pickle.dump(outcome, replies)
            replies.flush()
    os._exit(0)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the parent's pipes off the standard streams, which libraries and trials may use."""
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return calls, replies


def _preload(backend: str) -> None:
    with suppress(Exception):  # The same import fails again in the trial, which reports it.
        import_module("loadbench.measure.trial")
        import_module("loadbench.measure.model")
        registry.get(backend).preload()
    gc.freeze()  # Or each trial's first collection would copy every page of these imports.
