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

from loadbench.backend import registry
from loadbench.measure.supervise import PR_SET_PDEATHSIG, Outcome, prctl, supervise

STOP_S = 10


class Server:
    def __init__(self, backend: str, environment: Mapping[str, str]) -> None:
        # With -m or -c, a folder such as ./webdataset in the user's own would shadow the library.
        start = (
            f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as s; s.serve()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", start, backend, str(os.getpid())],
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
        """The outcome of `function`, which must pickle, in a fresh process."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((pickle.dumps(function), timeout_s), self._process.stdin)
            self._process.stdin.flush()
            outcome: Outcome = pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return Outcome(exit_code=self._process.wait() or 1)
        return outcome

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_S)
        self._process.kill()
        with suppress(OSError), self._process:
            pass  # Closes the pipes and waits.


def serve() -> None:
    backend, parent = sys.argv[1], int(sys.argv[2])
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    # Libraries and trials must not touch the pipes, so those move off the standard streams.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform == "linux":
        with suppress(Exception):  # The same import fails again in the trial, which reports it.
            import_module("loadbench.measure.trial")
            import_module("loadbench.measure.model")
            registry.get(backend).preload()
        gc.freeze()  # Or each trial's first collection would copy every page of these imports.
    stopping: list[int] = []

    def abandoned() -> bool:
        return bool(stopping) or (sys.platform != "win32" and os.getppid() != parent)

    with suppress(EOFError, OSError):
        while not abandoned():
            call, timeout_s = pickle.load(calls)
            signal.signal(signal.SIGTERM, lambda number, frame: stopping.append(number))
            outcome = supervise(call, timeout_s, abandoned)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            pickle.dump(outcome, replies)
            replies.flush()
    os._exit(0)
