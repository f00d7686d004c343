"""What `sweep`, `run` and `scale` share: plan, run the trials, advise, and write the reports."""

import time
from contextlib import ExitStack, closing
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from loadbench import __version__
from loadbench.commands.finished import Finished
from loadbench.commands.output import Output
from loadbench.commands.progress import Progress
from loadbench.commands.ranks import Ranks
from loadbench.commands.resume import continued
from loadbench.measure.runner import Runner
from loadbench.measure.team import Team
from loadbench.planning.pipelines import stock_shared_bytes
from loadbench.planning.plan import Planned
from loadbench.report import forms
from loadbench.report.document import advise
from loadbench.report.findings import data_findings, machine_findings
from loadbench.schema import results as stored
from loadbench.schema.cluster import Member
from loadbench.schema.record import Record
from loadbench.schema.results import Command, Results
from loadbench.schema.trial import Trial
from loadbench.search.reruns import MakeSearch, Reruns
from loadbench.search.scale import ScaleSearch
from loadbench.search.search import Search
from loadbench.settings import Settings
from loadbench.util.files import locked
from loadbench.util.redact import redacted_config


def run_trials(
    command: Command,
    settings: Settings,
    folder: Path | None,
    progress: Progress,
    team: Team | None,
    earlier: Results | None = None,
) -> Results:
    """Plan a run and take it to its end, saving after each trial. It goes on from `earlier`."""
    started = time.monotonic()
    with closing(Runner()) as runner, ExitStack() as locks:
        # A folder that exists is locked at once; a new one is made only if the plan is sound.
        if folder and folder.is_dir():
            locks.enter_context(locked(folder, wait=False))
        ranks = Ranks(team, runner)
        planned, members = ranks.plan(settings, command == "sweep", progress.status)
        results = _empty_results(command, planned, members)
        if earlier:
            results = continued(earlier, results)
        if folder and not folder.is_dir():
            folder.mkdir(parents=True)
            locks.enter_context(locked(folder, wait=False))
        if not settings.budget:  # The default budget is for trials; a given one is for all.
            started = time.monotonic()

        def elapsed_s() -> float:
            return time.monotonic() - started

        def run(trial: Trial, round_number: int) -> Record:
            progress.starting(trial, reruns.results, elapsed_s())
            return ranks.run(results.plan.job, trial, round_number)

        def on_record(so_far: Results) -> None:
            if folder:
                stored.save(so_far, folder)
            progress.recorded(so_far)

        progress.planned(results)
        make_search: MakeSearch = Search
        if command == "scale":
            make_search = partial(ScaleSearch, try_remedies=not settings.skip_remedies)
        reruns = Reruns(results, run, elapsed_s, on_record, strict_budget=bool(settings.budget))
        results = reruns.finish(make_search)
        if folder:
            stored.save(results, folder)
        return results


def conclude(results: Results, output: Output) -> Finished:
    """Work out the advice, and write the reports beside the results."""
    advice = advise(results)
    if output.folder:
        forms.write_reports(output.folder, advice, results, trace=output.trace)
    return Finished(results, advice, output.folder)


def _empty_results(command: Command, planned: Planned, members: tuple[Member, ...]) -> Results:
    plan = planned.plan
    data = planned.workload.info
    start = plan.baseline or next(plan.grid())
    shared_bytes = stock_shared_bytes(start.workers, start.compute.batch_size, plan.job.image_size)
    findings = [*machine_findings(planned.machine, start.workers, shared_bytes), *planned.findings]
    if planned.settings.data:
        findings += data_findings(data, planned.machine, plan.job.image_size)
    return Results(
        loadbench_version=__version__,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command=command,
        config=redacted_config(planned.settings.stored()),
        machine=planned.machine,
        members=members,
        data=data,
        storage=planned.storage,
        findings=tuple(findings),
        plan=plan,
    )
