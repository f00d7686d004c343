"""Look inside a batch of any shape: a tensor, or tuples, lists, dicts and dataclasses of any."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def named_leaves(batch: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with the nearest key or field name above it."""
    if is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in fields(batch)}
    if isinstance(batch, Mapping):
        for key, part in batch.items():
            yield from named_leaves(part, str(key))
    elif isinstance(batch, tuple | list):
        for part in batch:
            yield from named_leaves(part, name)
    else:
        yield name, batch


def leaves(batch: Any) -> Iterator[Any]:
    return (leaf for _, leaf in named_leaves(batch))


def images_in(batch: Any) -> Any | None:
    """The first four-dimensional array."""
    return next((leaf for leaf in leaves(batch) if len(_shape(leaf)) == 4), None)


def samples_in(batch: Any, otherwise: int = 1) -> int:
    """The length of its images; or else of its first array, or its first list of samples."""
    if (images := images_in(batch)) is not None:
        return _shape(images)[0]
    while isinstance(batch, Mapping | tuple | list) and batch:
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
        lengths = {shape[0] for shape in map(_shape, parts) if shape}
        if not isinstance(batch, Mapping) and (
            len(lengths) > 1
            or isinstance(parts[0], str | bytes | int | float)
            or all(map(_holds_one_image, parts))
        ):
            return len(batch)
        batch = parts[0]
    return shape[0] if (shape := _shape(batch)) else otherwise


def _holds_one_image(part: Any) -> bool:
    """Detection pipelines leave their samples unstacked, as images or as dicts with one each."""
    values = part.values() if isinstance(part, Mapping) else [part]
    return any(len(shape) == 3 and shape[0] in (1, 3) for shape in map(_shape, values))


def _shape(leaf: Any) -> tuple[int, ...]:
    return shape if isinstance(shape := getattr(leaf, "shape", ()), tuple) else ()
