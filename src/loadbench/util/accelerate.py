"""Notice that accelerate is preparing a loader. Importing this does not load accelerate."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class Preparation:
    """A call of `Accelerator.prepare_data_loader` that is under way."""

    accelerator: Any
    device_placement: bool
    """Whether batches are to be moved to the accelerator's device."""


def preparation_in(frame: FrameType) -> Preparation | None:
    """Recognise the frame that reads a loader's `_is_accelerate_prepared`.

    accelerate puts a plain DataLoader in the place of any other, and has no hook for a loader
    that is more than its dataset and sampler. It reads that attribute first, and keeps a loader
    for which it is true.
    """
    accelerate = sys.modules.get("accelerate")
    caller = frame.f_locals.get("self")
    if accelerate is None or not isinstance(caller, accelerate.Accelerator):
        return None
    if frame.f_code.co_name != "prepare_data_loader":
        return None
    device_placement = frame.f_locals.get("device_placement")
    if device_placement is None:
        device_placement = caller.device_placement
    return Preparation(caller, device_placement)
