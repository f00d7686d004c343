"""Show a run as it goes: a line for each trial, and the time left."""

import time
from statistics import fmean

from rich.console import Console
from rich.status import Status
from rich.text import Text

from loadbench.analysis.scaling import layout_warnings
from loadbench.report.phrases import emulation_notice
from loadbench.schema.results import Results
from loadbench.schema.trial import Exchange, Trial
from loadbench.util.formatting import count, duration, figure, printable

# A log gets no status this early, so that a quick error stands alone.
QUIET_S = 2


class RunProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        # Slowly: drawing takes CPU from the trial.
        self._spinner = Status("", console=self._console, refresh_per_second=2, speed=0.2)
        self._left, self._quiet_until = "", time.monotonic() + QUIET_S

    def status(self, text: str) -> None:
        if self._console.is_terminal:
            self._spinner.update(Text(text))
            self._spinner.start()
        elif time.monotonic() > self._quiet_until:
            self._line(text)

    def planned(self, results: Results) -> None:
        if emulation := results.plan.job.emulation:
            self._line(emulation_notice(emulation.name, emulation.by_default), "yellow")
        for warning in layout_warnings(results.members):
            self._line(warning, "yellow")
        if results.command == "sweep":
            for note in (*results.data.notes, *results.plan.notes):
                self._line(note, "dim")

    def starting(self, trial: Trial, results: Results, elapsed_s: float) -> None:
        plan, done = results.plan, results.records
        self._left = ""
        if plan.exhaustive and done and results.command != "scale":
            to_go = max(sum(1 for _ in plan.grid()) * plan.repeats - len(done), 1)
            left_s = to_go * fmean(record.wall_s for record in done)
            self._left = f"about {duration(min(left_s, (plan.budget_s or 1e9) - elapsed_s))} left"
        elif plan.budget_s:
            self._left = f"at most {duration(max(plan.budget_s - elapsed_s, 1))} left"
        if self._console.is_terminal:
            self.status(f"{_describe(trial, results)}  {self._left}")

    def recorded(self, results: Results) -> None:
        record = results.records[-1]
        outcome = f"{figure(record.images_per_s)} images/s" if record.images_per_s else "done"
        if record.trial.kind == "train" and results.plan.job.emulation:
            outcome += ", emulated"
        if record.failure:
            outcome = f"{record.status}: {record.failure.cause}"
        left = f" [{self._left}]" if self._left and not self._console.is_terminal else ""
        self._line(
            f"{_describe(record.trial, results)}: {outcome}{left}",
            "red" if record.failure else "dim",
        )

    def close(self) -> None:
        self._spinner.stop()

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))


def _describe(trial: Trial, results: Results) -> str:
    setting, label = trial.setting, results.plan.candidate(trial.setting.pipeline).label
    loader, compute = (
        f"{label}, {count(setting.workers, 'worker')}",
        setting.compute.label(
            batch=setting.compute.batch_size != results.plan.computes[0].batch_size
        ),
    )
    what = {"ceiling": compute, "supply": loader, "train": f"{loader}, {compute}", "stages": label}
    extras = [count(trial.ranks, "rank")] if trial.ranks else []
    extras += [
        f"{key}={v}" for key, v in vars(trial.exchange).items() if v != getattr(Exchange(), key)
    ]
    return f"{trial.kind:<7} {', '.join([what.get(trial.kind, results.plan.job.model), *extras])}"
