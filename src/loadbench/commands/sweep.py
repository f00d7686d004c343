"""`loadbench sweep`: search the grid, or go on with a sweep that was stopped."""

from dataclasses import replace

from loadbench.analysis.spoilt import awaits_quiet
from loadbench.commands.finished import Finished
from loadbench.commands.measuring import conclude, run_trials
from loadbench.commands.output import RESULTS_HOME, Output
from loadbench.commands.progress import Progress
from loadbench.commands.ranks import lead_or_follow
from loadbench.commands.resume import resumed_settings
from loadbench.measure.team import Team
from loadbench.report.progress import resume_hint
from loadbench.schema import results as stored
from loadbench.schema.results import RESULTS_FILE, Results
from loadbench.settings import Settings
from loadbench.util.errors import UsageError
from loadbench.util.redact import redacted_config


def sweep(
    settings: Settings, output: Output, progress: Progress, resume: bool = False
) -> Finished | None:
    """Run a sweep and write its reports. Under torchrun, every rank but 0 returns None."""
    if resume and output.overwrite:
        raise UsageError("--resume keeps the earlier results, and --overwrite does not. Use one.")

    def lead(team: Team | None) -> tuple[Results, Output]:
        if resume and not _is_first_attempt(settings, output):
            return _resume(settings, output, progress, team)
        new_output = output.with_folder()
        new_output.refuse_to_overwrite()
        return _search(settings, new_output, progress, team), new_output

    outcome = lead_or_follow(settings, lead)
    if not outcome:
        return None
    finished = conclude(*outcome)
    finished.require_a_measurement()
    return finished


def _is_first_attempt(settings: Settings, output: Output) -> bool:
    """A job that is restarted with its whole command may have had nothing to save yet."""
    if not output.folder or not settings.stored():
        return False
    return not (output.folder / RESULTS_FILE).exists()


def _resume(
    settings: Settings, output: Output, progress: Progress, team: Team | None
) -> tuple[Results, Output]:
    file = stored.locate(output.folder or RESULTS_HOME)
    output = replace(output, folder=file.parent)
    earlier = stored.load(file.parent)
    settings = resumed_settings(earlier, settings)
    is_done = earlier.finished and not awaits_quiet(earlier)
    if is_done and settings.budget == Settings.from_stored(earlier.config).budget:
        return earlier, output
    return _search(settings, output, progress, team, earlier), output


def _search(
    settings: Settings,
    output: Output,
    progress: Progress,
    team: Team | None,
    earlier: Results | None = None,
) -> Results:
    try:
        return run_trials("sweep", settings, output.folder, progress, team, earlier)
    except KeyboardInterrupt:
        if output.folder and (output.folder / RESULTS_FILE).exists():
            config = settings.stored()
            # Credentials are not stored, so a URL that has them must be given again.
            progress.notice(resume_hint(output.folder, redacted_config(config) != config))
        raise
