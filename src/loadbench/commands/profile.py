"""`loadbench profile`: run the user's script, and measure its training loop."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import loadbench.report.profile_notices as notices
from loadbench.profile import leftovers
from loadbench.profile.director import one_line
from loadbench.profile.endings import End, end_by
from loadbench.profile.harvest import harvest
from loadbench.profile.hooks import listening, unheard
from loadbench.profile.measured import Ending, Hindrance, Measured
from loadbench.profile.peers import launched_rank
from loadbench.profile.script import Script
from loadbench.profile.session import ScriptEnded, Session
from loadbench.util.errors import LoadbenchError
from loadbench.util.redact import redacted

# By then most scripts have indexed their data and built their model.
PATIENCE_S = 180.0


class Profiling:
    """One run of a script under loadbench."""

    def __init__(
        self,
        script: Script,
        budget_s: float | None,
        *,
        notify: Callable[[str], None],
        present: Callable[[Measured], None],
    ) -> None:
        """Prepare to run a script.

        Args:
            script: What to run.
            budget_s: The training time to spend. With None the script is only observed.
            notify: Shows a line to the user.
            present: Saves and shows the answer. Only rank 0 calls it.
        """
        self._script = script
        self._budget_s = budget_s
        self._notify = notify
        self._present = present
        self._session = Session(budget_s, self._on_hindrance, self._conclude_in_place)
        self._pid = os.getpid()
        self._folder = os.getcwd()
        self._import_path = list(sys.path)
        self._streams = (sys.stdout, sys.stderr)

    def run(self) -> int:
        """Run the script, present the answer, and return the status to exit with."""
        if not launched_rank():
            self._notify(redacted(notices.opening(self._script.command, self._budget_s)))
        # Exit handlers run from last to first, so the script's own still find their processes.
        atexit.register(self._end_leftovers)
        with listening(self._session), self._speaking_up_if_idle():
            end = self._run_script()
        if os.getpid() != self._pid:  # The script forked, and this is the child.
            sys.stdout.flush()
            os._exit(end.status)
        try:
            return self._conclude(end)
        finally:
            if end.ending is Ending.ANSWERED:
                leftovers.exit_soon(end.status)

    def _run_script(self) -> End:
        try:
            self._script.run()
        except ScriptEnded:
            return End(Ending.ANSWERED, 0)
        except BaseException as error:
            # What a script does about being ended, such as exiting with an error, is not its fault.
            if self._session.has_answer:
                return End(Ending.ANSWERED, 0)
            return end_by(error)
        if self._session.has_answer:
            return End(Ending.ANSWERED, 0)
        return End(Ending.FINISHED, 0)

    def _conclude(self, end: End) -> int:
        """Present the answer. A script's own failure keeps its status, whatever becomes of that."""
        sys.stdout.flush()
        sys.stdout, sys.stderr = self._streams
        try:
            measured = self._harvest(end.ending)
            os.chdir(self._folder)
            sys.path[:] = self._import_path
            if self._session.peers.rank == 0:
                self._answer(measured, end)
        except LoadbenchError as error:
            if not end.status:
                raise
            self._notify(f"loadbench: {error}")
        return end.status

    def _harvest(self, ending: Ending) -> Measured | None:
        session = self._session
        session.peers.leave()
        try:
            for loop in session.loops:
                if not loop.in_background:  # Its thread may be waiting for them at this moment.
                    loop.stop_workers()
            return harvest(session, self._script.command, ending)
        except Exception as error:
            raise LoadbenchError(notices.no_answer(one_line(error))) from error

    def _answer(self, measured: Measured | None, end: End) -> None:
        if measured is not None:
            self._present(measured)
        elif end.status:
            return  # The script's own error says why there is nothing.
        elif self._session.fault is not None:
            raise LoadbenchError(notices.no_answer(one_line(self._session.fault)))
        elif self._session.loops:
            raise LoadbenchError(notices.TOO_FEW_STEPS)
        else:
            raise LoadbenchError(notices.NEVER_ITERATED)

    def _conclude_in_place(self) -> None:
        """Answer and exit from within a script that catches every attempt to end it."""
        status = 1
        try:
            with unheard():
                status = self._conclude(End(Ending.ANSWERED, 0))
        except LoadbenchError as error:
            self._notify(f"Error: {error}")
        finally:
            leftovers.exit_now(status)

    def _end_leftovers(self) -> None:
        # A script that reached its own end may mean its processes to outlive it.
        if self._session.has_answer and os.getpid() == self._pid:
            leftovers.end_descendants()

    def _on_hindrance(self, hindrance: Hindrance, fault: str | None, runs_on: bool) -> None:
        if self._session.peers.rank == 0 or fault:
            self._notify(notices.only_observing(hindrance, fault, runs_on))

    @contextmanager
    def _speaking_up_if_idle(self) -> Iterator[None]:
        """A script whose training loop is never seen could otherwise train for days in silence."""

        def speak_up() -> None:
            if self._session.director is None and not launched_rank():
                self._notify(notices.NONE_SO_FAR)

        timer = threading.Timer(PATIENCE_S, speak_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
