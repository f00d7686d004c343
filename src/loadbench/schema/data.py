"""The data that a run measured."""

from typing import Literal

from pydantic import PositiveInt

from loadbench.schema.base import Frozen

Format = str
"""The name of a data format. Other packages can add formats, so any name may be stored."""
ShardFormat = Literal["webdataset", "tfds"]
"""The formats that `loadbench shard` writes."""


class DataInfo(Frozen):
    """The user's training split, and the subset of it that the trials read."""

    paths: tuple[str, ...]
    """The absolute paths or patterns that the user gave. Empty for the generated sample set."""
    sources: dict[Format, str]
    """The training split's folder, or a glob of its shards, in each format that the user has.
    Any other format was converted for the run."""
    file_system: str = "unknown"
    median_pixels: int | None = None
    max_pixels: int | None = None
    lossy_formats: tuple[Format, ...] = ()
    """The formats whose images were resized or re-encoded."""
    classes: int
    samples: int
    """In the source's whole training split."""
    size_bytes: int
    """Of that split; estimated from the subset when it is a folder."""
    measured_samples: PositiveInt
    """In the subset that the trials read."""
    measured_bytes: int
    location: str
    """Where the trials read it."""
    fingerprint: str
    """Equal between two runs when they measured the same samples, wherever those lie."""
    left_out: dict[str, int] = {}
    """Files of the subset that no backend was given, counted by cause."""
    odd_examples: dict[str, str] = {}
    """One path for each of those causes, and the cause."""
    convert_s_per_image: float | None = None
    """What converting the subset took."""
    notes: tuple[str, ...] = ()
    """Whole sentences about the data that a reader of the results should know."""

    @classmethod
    def opaque(cls, name: str, samples: int) -> "DataInfo":
        """Describe the user's own pipeline, of whose files nothing is known."""
        return cls(
            paths=(),
            sources={},
            classes=0,
            samples=samples,
            size_bytes=0,
            measured_samples=max(samples, 1),
            measured_bytes=0,
            location=name,
            fingerprint=f"{name.rpartition('/')[2]}/{samples}",
        )

    @property
    def bytes_per_image(self) -> float:
        return self.measured_bytes / self.measured_samples
