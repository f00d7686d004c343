"""A whole run: plan it, search, and save after each trial."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from loadbench.commands.ranks import Ranks
from loadbench.measure.runner import Runner
from loadbench.measure.team import Team
from loadbench.schema import results as stored
from loadbench.schema.record import Record
from loadbench.schema.results import RESULTS_FILE, Command, Results
from loadbench.schema.trial import Trial
from loadbench.search.scale import ScaleSearch
from loadbench.search.search import Search
from loadbench.settings.config import Config
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.files import locked
from loadbench.util.redact import redacted_config

RESULTS_HOME = Path("loadbench-results")


class Watcher(Protocol):
    """Hears how a run is going."""

    def status(self, text: str) -> None: ...

    def planned(self, results: Results) -> None: ...

    def starting(self, trial: Trial, results: Results, elapsed_s: float) -> None: ...

    def recorded(self, results: Results) -> None: ...


def new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (RESULTS_HOME / (stamp if n == 1 else f"{stamp}-{n}") for n in range(1, 1000))
    return next(name for name in names if not name.exists())


def refuse_to_overwrite(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Give a folder.")
    if (out / RESULTS_FILE).exists():
        raise UsageError(
            f"{out} already holds results. Choose another --out, or add --overwrite "
            "(or --resume, for a sweep)."
        )


def resumed_config(earlier: Results, config: Config) -> Config:
    """The earlier run's settings. Only the budget may be changed."""
    if earlier.command != "sweep":
        raise UsageError(
            f"these results are from `{earlier.command}`, and only a sweep can be resumed."
        )
    for key, value in redacted_config(config).items():
        if key != "budget" and earlier.config.get(key) != value:
            raise UsageError(
                f"{key} differs from the sweep that is being resumed. Leave it out, or start a "
                "new sweep with another --out."
            )
    return earlier.config | config


def execute(
    config: Config,
    out: Path | None,
    watcher: Watcher,
    command: Command,
    *,
    team: Team | None = None,
    earlier: Results | None = None,
) -> Results:
    started = time.monotonic()
    with closing(Runner()) as runner, ExitStack() as stack:
        if out and out.is_dir():
            stack.enter_context(locked(out, wait=False))
        ranks = Ranks(team, runner)
        prepared = ranks.prepare(config, command, watcher.status)
        results = _joined(earlier, prepared.results) if earlier else prepared.results
        if out and not out.is_dir():
            out.mkdir(parents=True)
            stack.enter_context(locked(out, wait=False))
        if "budget" not in config:  # The default budget is for trials; a given one is for all.
            started = time.monotonic()

        def elapsed_s() -> float:
            return time.monotonic() - started

        def save(results: Results) -> None:
            if out:
                stored.save(results, out)

        def run(trial: Trial, number: int) -> Record:
            watcher.starting(trial, search.results, elapsed_s())
            return ranks.run(results.plan.job, trial, number)

        def recorded(results: Results) -> None:
            save(results)
            watcher.recorded(results)

        watcher.planned(results)
        search = (ScaleSearch if command == "scale" else Search)(results, run, elapsed_s, recorded)
        finished = search.finish()
        save(finished)
        return finished


def _joined(earlier: Results, now: Results) -> Results:
    """The earlier records, provided that new ones would be comparable with them."""
    pairs = {
        "the data": (earlier.data.fingerprint, now.data.fingerprint),
        "the number of usable cores": (earlier.machine.cores, now.machine.cores),
        "the processor": (earlier.machine.cpu, now.machine.cpu),
        "the accelerator": (
            (earlier.machine.gpu, earlier.plan.job),
            (now.machine.gpu, now.plan.job),
        ),
        "the number of ranks": (len(earlier.members), len(now.members)),
        "the set of backends": (earlier.plan.candidates, now.plan.candidates),
    }
    for name, (before, after) in pairs.items():
        if before != after:
            raise LoadbenchError(
                f"{name} has changed since that sweep. Start a new one with another --out."
            )
    plan = earlier.plan.model_copy(update={"budget_s": now.plan.budget_s})
    return earlier.model_copy(update={"plan": plan, "config": now.config, "finished": False})
