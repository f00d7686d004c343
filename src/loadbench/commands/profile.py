"""`loadbench profile`: run the user's script, and measure its training loop."""

import atexit
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import loadbench.report.profile_notices as notices
from loadbench.commands.profile_process import Process, Request
from loadbench.profile import endings
from loadbench.profile.outcome import Outcome
from loadbench.profile.peers import launched_rank
from loadbench.profile.script import Script
from loadbench.util.errors import LoadbenchError
from loadbench.util.redact import redacted

if TYPE_CHECKING:
    from loadbench.schema.results import Results


def profile_script(
    script: Script,
    budget_s: float | None,
    *,
    notify: Callable[[str], None],
    present: Callable[["Results"], None],
) -> int:
    """Run a script, and present the answer.

    Args:
        script: What to run.
        budget_s: The training time to spend. With None the script is only observed.
        notify: Shows a line to the user. Spawned ranks call it too, so it must pickle.
        present: Saves and shows the answer. It is called on rank 0's node alone.

    Returns:
        The status to exit with. A script's own failure keeps its status, whatever else happens.
    """

    def deliver(outcome: Outcome) -> int:
        status = outcome.end.status
        try:
            if outcome.results is not None:
                present(outcome.results)
            elif outcome.problem and (outcome.saw_a_loader or not status):
                raise LoadbenchError(outcome.problem)
        except LoadbenchError as error:
            if not status:
                raise
            notify(f"loadbench: {error}")
        return status

    rank = launched_rank()
    if rank == 0:
        notify(redacted(notices.opening(script.command, budget_s)))
    process = Process(Request(script.command, budget_s, os.getcwd(), notify), rank, deliver)
    # Exit handlers run from last to first, so the script's own still find their processes.
    atexit.register(process.end_leftovers)
    end, error = process.run(script.run)
    if error is not None:
        endings.show(error)
    return process.conclude(end)
