"""The data formats that loadbench reads."""

_DESCRIPTIONS = {"folder": "an image folder", "webdataset": "tar shards", "tfds": "TFRecords"}


def names() -> list[str]:
    """List the formats of stored data."""
    return list(_DESCRIPTIONS)


def describe(name: str) -> str:
    """Word a format for a message, as in "it reads tar shards"."""
    if name == "factory":
        return "a --factory"
    return _DESCRIPTIONS.get(name, f"the format {name!r}")
