"""Name what holds back a user's own loop."""

from typing import Literal

from loadbench.schema.base import Frozen
from loadbench.schema.diagnosis import Diagnosis, StageKind
from loadbench.schema.loop import Loop


class Cause(Frozen):
    """The part of loading that costs a loop the most."""

    kind: StageKind | Literal["epoch-start", "copy"]
    name: str
    waits: bool
    """Whether it mostly waits. More workers than cores help then, and not when it computes."""
    share: float
    """A stage's share of a sample's time. For the other kinds, a share of the whole run."""


def costliest_stage(diagnosis: Diagnosis | None) -> Cause | None:
    """Return the stage that takes the longest, if the stages were timed."""
    if not diagnosis or not diagnosis.cpu_s + diagnosis.wait_s:
        return None
    stage = max(diagnosis.stages, key=lambda stage: stage.total_s)
    return Cause(
        kind=stage.kind,
        name=stage.name,
        waits=stage.wait_s > stage.cpu_s,
        share=stage.total_s / (diagnosis.cpu_s + diagnosis.wait_s),
    )


def start_share(loop: Loop, images_per_s: float) -> float:
    """Return the share of the time that goes on epoch starts, at a rate that includes them."""
    if not loop.epoch_images:
        return 0.0
    return min(loop.start_s * images_per_s / loop.epoch_images, 1.0)
