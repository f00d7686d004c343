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
    device_share = 1 - figures.wait_share
    if figures.input_bound:
        verdict = "Your loader starves the model (input-bound)"
    elif figures.stalls_at_epoch_starts:
        verdict = "Your loader is stalled at epoch starts, and then keeps up (compute-bound)"
    else:
        verdict = "Your loader keeps up (compute-bound)"
    return (
        f"{speaker}: {verdict}. Training runs at {figure(figures.images_per_s)} images/s, "
        f"{device_share:.0%} of the {figure(figures.ceiling_images_per_s)} that the model could "
        f"take. Each epoch also waits {duration(figures.epoch_start_s)} for its first batch, "
        f"which is {figures.epoch_start_share:.0%} of the run."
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
