"""What a backend must do. Importing this loads neither torch nor TensorFlow."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypedDict

from loadbench.backend.recipe import SHUFFLE_SAMPLES
from loadbench.backend.transforms import FastTransform
from loadbench.data.factory import Factory
from loadbench.data.protocol import Split
from loadbench.schema import defaults
from loadbench.schema.axes import BATCH_SIZE, Value
from loadbench.schema.data import Format

if TYPE_CHECKING:
    from torch import Tensor

Options = Mapping[str, Value]
"""A value for each of a backend's knobs, by the knob's name."""
Batch = tuple["Tensor", "Tensor"]
"""Images of shape (N, 3, size, size), with any strides, and int64 labels of shape (N,)."""

_FLOAT32_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Knob:
    """A setting of one backend, which users give as `--set BACKEND.KNOB=VALUE`.

    Args:
        help: What it does, in a few words.
        default: Its value unless one is given. The knob has this value's type. An integer
            knob is at least 1, and a float knob is a share from 0 to 1.
        choices: The valid values, where the type alone does not say.
        sweep: What a sweep tries beside the default, unless the user gives values.
        sweep_cold: What it also tries when the trials read from a disk.
        sweep_cuda: What it also tries when the trials run on a CUDA device.
        sweep_remote: What it also tries at a URL. Reports take the knob that has such values
            for the number of reads in flight, so give them to that knob alone.

    Example:
        >>> knobs = {"depth": Knob(help="Batches to load ahead", default=2, sweep=(4, 8))}
    """

    help: str
    default: Value
    choices: tuple[Value, ...] = ()
    sweep: tuple[Value, ...] = ()
    sweep_cold: tuple[Value, ...] = ()
    sweep_cuda: tuple[Value, ...] = ()
    sweep_remote: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Problem:
    """Why a backend cannot run, and what the user can do about it.

    Args:
        reason: A clause with no full stop.
        fix: A whole sentence.

    Example:
        >>> problem = Problem("OpenCV is not installed", "Run `pip install opencv-python`.")
    """

    reason: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """The batches that one rank wants. A rank is one process of a training job.

    Args:
        data: The split to read, in one of the backend's `formats`.
        batch_size: Images in a batch, on this rank.
        image_size: The side of each square image, in pixels.
        train: Shuffle, RandomResizedCrop and flip; otherwise resize and centre crop.
        augment: One of the backend's `recipes`, for training.
        workers: Processes or threads that load.
        uint8: Hand over uint8 for the device to normalise; otherwise normalised float32.
        pin_memory: Put the batches in page-locked memory.
        device: Where the model runs, such as "cuda:1". Batches may come there or on the host.
        seed: What every random choice follows from. See `seed_for`.
        rank: This rank's number, counted from 0.
        world_size: The number of ranks.
        cycle: Never end: run on through later epochs with no restart, filling batches across
            their ends. Only for training, and it works on data smaller than one batch.
        options: A value for every one of the backend's knobs.
        skip_bad_files: Load another sample in the place of one that fails, and add the failure to
            `Stream.bad_files`. Only a backend that has `skips_bad_files` is asked to.
        sampled: The samples in an epoch, where a user's sampler draws them. loadbench itself
            serves such a request, so a backend is always given None.

    Example:
        >>> from pathlib import Path
        >>> from loadbench.backend import Shard, TarShards
        >>> data = TarShards(shards=(Shard(Path("a.tar"), 100),), classes=("cat", "dog"))
        >>> request = Request(data=data, batch_size=8, rank=1, world_size=2)
        >>> request.steps, request.dropped, request.own_range
        (6, 4, range(48, 96))
    """

    data: Split
    batch_size: int = BATCH_SIZE
    image_size: int = defaults.IMAGE_SIZE
    train: bool = True
    augment: str = defaults.AUGMENT
    workers: int = 1
    uint8: bool = True
    pin_memory: bool = False
    device: str = "cpu"
    seed: int = defaults.SEED
    rank: int = 0
    world_size: int = 1
    cycle: bool = False
    options: Options = field(default_factory=dict)
    skip_bad_files: bool = False
    sampled: int | None = None

    @property
    def steps(self) -> int:
        """Batches in one training epoch, the same on every rank."""
        return self.epoch_samples // (self.batch_size * self.world_size)

    @property
    def dropped(self) -> int:
        """Samples, over all ranks, that an epoch leaves out to keep the steps whole and equal."""
        if not self.train:
            return 0
        return self.epoch_samples % (self.batch_size * self.world_size)

    @property
    def own_range(self) -> range:
        """This rank's places in an epoch's sequence of samples. When cycling, never empty."""
        total = self.epoch_samples
        if not self.cycle:
            total -= self.dropped
        start = total * self.rank // self.world_size
        stop = total * (self.rank + 1) // self.world_size
        if self.cycle:
            stop = max(stop, start + 1)
        return range(start, stop)

    @property
    def batch_bytes(self) -> int:
        """The size of one batch's images."""
        values = self.batch_size * 3 * self.image_size**2
        if self.uint8:
            return values
        return values * _FLOAT32_BYTES

    @property
    def shuffle_batches(self) -> int:
        """Batches that make up one shuffle buffer of `SHUFFLE_SAMPLES`."""
        return math.ceil(SHUFFLE_SAMPLES / self.batch_size)

    @property
    def epoch_samples(self) -> int:
        """Samples in an epoch, over all ranks, with those that are dropped."""
        if self.sampled is None:
            return len(self.data)
        return self.sampled

    def seed_for(self, *place: int | str) -> int:
        """Derive a seed for one random choice from the request's seed.

        Args:
            place: What tells this choice from others, such as `"crops", epoch, rank`.

        Returns:
            A number of 31 bits, the same in every process and on every machine.
        """
        digest = hashlib.blake2s(repr((self.seed, place)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little") >> 1


class Stream(ABC):
    """The open loader for one request.

    Evaluation yields every sample exactly once across workers and ranks. Training yields
    `request.steps` whole batches on every rank and repeats no sample within an epoch. The same
    request and epoch give the same batches. A batch that the caller keeps is never overwritten.

    Args:
        request: The batches to load. It is kept as `self.request`.

    Example:
        >>> from loadbench.backend import index_batches
        >>> class MyStream(Stream):
        ...     def batches(self, epoch):
        ...         for indices in index_batches(self.request, epoch):
        ...             yield load_images_and_labels(self.request, indices)
        ...
        ...     def close(self):
        ...         pass
    """

    burst_batches: int = 1
    """Batches made side by side, which arrive together. Windows span whole multiples of it."""
    queued_batches: int = 0
    """The most batches that can be ready before they are asked for. Timing starts after them."""
    settling_batches: int = 0
    """Batches before it reaches its steady state, as when it fills a cache. They are not timed."""
    buffered_samples: int = 0
    """Samples that are read ahead of those batches, such as a shuffle buffer's."""
    details: Mapping[str, str] = {}
    """What really runs, for the results: library versions, the decoder."""
    fallback_share: float = 0.0
    """The share of the images so far that its own decoder left to Pillow. The results say so."""
    order_depends_on: Options = {}
    """What decides the order beside the data, seed, batch size and ranks; a resume checks it."""
    code: str = ""
    """The same loader in plain PyTorch, if it can be: imports, a blank line, then code that makes
    `loader` from `data`, a folder or a glob of shards, and from `device`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.bad_files: dict[str, str] = {}
        """The error of each sample that was skipped, by its name. The caller empties it."""

    @property
    def plain_loop(self) -> bool:
        """Whether users train with it in a plain loop, which copies no batch ahead of its step.

        Trials then do the same. By default that is so for a stream that has `code`.
        """
        return bool(self.code)

    @abstractmethod
    def batches(self, epoch: int) -> Iterator[Batch]:
        """Start an epoch, abandoning any that is under way.

        Args:
            epoch: Its number, which decides the order and the crops.

        Returns:
            This rank's batches. They never end if the request cycles.
        """

    def resume(self, epoch: int, step: int) -> Iterator[Batch]:
        """Start an epoch part-way. By default the skipped batches are loaded and dropped.

        Args:
            epoch: Its number.
            step: How many batches to skip.

        Returns:
            What `batches(epoch)` yields after its first `step` batches.
        """
        return islice(self.batches(epoch), step, None)

    @abstractmethod
    def close(self) -> None:
        """Stop every process and thread. Safe mid-epoch, and safe to repeat."""


class Examination(TypedDict):
    """What `Backend.examine` finds in the user's own pipeline.

    Example:
        >>> examination = Examination(
        ...     data=Factory("train.py:make_loader", samples=50_000),
        ...     settings={"batch_size": [128], "workers": [4], "set": {"depth": ["2"]}},
        ...     fixed_batch_size=False,
        ...     mistakes={"batches hold float64": "Convert to float32 in the dataset."},
        ... )
    """

    data: Factory
    """The pipeline, with its length and the shape of its images."""
    settings: dict[str, Any]
    """How it runs as the user wrote it, with each value in a list of one: "batch_size"; "workers"
    and "pin_memory" where the user chose them; and under "set", each knob's value as text."""
    fixed_batch_size: bool
    """Whether it makes its own batches, so that no other batch size can be tried."""
    mistakes: dict[str, str]
    """Each mistake that was found, as a clause, and its fix, as a sentence."""


class SampleReader(Protocol):
    """Reads a split's samples by their numbers. It can be pickled, and used after a fork."""

    def read(self, indices: Sequence[int]) -> Sequence[tuple[Any, int]]:
        """Fetch the encoded image and the label of each, or raise `LoadbenchError`."""

    def name(self, index: int) -> str:
        """Name a sample for an error message."""


class Backend(ABC):
    """A way to load images, registered in the entry-point group `loadbench.backends`.

    loadbench makes one instance, with no arguments. The class's module and every method but
    `preload`, `load`, `examine`, `read_transform`, `open` and `stage_costs` must stay clear of
    heavy imports: planning a sweep calls them in a process that never loads torch.

    Example:
        >>> class MyBackend(Backend):
        ...     formats = ("folder",)
        ...     knobs = {"depth": Knob(help="Batches to load ahead", default=2)}
        ...
        ...     def open(self, request):
        ...         from my_package.stream import MyStream
        ...
        ...         return MyStream(request)
    """

    formats: ClassVar[tuple[Format, ...]]
    """What it reads, the preferred format first."""
    knobs: ClassVar[Mapping[str, Knob]] = {}
    """Its own settings, by name."""
    min_workers: ClassVar[int] = 1
    """0 where loading in the calling thread is possible."""
    reads_data: ClassVar[bool] = True
    """False for a stand-in that shows the ceiling, and so can never be recommended."""
    streams: ClassVar[bool] = False
    """Whether it can read shards at URLs. Such a `path` has `open()` and `read(offset, size)`."""
    skips_bad_files: ClassVar[bool] = False
    """Whether its streams follow `Request.skip_bad_files`."""
    survives_fork: ClassVar[bool] = True
    """Whether a new stream works in the forked child of a process in which one has run."""
    is_stock: ClassVar[bool] = False
    """Whether it is the usual way to load its first format, and so the baseline for such data."""
    made_for_cuda: ClassVar[bool] = False
    """Whether only a CUDA device makes it worth timing. Other sweeps try it only if it is named."""
    recipes: ClassVar[tuple[str, ...]] = ("basic",)
    """Its augmentations. `RECIPES` defines those that backends have in common."""
    in_timm: ClassVar[bool] = False
    """Whether timm's train.py has a reader that does the same work with the same libraries."""
    components: ClassVar[Mapping[str, Callable[[], str]]] = {}
    """What `loadbench setup NAME` can build. Each returns a line that says what it did."""

    def problem(self, data: Split | None, options: Options) -> Problem | None:
        """Check that the backend can run on this machine.

        Args:
            data: What it is to read, or None while that is not known.
            options: A value for each of its knobs.

        Returns:
            Why it cannot run, or None if it can.
        """
        return None

    def recipe_problem(self, recipe: str, options: Options) -> Problem | None:
        """Say why one of its `recipes` cannot run on this machine with these options."""
        return None

    def caveat(self, options: Options) -> str | None:
        """Say how these options do less work than the stock pipeline, as in "no antialiasing"."""
        return None

    def improvements(self) -> list[str]:
        """List, in whole sentences, what the user could install to make it faster."""
        return []

    def remark(self, device: str) -> str | None:
        """Say what a reader of the results must know about how it runs with this device."""
        return None

    def computes_on(self, device: str) -> bool:
        """Tell whether it works on the accelerator itself, and so competes with the model."""
        return False

    def shared_memory_bytes(self, request: Request) -> int:
        """Compute the most of /dev/shm that the request's batches will hold at once."""
        return 0

    def environment(self, options: Options) -> Mapping[str, str]:
        """Give the environment variables that a trial's process needs from its start."""
        return {}

    def preload(self) -> None:  # noqa: B027
        """Import what is slow to import and safe to fork afterwards. Start no runtime."""

    def load(self) -> None:
        """Import everything that `open` needs. An exception marks the backend as broken."""
        self.preload()

    def examine(self, reference: str) -> Examination:
        """Look at the user's own pipeline. Only a backend that reads "factory" is asked to.

        Args:
            reference: The function that makes it, as `FILE.py:FUNCTION` or `module:function`.

        Returns:
            Its data, its settings and its mistakes.
        """
        raise NotImplementedError

    def read_transform(
        self, transform: Any, options: Options, *, uint8: bool = False
    ) -> FastTransform | Problem:
        """Make a faster equal of a user's transform.

        Args:
            transform: A function of one RGB image of Pillow's, such as a torchvision `Compose`.
            options: A value for each of the backend's knobs.
            uint8: Leave normalising to `FastTransform.finish`, where the transform allows it.

        Returns:
            The faster transform, or why there is none.
        """
        return Problem("this backend runs only its own recipes", "Choose another backend.")

    def open_samples(self, data: Split, options: Options) -> SampleReader | None:
        """Open data on a local disk for a transform that `read_transform` has read.

        Args:
            data: A split in one of the backend's `formats`.
            options: A value for each of the backend's knobs.

        Returns:
            An object whose `read(indices)` gives each sample's encoded image and label, and whose
            `name(index)` names one. None if the backend cannot read samples by their numbers.
        """
        return None

    @abstractmethod
    def open(self, request: Request) -> Stream:
        """Make the loader.

        Args:
            request: The batches that one rank wants.

        Returns:
            A stream of them, which the caller closes.
        """

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        """Measure where the CPU time goes. Take about a second.

        Args:
            request: The batches to time. It cycles.

        Returns:
            CPU seconds per image of each stage that can be told apart, in pipeline order. The
            names are "read", "decode", "augment", "collate" and "hand-over", or several of them
            joined by "+".
        """
        return {}
