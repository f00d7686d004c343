"""Any backend as a drop-in for a DataLoader."""

import logging
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from loadbench.backend import registry
from loadbench.backend.contract import Batch, Request, Stream
from loadbench.data.dataset import open_dataset
from loadbench.data.source import SPLIT_NAMES
from loadbench.data.webdataset import Fields
from loadbench.loader.device import normalized, prefetched
from loadbench.schema.axes import Value
from loadbench.settings.config import checked
from loadbench.system.cpu import usable_cores
from loadbench.util.errors import LoadbenchError, UsageError, unknown

STATE_VERSION = 1
# More than this rarely helps one GPU, and a large host would otherwise start hundreds.
MAX_DEFAULT_WORKERS = 16

Path = str | os.PathLike[str]
Augment = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_log = logging.getLogger("loadbench")


def create_loader(
    data: Path | Sequence[Path],
    *,
    backend: str = registry.DEFAULT_BACKEND,
    batch_size: int = 64,
    workers: int | None = None,
    train: bool = True,
    device: str | torch.device = "cpu",
    image_size: int = 224,
    channels_last: bool = False,
    augment: str = "basic",
    batch_augment: Augment | None = None,
    split: str | None = None,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    pin_memory: bool | None = None,
    normalize: str = "device",
    data_format: str | None = None,
    image_key: str | None = None,
    label_key: str | None = None,
    options: Mapping[str, Value] | None = None,
) -> "Loader":
    """Batches of normalised float32 images and int64 labels, on `device`.

    Args:
        data: An image folder, shards or their URL, as the command line takes them.
        batch_size: For each rank.
        workers: Threads or processes. By default this rank's cores, up to 16.
        train: Shuffle, crop at random and flip; otherwise resize and crop the centre.
        augment: "basic", or where the backend can, "randaugment" or "trivialaugment".
        batch_augment: Takes each batch's images and labels on the device and returns new ones,
            as torchvision's MixUp does.
        split: By default "train" or "validation", as `train` says.
        rank: With `world_size`, by default those of torch.distributed.
        pin_memory: By default, on for a CUDA device.
        normalize: "device" or "workers".
        data_format: Which to read, where `data` has several that the backend reads.
        options: The backend's own knobs.
    """
    chosen, knobs = registry.get(backend), registry.resolve_options(backend, options or {})
    workers = min(usable_cores(), MAX_DEFAULT_WORKERS) if workers is None else workers
    numbers = {"batch_size": batch_size, "workers": workers, "image_size": image_size, "seed": seed}
    checked(numbers | {"normalize": normalize}, lambda option: option.key)
    if not isinstance(augment, str):
        raise UsageError("augment names a recipe. Give a function of a batch as batch_augment.")
    if augment not in chosen.recipes:
        raise unknown(f"{backend} recipe", augment, chosen.recipes)
    paths = [data] if isinstance(data, str | os.PathLike) else data
    wanted = SPLIT_NAMES.get(split.lower(), split) if split else "train" if train else "validation"
    dataset = open_dataset(paths, _log.warning, Fields(image_key, label_key))
    if dataset.remote and not chosen.streams:
        able = [
            name for name, each in registry.working().items() if each.streams and each.reads_data
        ]
        raise UsageError(f"{backend} cannot stream from a URL. Choose from: {', '.join(able)}.")
    sources = dataset.split(wanted, exact=bool(split))
    if (found := next(iter(sources.values()))).split != wanted:
        _log.warning(
            "%s has no %s split beside it, so it is read in its place.", found.path, wanted
        )
    form = next((f for f in chosen.formats if f in sources and data_format in (None, f)), None)
    if form is None:
        raise UsageError(
            f"{backend} was asked to read {data_format or ' or '.join(chosen.formats)}, "
            "and the data is "
            f"{' and '.join(sources)}. Choose another backend, or convert with `loadbench shard`."
        )
    if problem := chosen.problem(samples := sources[form].load(None), knobs):
        raise LoadbenchError(f"{backend} cannot run: {problem.reason}. {problem.fix}")
    place, (rank, world_size) = _device(device), _ranks(rank, world_size)
    if remark := chosen.remark(str(place)):
        _log.warning(remark)
    request = Request(
        data=samples,
        batch_size=int(batch_size),
        image_size=image_size,
        train=train,
        augment=augment,
        workers=max(workers, chosen.min_workers),
        uint8=normalize == "device",
        pin_memory=place.type == "cuda" and pin_memory is not False,
        device=str(place),
        seed=int(seed),
        rank=rank,
        world_size=world_size,
        options=knobs,
    )
    if train and not request.steps:
        raise UsageError(
            f"{len(samples):,} samples do not fill one batch of {batch_size} on each of "
            f"{world_size} ranks. Use a smaller batch_size."
        )
    chosen.load()
    return Loader(backend, chosen.open(request), channels_last, batch_augment)


