"""Look inside a batch of any shape: a tensor, or tuples, lists and dicts of anything."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(part)
    else:
        yield batch


def samples_in(batch: Any) -> int:
    """The first array's first dimension, or the length of the first list of samples."""
    while isinstance(batch, Mapping | tuple | list) and batch:
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
        shapes = [getattr(part, "shape", ()) for part in parts]
        lengths = {shape[0] for shape in shapes if shape}
        if not isinstance(batch, Mapping) and (
            len(lengths) > 1
            or isinstance(parts[0], str | bytes | int | float)
            or all(map(_holds_one_image, parts))
        ):
            return len(batch)
        batch = parts[0]
    return int(shape[0]) if (shape := getattr(batch, "shape", ())) else 1


def _holds_one_image(part: Any) -> bool:
    """Detection pipelines leave their samples unstacked, as images or as dicts with one each."""
    values = part.values() if isinstance(part, Mapping) else [part]
    shapes: list[Any] = [getattr(value, "shape", ()) for value in values]
    return all(len(shape) < 4 for shape in shapes) and any(
        len(shape) == 3 == shape[0] for shape in shapes
    )
