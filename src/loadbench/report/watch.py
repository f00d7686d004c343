"""What `loadbench.watch` says. The user's script imports this, so it must stay light."""

from typing import TYPE_CHECKING

from loadbench.profile.timeline import LoopFigures
from loadbench.util.formatting import duration, figure

if TYPE_CHECKING:
    from loadbench.schema.machine import Finding

MODEL_LABEL = "your model"
LOADER_LABEL = "your loader"
NOTES = ("This is one process, so its intervals rest on an assumed spread.",)


def verdict_line(figures: LoopFigures, rank: int) -> str:
    """Say what limits the loop, in the line that is printed after a pass."""
    speaker = "loadbench"
    if rank:
        speaker = f"loadbench, rank {rank}"
    return (
        f"{speaker}: {_verdict(figures)} at {figure(figures.images_per_s)} images/s (measured). "
        f"The device waits for data {figures.wait_share:.0%} of the time within an epoch, and "
        f"{duration(figures.epoch_start_s)} at its start, which is "
        f"{figures.epoch_start_share:.0%} of the run."
    )


def findings(figures: LoopFigures) -> tuple["Finding", ...]:
    """List what the saved results must say, because their rates do not show it."""
    from loadbench.schema.machine import Finding

    if not figures.stalls_at_epoch_starts:
        return ()
    stall = Finding(
        topic="your loop",
        text=f"waiting for each epoch's first batch takes {figures.epoch_start_share:.0%} of the "
        "run, which the rates leave out",
        fix="Keep the workers between epochs, with persistent_workers=True.",
    )
    return (stall,)


def _verdict(figures: LoopFigures) -> str:
    if figures.input_bound:
        return "input-bound"
    if figures.stalls_at_epoch_starts:
        return "stalled at epoch starts, and then compute-bound"
    return "compute-bound"
