"""What a backend must do. Importing this loads neither torch nor TensorFlow."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

from loadbench.data.splits import Split
from loadbench.schema.axes import Value
from loadbench.schema.data import Format

if TYPE_CHECKING:
    from torch import Tensor

Options = Mapping[str, Value]
Batch = tuple["Tensor", "Tensor"]
"""Images of shape (N, 3, size, size), with any strides, and int64 labels of shape (N,)."""


@dataclass(frozen=True, kw_only=True)
class Knob:
    """A setting of one backend. Its type is its default's; an integer is at least 1."""

    help: str
    default: Value
    choices: tuple[Value, ...] = ()
    """The valid values, where the type alone does not say."""
    sweep: tuple[Value, ...] = ()
    """What a sweep tries beside the default, unless the user gives values."""
    sweep_cold: tuple[Value, ...] = ()
    """What it also tries when the trials read from a disk."""
    sweep_remote: tuple[Value, ...] = ()
    """What it also tries at a URL. Reports take a knob named "readers" for the reads in flight."""


@dataclass(frozen=True)
class Problem:
    """Why a backend cannot run, and what the user can do about it."""

    reason: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """The batches that one rank wants."""

    data: Split
    batch_size: int = 64
    image_size: int = 224
    train: bool = True
    """Shuffle, RandomResizedCrop and flip; otherwise resize and centre crop."""
    augment: str = "basic"
    """One of the backend's `recipes`, for training."""
    workers: int = 1
    """Processes or threads that load."""
    uint8: bool = True
    """Hand over uint8 for the device to normalise; otherwise normalised float32."""
    pin_memory: bool = False
    device: str = "cpu"
    """Where the model runs, such as "cuda:1". Batches may come there or on the host."""
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    cycle: bool = False
    """Never end: run on through later epochs with no restart, filling batches across their ends.
    Only for training, and it works on data smaller than one batch."""
    options: Options = field(default_factory=dict)
    """A value for every one of the backend's knobs."""

    @property
    def steps(self) -> int:
        """Batches in one training epoch, the same on every rank."""
        return len(self.data) // (self.batch_size * self.world_size)

    @property
    def dropped(self) -> int:
        """Samples, over all ranks, that an epoch leaves out to keep the steps whole and equal."""
        return len(self.data) % (self.batch_size * self.world_size) if self.train else 0

    @property
    def own_range(self) -> range:
        """This rank's places in an epoch's sequence of samples. When cycling, never empty."""
        total = len(self.data) - (0 if self.cycle else self.dropped)
        start, stop = (total * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return range(start, max(stop, start + self.cycle))

    @property
    def batch_bytes(self) -> int:
        return self.batch_size * 3 * self.image_size**2 * (1 if self.uint8 else 4)

    def seed_for(self, *place: int | str) -> int:
        """A 31-bit seed that depends on the request's seed and on `place`, such as an epoch."""
        digest = hashlib.blake2s(repr((self.seed, place)).encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little") >> 1


class Stream(ABC):
    """The open loader for one request.

    Evaluation yields every sample exactly once across workers and ranks. Training yields
    `request.steps` whole batches on every rank and repeats no sample within an epoch. The same
    request and epoch give the same batches. A batch that the caller keeps is never overwritten.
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
    order_depends_on: Options = {}
    """What decides the order beside the data, seed, batch size and ranks; a resume checks it."""
    code: str = ""
    """The same loader in plain PyTorch, if it can be: imports, a blank line, then code that makes
    `loader` from `data`, a folder or a glob of shards, and from `device`."""

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def batches(self, epoch: int) -> Iterator[Batch]:
        """Start an epoch, abandoning any that is under way."""

    def resume(self, epoch: int, step: int) -> Iterator[Batch]:
        """An epoch without its first `step` batches. By default those are loaded and dropped."""
        return islice(self.batches(epoch), step, None)

    @abstractmethod
    def close(self) -> None:
        """Stop every process and thread. Safe mid-epoch, and safe to repeat."""


class Backend(ABC):
    """A way to load images, registered in the entry-point group `loadbench.backends`.

    The class's module and every method but `preload`, `load`, `open` and `stage_costs` must stay
    clear of heavy imports: planning a sweep calls them in a process that never loads torch.
    """

    formats: ClassVar[tuple[Format, ...]]
    """What it reads, the preferred format first."""
    knobs: ClassVar[Mapping[str, Knob]] = {}
    min_workers: ClassVar[int] = 1
    """0 where loading in the calling thread is possible."""
    reads_data: ClassVar[bool] = True
    """False for a stand-in that shows the ceiling, and so can never be recommended."""
    streams: ClassVar[bool] = False
    """Whether it can read shards at URLs. Such a `path` has `open()` and `read(offset, size)`."""
    recipes: ClassVar[tuple[str, ...]] = ("basic",)
    """Its augmentations. The others are torchvision's "randaugment" and "trivialaugment"."""
    in_timm: ClassVar[bool] = False
    """Whether timm's train.py has a reader built on the same library."""
    components: ClassVar[Mapping[str, Callable[[], str]]] = {}
    """What `loadbench setup NAME` can build. Each returns a line that says what it did."""

    def problem(self, data: Split | None, options: Options) -> Problem | None:
        """Why these options cannot run here, or on `data` once that is known."""
        return None

    def caveat(self, options: Options) -> str | None:
        """How the work is lighter than the stock pipeline's, such as "no antialiasing"."""
        return None

    def improvements(self) -> list[str]:
        """Sentences on what the user could install to make it faster."""
        return []

    def remark(self, device: str) -> str | None:
        """What a reader of the results must know about how it runs with this device."""
        return None

    def computes_on(self, device: str) -> bool:
        """Whether it works on the accelerator itself, and so competes with the model."""
        return False

    def shared_memory_bytes(self, request: Request) -> int:
        """The most of /dev/shm that the request's batches will hold at once."""
        return 0

    def environment(self, options: Options) -> Mapping[str, str]:
        """Variables that a trial's process needs from its start."""
        return {}

    def preload(self) -> None:  # noqa: B027
        """Import what is slow to import and safe to fork afterwards. Start no runtime."""

    def load(self) -> None:
        """Import everything that `open` needs. An exception marks the backend as broken."""
        self.preload()

    def examine(self, reference: str) -> dict[str, Any]:
        """For a backend that reads "factory": what it finds in the user's own pipeline."""
        raise NotImplementedError

    @abstractmethod
    def open(self, request: Request) -> Stream: ...

    def stage_costs(self, request: Request) -> Mapping[str, float]:
        """CPU seconds per image of each stage that can be told apart, in pipeline order.

        The names are "read", "decode", "augment", "collate" and "hand-over", or several of them
        joined by "+". The request cycles. Take about a second.
        """
        return {}


def data_loader_bytes(request: Request) -> int:
    """The shared memory of a torch DataLoader with a full queue, and one batch in use."""
    # The pinning thread takes each batch out of shared memory as soon as it arrives.
    each = 1 if request.pin_memory else int(request.options["prefetch_factor"])
    return (request.workers * each + 1) * request.batch_bytes if request.workers else 0
