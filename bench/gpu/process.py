"""Run each part in a process of its own, and stop it when its time is up."""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from gpu.context import Context, read_checks
from gpu.outcomes import Check, Outcome, Status, status_of
from gpu.parts import Part

LOG_FILE = "log.txt"
# The end of a log says what went wrong, and this much keeps the JSON file small.
MAX_LOG_CHARACTERS = 100_000
POLL_S = 0.1
# A killed process may stay in the GPU's driver for a while, and must not use up the time.
EXIT_S = 2
# A part must have a GPU to itself. On the CPU no speed is judged, and most time goes on imports.
PARTS_AT_ONCE = {"cuda": 1, "cpu": 2}


def run_parts(
    parts: Sequence[Part],
    outcomes: Mapping[str, Outcome],
    device: str,
    scratch: Path,
    deadline: float,
    save: Callable[[], None],
) -> None:
    """Run each part with its share of the time that is left. Call `save` after every change."""
    waiting = list(parts)
    running: dict[str, RunningPart] = {}
    try:
        while waiting or running:
            unfinished = {part.name for part in waiting} | running.keys()
            ready = [part for part in waiting if unfinished.isdisjoint(part.needs)]
            if ready and len(running) < PARTS_AT_ONCE[device]:
                part = ready[0]
                share = part.weight / sum(each.weight for each in waiting)
                allowed_s = share * (deadline - time.time())
                waiting.remove(part)
                print(f"{part.name}: started, with up to {allowed_s:.0f} s", flush=True)
                context = Context(part.name, device, scratch, deadline=time.time() + allowed_s)
                running[part.name] = RunningPart(part, context, outcomes[part.name], save)
            time.sleep(POLL_S)
            for name in list(running):
                running[name].update()
                if running[name].is_over():
                    running.pop(name).finish()
    finally:
        for interrupted in running.values():
            interrupted.finish()


class RunningPart:
    """A part's process, which making this starts. It fills in the part's `outcome`."""

    def __init__(
        self, part: Part, context: Context, outcome: Outcome, save: Callable[[], None]
    ) -> None:
        self._context = context
        self._outcome = outcome
        self._save = save
        context.folder.mkdir()
        (context.folder / LOG_FILE).touch()
        self._started = time.monotonic()
        spawn = multiprocessing.get_context("spawn")
        self._process = spawn.Process(target=_child, args=(part.run, context))
        self._process.start()

    def update(self) -> None:
        checks = read_checks(self._context.folder)
        if checks != self._outcome.checks:
            self._outcome.checks = checks
            self._save()

    def is_over(self) -> bool:
        return not self._process.is_alive() or self._context.seconds_left() <= 0

    def finish(self) -> None:
        """Stop the process if it still runs, and judge the part."""
        outcome = self._outcome
        exit_code = self._process.exitcode
        _stop(self._process)
        outcome.seconds = round(time.monotonic() - self._started, 1)
        _conclude(outcome, self._context, exit_code)
        self._save()
        print(f"{outcome.name}: {outcome.status.value}, after {outcome.seconds:.0f} s", flush=True)


def _child(run: Callable[[Context], None], context: Context) -> None:
    with (context.folder / LOG_FILE).open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    # Spawning hands its start method down, and a DataLoader here should start as a user's does.
    multiprocessing.set_start_method(None, force=True)
    with context.attempt("The part"):
        run(context)


def _stop(process: BaseProcess) -> None:
    """End a part with all that it started, which would otherwise keep the GPU from the next."""
    if not process.is_alive():
        return
    root = psutil.Process(process.pid)
    for member in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.join(EXIT_S)


def _conclude(outcome: Outcome, context: Context, exit_code: int | None) -> None:
    checks = read_checks(context.folder)
    if exit_code is None:
        detail = f"It was stopped after {outcome.seconds:.0f} s."
        checks.append(Check("The part", Status.UNFINISHED, detail))
    elif exit_code:
        detail = f"Its process ended with status {exit_code}."
        checks.append(Check("The part", Status.FAILED, detail))
    elif not checks:
        checks.append(Check("The part", Status.FAILED, "It checked nothing."))
    outcome.checks = checks
    outcome.status = status_of(checks)
    outcome.log = (context.folder / LOG_FILE).read_text(errors="replace")[-MAX_LOG_CHARACTERS:]
    for path in sorted(context.folder.glob("*/results.json")):
        outcome.results[path.parent.name] = json.loads(path.read_text())
