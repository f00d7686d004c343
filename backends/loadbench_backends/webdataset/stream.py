"""A webdataset pipeline in which each worker reads its exact share of the shards."""

import io
import random
import tarfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, cast

import PIL
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader, default_collate, get_worker_info
from webdataset.tariterators import group_by_keys, tar_file_expander

from loadbench.backend import (
    SHUFFLE_SAMPLES,
    Batch,
    LoadbenchError,
    Request,
    Slice,
    TarShards,
    share_shards,
)
from loadbench.backend.internal import label_of, tar_spans, time_steps
from loadbench.backend.torch_loader import (
    LoaderStream,
    Transform,
    batching_costs,
    pillow_transform,
    seeded,
    transform_code,
)

Sample = dict[str, Any]
_CODE = """\
from glob import glob
import torch
import webdataset as wds
from torchvision import transforms as T

{transform}
dataset = wds.WebDataset(sorted(glob(data)), shardshuffle=100, empty_check=False).shuffle({buffer})
dataset = dataset.decode("pil").to_tuple({image!r}, "cls").map_tuple(transform, None)
{loader}"""


class TarStream(LoaderStream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.buffered_samples = SHUFFLE_SAMPLES if request.train else 0
        self.order_depends_on = {"workers": request.workers}
        self.details = {"webdataset": wds.__version__, "decoder": f"pillow {PIL.__version__}"}
        data = cast(TarShards, request.data)
        if data.label_key == "cls" and not data.remote:
            self.code = _CODE.format(
                transform=transform_code(request),
                buffer=SHUFFLE_SAMPLES // max(request.workers, 1),
                image=";".join(dict.fromkeys(key.lower() for key in data.image_keys)),
                loader=self.loader_code(f"batch_size={request.batch_size}"),
            )

    def batches(self, epoch: int) -> Iterator[Batch]:
        request = self.request
        pipeline = wds.DataPipeline(
            partial(_samples, request, epoch),
            partial(_shuffled, request, epoch),
            wds.batched(request.batch_size, collation_fn=None),
            partial(_loaded, request, epoch),
        )
        return self.start(DataLoader(pipeline, batch_size=None, **self.arguments))


def stage_costs(request: Request) -> dict[str, float]:
    data, transform = cast(TarShards, request.data), pillow_transform(request)
    samples = _samples(request, 0)
    sample = transform(_decode(data, next(samples)))
    costs = time_steps(samples, {"decode": partial(_decode, data), "augment": transform})
    return costs | batching_costs(sample, request)


def _worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def _samples(request: Request, first_epoch: int) -> Iterator[Sample]:
    data, (worker, workers) = cast(TarShards, request.data), _worker()
    for epoch in count(first_epoch) if request.cycle else [first_epoch]:
        for part in share_shards(data.shards, request, epoch, workers)[worker]:
            yield from _read(data, part)


def _read(data: TarShards, part: Slice) -> Iterator[Sample]:
    path, skip, taken = part.shard.path, part.skip, 0
    with path.open("rb") as file:
        if skip and not data.compressed:
            end = max(
                offset + size for offset, size in tar_spans(data, part.shard)[skip - 1].values()
            )
            file.seek(end + -end % tarfile.BLOCKSIZE)
            skip = 0
        members = tar_file_expander([{"url": str(path), "stream": file}], select_files=_is_sample)
        try:
            for sample in islice(group_by_keys(members, lcase=False), skip, skip + part.take):
                taken += 1
                yield sample
        except (tarfile.TarError, ValueError, EOFError) as error:
            raise LoadbenchError(f"cannot read {path}: {error.args[0]}") from error
    if taken < part.take:
        raise LoadbenchError(f"{path} holds fewer samples than its metadata says. Copy it again.")


def _is_sample(name: str) -> bool:
    return not name.rpartition("/")[2].startswith(".")


def _shuffled(request: Request, epoch: int, samples: Iterable[Sample]) -> Iterable[Sample]:
    if not request.train:
        return samples
    worker, workers = _worker()
    size = max(SHUFFLE_SAMPLES // workers, 1)
    rng = random.Random(request.seed_for("shuffle", epoch, request.rank, worker))
    return cast(Iterable[Sample], wds.shuffle(size, initial=size, rng=rng)(samples))


def _loaded(request: Request, epoch: int, batches: Iterable[list[Sample]]) -> Iterator[Batch]:
    data, transform = cast(TarShards, request.data), pillow_transform(request)
    for step, samples in enumerate(batches):
        with seeded(request.seed_for(epoch, request.rank, _worker()[0], step)):
            batch = default_collate([_load(data, transform, sample) for sample in samples])
        yield batch


def _load(data: TarShards, transform: Transform, sample: Sample) -> tuple[Any, int]:
    try:
        return transform(_decode(data, sample)), label_of(sample[data.label_key], data.label_field)
    except (OSError, KeyError, ValueError, TypeError, Image.DecompressionBombError) as error:
        cause = f"it has no {error} field" if isinstance(error, KeyError) else error
        raise LoadbenchError(
            f"cannot load sample {sample['__key__']!r} of {sample['__url__']}: {cause}"
        ) from error


def _decode(data: TarShards, sample: Sample) -> Image.Image:
    key = next((key for key in data.image_keys if key in sample), data.image_keys[0])
    return Image.open(io.BytesIO(sample[key])).convert("RGB")
