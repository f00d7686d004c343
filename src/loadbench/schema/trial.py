"""What is measured: a trial runs one setting, and a setting has a pipeline and a training step.

Each of these is a small, frozen, hashable value.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from loadbench.schema.axes import Amp, Compute, Value
from loadbench.schema.data import Format

Normalize = Literal["workers", "device"]


def _as_pairs(options: object) -> object:
    if isinstance(options, dict):
        return tuple(options.items())
    return options


OptionPairs = Annotated[
    tuple[tuple[str, Value], ...],
    BeforeValidator(_as_pairs),
    PlainSerializer(lambda pairs: dict(pairs), return_type=dict[str, Value]),
]
"""Names and values: pairs in memory, so that they can be hashed, and an object in JSON."""


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """A backend with all its choices made, but for the number of workers."""

    backend: str
    format: Format = "folder"
    normalize: Normalize = "device"
    """Float32 from the workers, or uint8 that the device normalises."""
    options: OptionPairs = ()
    """The values of the backend's own knobs."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One way to run the job: a loader with its workers, and the training step's settings."""

    pipeline: Pipeline
    workers: Annotated[int, Field(ge=0)]
    pin_memory: bool = False
    compute: Compute = Compute()

    def flat(self) -> dict[str, Any]:
        """Return every value by its name, with the backend's knobs in a dict under "options"."""
        return {
            **vars(self.pipeline),
            "options": dict(self.pipeline.options),
            "workers": self.workers,
            "pin_memory": self.pin_memory,
            **vars(self.compute),
        }

    def but(self, **changes: Any) -> "Setting":
        """Copy this setting with some fields changed, as in `setting.but(workers=8)`."""
        return replace(self, **changes)


def same_but_for_batch_size(one: Compute, other: Compute) -> bool:
    """Tell whether two training steps agree in every setting other than the batch size."""
    return replace(one, batch_size=other.batch_size) == other


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """How ranks share their gradients. The defaults are DDP's."""

    bucket_mb: int = 25
    compression: Amp = "off"
    accumulate: int = 1
    """How many steps' gradients are summed before each exchange."""


_DDP_DEFAULTS = Exchange()

Kind = Literal["ceiling", "supply", "train", "stages", "all-reduce"]
"""What a trial times.

- "ceiling": the training step alone.
- "supply": the loader alone.
- "train": the two together.
- "stages": the loader's CPU time for reading, decoding, augmenting and so on.
- "all-reduce": the network alone.
"""


@dataclass(frozen=True)
class Trial:
    """One measurement, which runs in a process of its own."""

    kind: Kind
    setting: Setting
    ranks: int | None = None
    """How many of the first ranks take part, if not all."""
    exchange: Exchange = _DDP_DEFAULTS

    @property
    def is_scaling_variant(self) -> bool:
        """Whether it leaves out some ranks or changes how they exchange gradients."""
        return self.ranks is not None or self.exchange != _DDP_DEFAULTS
