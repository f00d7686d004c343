"""What is measured. Each of these is a small, frozen, hashable value."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from loadbench.schema.axes import Amp, Compute, Value
from loadbench.schema.data import Format

Normalize = Literal["workers", "device"]
OptionPairs = Annotated[
    tuple[tuple[str, Value], ...],
    BeforeValidator(lambda given: tuple(given.items()) if isinstance(given, dict) else given),
    PlainSerializer(lambda pairs: dict(pairs), return_type=dict[str, Value]),
]


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """A backend with all its choices made, but for the number of workers."""

    backend: str
    format: Format = "folder"
    normalize: Normalize = "device"
    """Float32 from the workers, or uint8 that the device normalises."""
    options: OptionPairs = ()


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One point of the grid."""

    pipeline: Pipeline
    workers: Annotated[int, Field(ge=0)]
    pin_memory: bool = False
    compute: Compute = Compute()

    def flat(self) -> dict[str, Any]:
        pipeline = vars(self.pipeline) | {"options": dict(self.pipeline.options)}
        return (
            pipeline | {"workers": self.workers, "pin_memory": self.pin_memory} | vars(self.compute)
        )

    def but(self, **changes: Any) -> "Setting":
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """How ranks share their gradients. The defaults are DDP's."""

    bucket_mb: int = 25
    compression: Amp = "off"
    accumulate: int = 1


Kind = Literal["ceiling", "supply", "train", "stages", "all-reduce"]


@dataclass(frozen=True)
class Trial:
    kind: Kind
    """The model, the loader, both together, the loader's cost by stage, or the network."""
    setting: Setting
    ranks: int | None = None
    """How many of the first ranks take part, if not all."""
    exchange: Exchange = Exchange()