class Loader:
    """What `create_loader` returns. Each pass is a new epoch, unless `set_epoch` names one."""

    def __init__(
        self, backend: str, stream: Stream, channels_last: bool, augment: Augment | None
    ) -> None:
        self._backend, self._stream, self._request = backend, stream, stream.request
        self._channels_last, self._augment = channels_last, augment
        self._epoch = self._step = 0
        self._begun = False  # Whether a pass has used the epoch, so that the next takes another.
        self._pass = object()

    @property
    def classes(self) -> list[str]:
        return list(self._request.data.classes)

    @property
    def batch_size(self) -> int:
        return self._request.batch_size

    @property
    def samples(self) -> int:
        """In the whole split, over all ranks."""
        return len(self._request.data)

    @property
    def dropped(self) -> int:
        """Samples that each training epoch leaves out, to keep the steps whole and equal."""
        return self._request.dropped

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        return -(-len(self._request.own_range) // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order and crops. A position just loaded for that epoch is kept."""
        epoch = operator.index(epoch)
        if self._begun or epoch != self._epoch:
            self._step = 0
        self._epoch, self._begun = epoch, False

    def __iter__(self) -> Iterator[Batch]:
        if self._begun:
            self._epoch, self._step = self._epoch + 1, 0
        self._begun, self._pass = True, object()
        return self._batches(self._pass)

    def _batches(self, own: object) -> Iterator[Batch]:
        request = self._request
        batches = self._stream.resume(self._epoch, self._step)
        try:
            for images, labels in prefetched(
                batches, torch.device(request.device), request.pin_memory
            ):
                images = normalized(images, self._channels_last)
                self._step += 1
                yield self._augment(images, labels) if self._augment else (images, labels)
                if self._pass is not own:
                    raise LoadbenchError(
                        "this pass was ended by a newer one, or by close(). Use one at a time."
                    )
        except BaseException:  # The loop broke early, or failed.
            if self._pass is own:
                self._stream.close()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded. It is the same on every rank."""
        ended = self._step >= len(self)
        position = {"epoch": self._epoch + ended, "step": 0 if ended else self._step}
        return {"version": STATE_VERSION, **position, "order": self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with the batches it would have had."""
        if not {"version", "epoch", "step", "order"} <= state.keys():
            raise UsageError("this is not a loader's state. Give what its state_dict() returned.")
        if state["version"] > STATE_VERSION:
            raise UsageError(
                f"the state has version {state['version']}, which is newer. Upgrade loadbench."
            )
        for key, now in self._order().items():
            if state["step"] and (then := state["order"].get(key, now)) != now:
                raise UsageError(
                    f"the state was saved mid-epoch with {key}={then!r}, and this loader has "
                    f"{now!r}. Use the same, or start the epoch again with set_epoch()."
                )
        self._epoch, self._step, self._begun = state["epoch"], state["step"], False

    def close(self) -> None:
        """Stop the workers. A later pass starts them again."""
        self._pass = object()
        self._stream.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _order(self) -> dict[str, Value]:
        """All that decides which samples a step has."""
        request = self._request
        return {
            "backend": self._backend,
            "data": request.data.fingerprint[:16],
            **{key: getattr(request, key) for key in ("seed", "batch_size", "world_size", "train")},
            **self._stream.order_depends_on,
        }


def _device(device: str | torch.device) -> torch.device:
    place = torch.device(device)
    if place.type != "cuda":
        return place
    if not torch.cuda.is_available():
        raise LoadbenchError(
            f"device is {device!r}, and torch finds no CUDA device. Check the driver."
        )
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        # torchrun sets these before the process group exists.
        return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"rank is {rank} and world_size is {world_size}. Give both, "
            "with the rank below the size."
        )
    return int(rank), int(world_size)
