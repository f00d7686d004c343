"""A watched loop as a results file, and the fixes that are predicted for it."""

import sys
from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any

from loadbench.advise.fixes import Fix, Situation, loader_cores, predict_fixes
from loadbench.profile.loading import Loading
from loadbench.profile.speeding import speeding_of
from loadbench.profile.timeline import LoopFigures, Pace, Timeline
from loadbench.system.cpu import core_budget

if TYPE_CHECKING:
    from loadbench.schema.machine import Finding
    from loadbench.schema.results import Results


def watched_fixes(timeline: Timeline, figures: LoopFigures, loader: object) -> list[Fix]:
    """Predict what would speed up a loop. Only a DataLoader has settings to change."""
    inner = _data_loader(loader)
    if inner is None or not (figures.pace is Pace.INPUT or figures.stalls_at_epoch_starts):
        return []
    loading = Loading.of(inner)
    steady_s = 1 / figures.images_per_s
    native_share = 0.0
    if figures.input_bound:
        speeding = speeding_of(inner)
        native_share = float(bool(speeding.fast_steps) and not speeding.runs_user_code)
    # In the wait for a first batch, every worker loads one, which is no loss.
    starts = timeline.epoch_starts
    stall_s = starts.wait_s
    if figures.input_bound:
        stall_s -= loading.cycle_steps * starts.images * steady_s
    start_s = max(stall_s, 0.0) / (starts.images + timeline.steady_state().images)
    restart_s = 0.0
    # A loop that loses more within its epochs has other things to fix.
    starts_cost_most = figures.epoch_start_share > figures.wait_share
    if starts_cost_most and loading.workers and not loading.persistent_workers:
        restart_s = start_s
    situation = Situation(
        workers=loading.workers,
        cores=loader_cores(core_budget(), on_gpu=timeline.activity is not None),
        step_s=1 / figures.ceiling_images_per_s,
        native_share=native_share,
        start_s=start_s,
        restart_s=restart_s,
    )
    return predict_fixes(situation.running_at(steady_s))


def as_results(
    timeline: Timeline,
    figures: LoopFigures,
    loader: object,
    *,
    model_label: str,
    label: Callable[[Loading], str],
    findings: tuple["Finding", ...],
) -> "Results":
    """Describe a timed loop as a script that was only observed. The keywords are its words."""
    # These load pydantic, which a loop that saves nothing should not wait for.
    from loadbench.profile.measured import Ending, Measured, Window
    from loadbench.profile.stored import script_results
    from loadbench.schema.data import DataInfo

    inner = _data_loader(loader)
    loading = Loading(workers=getattr(loader, "num_workers", 0))
    if inner is not None:
        loading = Loading.of(inner)
    measured = Measured(
        command=(),
        loader=inner,
        origin=None,
        as_written=loading,
        epoch_steps=None,  # The rates that `watch` gives are those within epochs.
        windows=(Window(loading, round=0, blocks=tuple(timeline.blocks)),),
        figures=figures,
        gpu=timeline.activity.device if timeline.activity else None,
        ending=Ending.FINISHED,
    )
    results = script_results(measured, model_label=model_label, label=label, findings=findings)
    records = []
    for record in results.records:
        assert record.measurement
        start = {"epoch_start_s": figures.epoch_start_s}
        measurement = record.measurement.model_copy(update=start)
        records.append(record.model_copy(update={"measurement": measurement}))
    data = DataInfo.opaque(*_name_and_samples(timeline, loader))
    return results.model_copy(update={"command": "watch", "data": data, "records": tuple(records)})


def _data_loader(loader: object) -> Any:
    """Return the DataLoader that this is, or that it wraps as timm's does, or else None."""
    torch_data = sys.modules.get("torch.utils.data")
    for candidate in (loader, getattr(loader, "loader", None)):
        if torch_data and isinstance(candidate, torch_data.DataLoader):
            return candidate
    return None


def _name_and_samples(timeline: Timeline, loader: object) -> tuple[str, int]:
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, Sized):
        return type(dataset).__name__, len(dataset)
    images = timeline.steady_state().images + timeline.epoch_starts.images
    samples = images // timeline.epoch_starts.steps
    if dataset is None:
        return type(loader).__name__, samples
    return type(dataset).__name__, samples
