"""The timed window: where it starts, and when it ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import lcm
from statistics import linear_regression

from loadbench.backend.contract import Batch, Stream
from loadbench.schema.record import Steps
from loadbench.train.accelerator import Accelerator

# With fewer worker cycles than this, one late batch would decide the figure.
MIN_CYCLES = 3
# Ends the window of a source that costs nothing, whose samples would swell the results.
MAX_STEPS = 2000
# The window grows, up to this many times, until its mean is this close to the trend within it.
MAX_STRETCH, MAX_CUT_ERROR = 3, 0.01


@dataclass(frozen=True)
class Window:
    steps: Steps
    first_batch_s: float
    batches_taken: int
    """From the start, the untimed ones included."""


def time_window(
    stream: Stream,
    accelerator: Accelerator,
    seconds: float,
    *,
    last_batch: int | None = None,
    decide: Callable[[bool], bool] = bool,
    on_stage: Callable[[str, int], None] = lambda stage, batches: None,
) -> Window:
    """Time whole worker cycles in the steady state.

    Whatever the loader could have queued while starting is thrown away first: those batches
    would arrive at no cost, and flatter it. The window then ends after `seconds`, or sooner if
    another cycle would go past `last_batch`, but never before `MIN_CYCLES`.

    `decide` turns this rank's wish for another cycle into that of all ranks.
    `on_stage` hears of "started", "drained", each "step" and "ended", with the batches so far.
    """
    now, taken = accelerator.clock.perf_counter, 0
    cycle = lcm(stream.burst_batches, accelerator.cycle_steps)

    def counted() -> Iterator[Batch]:
        nonlocal taken
        for batch in stream.batches(0):
            taken += 1
            on_stage("step", taken)
            yield batch
        raise RuntimeError("the backend ended a stream that should cycle")

    batches, started = counted(), now()
    next(batches)
    first_batch_s = now() - started
    on_stage("started", taken)
    _run(batches, stream.settling_batches + stream.queued_batches)
    on_stage("drained", taken)
    steps = accelerator.train(batches)
    _run(steps, cycle)  # Brings the accelerator into step with the loader.
    ends = [now()]
    while len(ends) < MIN_CYCLES or decide(
        len(ends) == MIN_CYCLES
        or (
            not _long_enough(ends, seconds)
            and len(ends) * cycle <= MAX_STEPS
            and (last_batch is None or taken + cycle <= last_batch)
        )
    ):
        _run(steps, cycle)
        ends.append(now())
    on_stage("ended", taken)
    return Window(accelerator.last_steps((len(ends) - 1) * cycle), first_batch_s, taken)


def _long_enough(ends: Sequence[float], seconds: float) -> bool:
    """With a bursty source, the figure would depend on where in a burst the window is cut."""
    elapsed, cycles = ends[-1] - ends[0], len(ends) - 1
    if not seconds <= elapsed < MAX_STRETCH * seconds:
        return elapsed >= seconds
    trend_s = linear_regression(range(len(ends)), ends).slope
    return abs(elapsed - trend_s * cycles) <= MAX_CUT_ERROR * elapsed


def _run(source: Iterator[object], count: int) -> None:
    for _ in islice(source, count):
        pass
