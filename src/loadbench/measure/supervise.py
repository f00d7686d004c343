"""Call a function in a fresh process, watch it, and leave nothing of it behind."""

import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from loadbench.system import processes
from loadbench.system.cgroup import Cgroups

POLL_S = 0.05
# Reading PSS walks page tables, so it is allowed this share of one core.
PSS_DUTY = 0.005
LOG_TAIL_BYTES = 4000
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36

_pulse: Path | None = None
_last_beat_s = 0.0


@dataclass
class Outcome:
    value: Any = None
    error: str | None = None
    """The exception's type and message."""
    exit_code: int | None = 0
    """Negative for a signal; None if it made no progress and was stopped."""
    log: str = ""
    library_logs: str = ""
    """The ends of the *.log files that libraries wrote in the temporary folder."""
    oom_killed: bool = False
    pss_bytes: int | None = None
    shared_bytes: int | None = None

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and self.error is None


def beat() -> None:
    """Tell the supervisor that the call is making progress."""
    global _last_beat_s
    if _pulse and (now := time.monotonic()) > _last_beat_s + 4 * POLL_S:
        _last_beat_s = now
        _pulse.write_text(str(now))


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def supervise(call: bytes, timeout_s: float, abandoned: Callable[[], bool]) -> Outcome:
    """Run a pickled function of no arguments. It is stopped after `timeout_s` without a `beat`."""
    # Only Linux can safely fork a process that has loaded these libraries.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphaned workers become our children, and can be found.
    groups, outcome, pids = Cgroups(), Outcome(), set()
    kills, shared = groups.oom_kills(), processes.shared_memory()
    with tempfile.TemporaryDirectory(prefix="lb", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for file in ("pulse", "log"):
            (folder / file).touch()
        child = context.Process(target=_child, args=(call, folder))
        try:
            child.start()
            pulse, deadline, next_pss = "", time.monotonic() + timeout_s, time.monotonic() + 1
            while child.is_alive() and (now := time.monotonic()) < deadline and not abandoned():
                if pulse != (pulse := (folder / "pulse").read_text()):
                    deadline = now + timeout_s
                if shared and (current := processes.shared_memory()):
                    outcome.shared_bytes = max(outcome.shared_bytes or 0, shared[1] - current[1])
                if now > next_pss:
                    tree = processes.tree()
                    pids |= {process.pid for process in tree}
                    outcome.pss_bytes = (
                        max(outcome.pss_bytes or 0, processes.pss_bytes(tree) or 0) or None
                    )
                    next_pss = now + max((time.monotonic() - now) / PSS_DUTY, 1)
                time.sleep(POLL_S)
            outcome.exit_code = child.exitcode
            if outcome.exit_code is None and sys.platform != "win32":
                os.kill(child.pid, signal.SIGUSR1)  # It logs where it is stuck.
                child.join(4 * POLL_S)
        finally:
            if child.pid:
                child.kill()
                child.join()
                _clear_away(pids | {child.pid})
        if outcome.exit_code == 0:
            result = folder / "result"
            left = (None, "SystemExit: the process ended without a result")
            outcome.value, outcome.error = (
                pickle.loads(result.read_bytes()) if result.exists() else left
            )
        outcome.log = _tail(folder / "log")
        outcome.library_logs = "".join(map(_tail, folder.glob("*.log")))
    outcome.oom_killed = groups.oom_kills() > kills
    return outcome


def _tail(path: Path) -> str:
    return path.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace")


def _child(call: bytes, folder: Path) -> None:
    global _pulse
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL if sys.platform == "linux" else 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _pulse, tempfile.tempdir = folder / "pulse", str(folder)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(2, all_threads=False)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, 2)
    try:
        result = pickle.dumps((pickle.loads(call)(), None))
    except BaseException as error:
        traceback.print_exc()
        result = pickle.dumps((None, f"{type(error).__name__}: {error}"))
    (folder / "result").write_bytes(result)
    sys.stderr.flush()
    os._exit(0)  # Libraries' exit handlers are slow, and some hang.


def _clear_away(pids: set[int]) -> None:
    """End every process below this one, and remove the shared memory that torch named for them."""
    for _ in range(10):  # A process may fork as its parent is being ended.
        if not (left := processes.tree()[1:]):
            break
        for process in left:
            pids.add(process.pid)
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, timeout=1)
    for pid in pids:
        for file in Path(processes.SHARED_MEMORY).glob(f"torch_{pid}_*"):
            file.unlink(missing_ok=True)
