"""Load a batch in spite of its bad files, for a request that skips them."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from loadbench.backend import LoadbenchError, stand_ins

Loaded = TypeVar("Loaded")


def load_stand_in(
    load: Callable[[int], Loaded], index: int, samples: int, seed: int, cause: LoadbenchError
) -> Loaded:
    """Load another sample in the place of the one at `index`, which failed with `cause`."""
    for other in stand_ins(index, samples, seed):
        try:
            return load(other)
        except LoadbenchError:
            continue  # It is named and counted when its own turn comes.
    raise LoadbenchError(
        f"{cause} The files that were tried in its place failed too, so it is not skipped."
    ) from cause


def failures(load: Callable[[range], object], rows: range) -> Iterator[tuple[int, LoadbenchError]]:
    """Find the rows of a batch that fail to load, and their errors, by halving it."""
    try:
        load(rows)
    except LoadbenchError as error:
        if len(rows) == 1:
            yield rows[0], error
            return
    else:
        return
    half = len(rows) // 2
    yield from failures(load, rows[:half])
    yield from failures(load, rows[half:])
