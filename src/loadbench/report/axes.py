"""The words and the code for each axis of the training step.

An axis needs no entry in `WORDINGS`. Without one it gets a plain title, and a comment in the
snippets that says to set it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from loadbench.schema.axes import AXES, Compute, Value
from loadbench.util.formatting import flag_value

_LOSS = "loss = torch.nn.functional.cross_entropy(model(images), labels)"
_UPDATE = "loss.backward()\noptimizer.step()"
_SCALED_UPDATE = "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
_SCALER = """\
# Measured with the full script's fused optimizer. With an unfused one, each step waits for the GPU.
scaler = torch.amp.GradScaler(device)"""
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}

PLAIN_STEP = f"{_LOSS}\n{_UPDATE}"


@dataclass(frozen=True, kw_only=True)
class AxisWording:
    """What to say and to paste for one value of an axis. Every part is optional."""

    title: str = ""
    """In a recommendation's title, starting in lower case, if not `plain_title`."""
    cost: str = ""
    rebuilds_loader: bool = False
    """Whether a change of this axis is made where the loader is created."""
    loader_arguments: dict[str, Value] = field(default_factory=dict)
    """For `create_loader`."""
    to_argument: str = ""
    """For the `to` calls that move the model and the images."""
    model_line: str = ""
    """Runs once the model is on its device."""
    change_line: str = ""
    """Changes a model that is set up for another value, where `model_line` does not."""
    change_batch_line: str = ""
    """Changes each batch of a loop that is set up for another value."""
    setup_line: str = ""
    """Runs once, before the loop."""
    step: str = ""
    """Takes the place of `PLAIN_STEP`."""
    timm_flags: tuple[str, ...] | None = ()
    """For timm's train.py. None if it cannot be told this value."""


def _batch_size(size: int) -> AxisWording:
    return AxisWording(
        title=f"use batches of {size}",
        cost="Changes the optimisation; retune the learning rate.",
        rebuilds_loader=True,
    )


def _amp(precision: str) -> AxisWording:
    if precision == "off":
        return AxisWording(title="turn AMP off", step=PLAIN_STEP)
    dtype = _DTYPES[precision]
    setup_line = ""
    update = _UPDATE
    if precision == "fp16":  # Its small gradients would round to zero unless they were scaled.
        setup_line = _SCALER
        update = _SCALED_UPDATE
    return AxisWording(
        title=f"train with AMP ({precision})",
        cost="Changes the numerics; check accuracy once.",
        setup_line=setup_line,
        step=f"with torch.autocast(device, dtype=torch.{dtype}):\n    {_LOSS}\n{update}",
        timm_flags=("--amp", "--amp-dtype", dtype),
    )


def _channels_last(is_on: bool) -> AxisWording:
    layout = "channels_last" if is_on else "contiguous_format"
    argument = f"memory_format=torch.{layout}"
    change = AxisWording(
        change_line=f"model = model.to({argument})",
        change_batch_line=f"images = images.contiguous({argument})",
    )
    if not is_on:
        return change
    return replace(
        change,
        loader_arguments={"channels_last": True},
        to_argument=argument,
        timm_flags=("--channels-last",),
    )


def _tf32(is_on: bool) -> AxisWording:
    line = f"torch.backends.cuda.matmul.allow_tf32 = {is_on}"
    if not is_on:
        return AxisWording(title="turn TF32 off in matrix products", change_line=line)
    # timm's train.py always allows it, and so needs no flag.
    return AxisWording(
        title="allow TF32 in matrix products",
        cost="Rounds the inputs of matrix products; check accuracy once.",
        setup_line=f"{line}  # In place of any fp32_precision.",
    )


def _compile(is_on: bool) -> AxisWording:
    if not is_on:
        return AxisWording(
            change_line='model = getattr(model, "_orig_mod", model)  # Or leave out torch.compile.'
        )
    return AxisWording(
        cost="Compiling delays the first step, often by minutes.",
        model_line="model = torch.compile(model)",
        timm_flags=("--torchcompile",),
    )


WORDINGS: dict[str, Callable[[Any], AxisWording]] = {
    "batch_size": _batch_size,
    "amp": _amp,
    "channels_last": _channels_last,
    "tf32": _tf32,
    "compile": _compile,
}


def axis_wording(axis: str, value: Value) -> AxisWording:
    """Look up the words and the code for one value of an axis."""
    if axis in WORDINGS:
        return WORDINGS[axis](value)
    # Pasted code must not pass for the measured setting while it leaves part of that out.
    reminder = f"# As in the measured run, {plain_title(axis, value)}."
    if value == AXES[axis].default:
        return AxisWording(change_line=reminder)
    return AxisWording(model_line=reminder, timm_flags=None)


def compute_wordings(compute: Compute) -> list[AxisWording]:
    """Look up the words and the code for every axis of a step."""
    return [axis_wording(axis, value) for axis, value in vars(compute).items()]


def plain_title(name: str, value: Value) -> str:
    """Tell the user to give any setting a value, as in "turn compile on"."""
    if isinstance(value, bool):
        return f"turn {name} {flag_value(value)}"
    return f"set {name} to {value}"
