"""The data that a run measured."""

from typing import Literal

from loadbench.schema.base import Frozen

Format = Literal["folder", "webdataset", "tfds"]


class DataInfo(Frozen):
    source: str
    """The absolute path or pattern that the user gave; for generated data, where it is cached."""
    generated: bool = False
    source_formats: tuple[Format, ...] = ("folder",)
    """The formats that the user already has. Any other was converted for the run."""
    classes: int
    samples: int
    """In the source's whole training split."""
    size_bytes: int
    """Of that split; estimated from the subset when it is a folder."""
    measured_samples: int
    """In the subset that the trials read."""
    measured_bytes: int
    location: str
    """Where the trials read it."""
    fingerprint: str
    """Equal between two runs when they measured the same samples, wherever those lie."""
    left_out: dict[str, int] = {}
    """Files of the subset that no backend was given, counted by cause."""
    convert_s_per_image: dict[Format, float] = {}
    """What converting the subset took."""
    notes: tuple[str, ...] = ()
    """Whole sentences about the data that a reader of the results should know."""
