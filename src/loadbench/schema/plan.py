"""The resolved settings of a run: the grid, and what is the same in every trial."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from loadbench.schema.axes import Compute
from loadbench.schema.base import Frozen
from loadbench.schema.defaults import AUGMENT, IMAGE_SIZE, MODEL, REPEATS, SEED, TIMEOUT_S, WINDOW_S
from loadbench.schema.trial import Pipeline, Setting

Device = Literal["cuda", "cpu", "mps"]
Cache = Literal["warm", "cold", "remote"]
"""Whether trials read from RAM, from the disk, or from a server."""


class Rate(Frozen):
    """What the emulated accelerator demands at one compute setting."""

    compute: Compute
    images_per_s: PositiveFloat
    source: str


class Emulation(Frozen):
    name: str
    rates: tuple[Rate, ...]
    by_default: bool = False
    """Chosen because there is no GPU, and not because the user asked."""

    def rate(self, compute: Compute) -> Rate | None:
        return next((rate for rate in self.rates if rate.compute == compute), None)

    def step_s(self, compute: Compute) -> float:
        """A batch size with no rate of its own is taken to run at another's."""
        alike = (
            r for r in self.rates if replace(r.compute, batch_size=compute.batch_size) == compute
        )
        return compute.batch_size / (self.rate(compute) or next(alike)).images_per_s


class Job(Frozen):
    """What every trial of a run has in common."""

    model: str = MODEL
    image_size: int = IMAGE_SIZE
    augment: str = AUGMENT
    device: Device = "cpu"
    emulation: Emulation | None = None
    """What stands in for the model, if anything."""
    loader_only: bool = False
    seconds: float = WINDOW_S
    """The least length of a trial's timed window."""
    cache: Cache = "warm"
    seed: int = SEED
    timeout_s: float = TIMEOUT_S
    """How long a trial may go without progress."""


class Candidate(Frozen):
    """A pipeline, with what its backend said of it, so that reports need no backend."""

    pipeline: Pipeline
    label: str
    flags: dict[str, Any] = {}
    """The config keys that select it, where they differ from the backend's defaults."""
    min_workers: int = 1
    reads_data: bool = True
    shares_device: bool = False
    in_timm: bool = False
    reference: bool = False
    """Outside what the user asked to sweep, and measured only as a baseline."""
    caveat: str | None = None
    """How its work is lighter than stock's."""
    readers_knob: str | None = None
    """The knob that sets how many reads are in flight, if its backend has one."""


class Plan(Frozen):
    job: Job
    candidates: tuple[Candidate, ...] = Field(min_length=1)
    workers: tuple[int, ...] = Field(min_length=1)
    pin_memory: tuple[bool, ...] = Field((False,), min_length=1)
    """The first is used throughout; the other is tried on the leading setting."""
    computes: tuple[Compute, ...] = Field(min_length=1)
    stock: Setting | None = None
    current: Setting | None = None
    """The user's settings today, where they gave them."""
    exhaustive: bool = False
    repeats: int = REPEATS
    max_repeats: int = REPEATS
    """Where noise leaves a question open, repeats go on up to this."""
    budget_s: float | None = None
    notes: tuple[str, ...] = ()
    """What was dropped or skipped and why, and what the backends want a reader to know."""

    @property
    def baseline(self) -> Setting | None:
        """Where recommendations start from."""
        return self.current or self.stock

    def candidate(self, pipeline: Pipeline) -> Candidate:
        return next(each for each in self.candidates if each.pipeline == pipeline)

    def workers_of(self, pipeline: Pipeline) -> list[int]:
        least = self.candidate(pipeline).min_workers
        return sorted({max(workers, least) for workers in self.workers})

    def setting(self, pipeline: Pipeline, workers: int, compute: Compute | None = None) -> Setting:
        """A grid point; by default, with the first value of each other axis."""
        compute = compute or self.computes[0]
        return Setting(
            pipeline=pipeline, workers=workers, pin_memory=self.pin_memory[0], compute=compute
        )

    def holds(self, setting: Setting) -> bool:
        """Whether a setting is on the grid. Stock and the current settings may lie off it."""
        return (
            not self.candidate(setting.pipeline).reference
            and setting.workers in self.workers_of(setting.pipeline)
            and setting.pin_memory in self.pin_memory
            and setting.compute in self.computes
        )

    def grid(self) -> Iterator[Setting]:
        for each in (candidate for candidate in self.candidates if not candidate.reference):
            axes = product(self.workers_of(each.pipeline), self.pin_memory, self.computes)
            for workers, pin, compute in axes:
                yield Setting(
                    pipeline=each.pipeline, workers=workers, pin_memory=pin, compute=compute
                )
