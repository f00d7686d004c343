"""Bounds on what is read from a user's file, so that no file can exhaust the memory."""

import math
from collections.abc import Iterable
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from loadbench.util.errors import UsageError
from loadbench.util.files import read_user_text
from loadbench.util.formatting import shortened, size

# Every report ranks the whole grid. This is twice a wide sweep on a machine of 256 cores.
MAX_GRID = 250_000
# A results file, the deepest that we read, has about ten levels.
MAX_DEPTH = 32
# Above any 64-bit counter, and small enough for products of several such numbers to be finite.
MAX_NUMBER = 1e20
# Far below any rounding error in a time, and large enough to divide by.
MIN_NUMBER = 1e-40


def read_bounded_text(path: Path, kind: str, max_bytes: int) -> str:
    """Read a regular file of at most `max_bytes`. Errors call it a `kind`."""
    if not path.exists():
        raise UsageError(f"the {kind} {path} does not exist. Check the path.")
    if not path.is_file():  # A pipe could wait for ever, and a device never end.
        raise UsageError(f"{path} is not a regular file. Give a {kind}.")
    with path.open("rb") as file:
        if file.read(max_bytes + 1)[max_bytes:]:
            raise UsageError(
                f"{path} is larger than {size(max_bytes)}, the limit for a {kind}. Check that "
                "it is the right file."
            )
    return read_user_text(path)


def excess(value: object, key: str = "", depth: int = 0) -> str | None:
    """Say where a value is nested too deeply or holds an extreme number, if anywhere."""
    if isinstance(value, int | float):
        magnitude = abs(value)
        if magnitude > MAX_NUMBER:
            return f"{key} is beyond the limit of {MAX_NUMBER:g}"
        if 0 < magnitude < MIN_NUMBER:
            return f"{key} is nearer to zero than the limit of {MIN_NUMBER:g}"
        if math.isnan(magnitude):
            return f"{key} is not a number"
        return None
    if depth > MAX_DEPTH:
        return f"{shortened(key)} is nested beyond the limit of {MAX_DEPTH} levels"
    for name, part in _parts(value):
        if problem := excess(part, ".".join(filter(None, (key, name))), depth + 1):
            return problem
    return None


def _parts(value: Any) -> Iterable[tuple[str, object]]:
    """Pair each part of a container with its name. The items of a list have none."""
    if isinstance(value, list | tuple):
        return (("", item) for item in value)
    if isinstance(value, dict):
        return ((shortened(str(name)), part) for name, part in value.items())
    if is_dataclass(value) or hasattr(type(value), "model_fields"):
        return _parts(vars(value))
    return ()
