"""Run the DALI pipeline, and hand its batches to torch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import nvidia.dali
import torch
from nvidia.dali import Pipeline
from nvidia.dali.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

from loadbench.backend import (
    SHUFFLE_SAMPLES,
    Batch,
    ImageFiles,
    LoadbenchError,
    RecordShards,
    Request,
    Stream,
    TarShards,
)
from loadbench.backend.internal import label_of, time_prefixes
from loadbench_backends.dali import graph


class DaliStream(Stream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        depth = int(request.options["prefetch_queue_depth"])
        self.queued_batches = depth + 1  # The iterator takes one more when it starts.
        shuffled = request.train and not isinstance(request.data, ImageFiles)
        self.buffered_samples = request.batch_size * 2 + (SHUFFLE_SAMPLES if shuffled else 0)
        operators = "cpu" if _gpu(request) is None else "mixed"
        self.details = {"dali": nvidia.dali.__version__, "operators": operators}
        self._iterator: Any = None

    def batches(self, epoch: int) -> Iterator[Batch]:
        """A new pipeline for each epoch, so that its order depends on the epoch alone."""
        request = self.request
        self.close()
        try:
            pipeline = _pipeline(request, epoch, partial(_images, request))
            # The reader wraps around without end, and this stream counts its own samples. So
            # every batch is full, and the padding of the last one is cut off below.
            self._iterator = DALIGenericIterator(
                [pipeline],
                ["images", "labels"],
                reader_name=graph.READER,
                last_batch_policy=LastBatchPolicy.FILL,
                auto_reset=True,
            )
            left = len(request.own_range)
            while self._iterator and (left > 0 or request.cycle):
                if (outputs := next(self._iterator, None)) is None:
                    continue
                taken = request.batch_size if request.train else left
                images, labels = outputs[0]["images"][:taken], outputs[0]["labels"][:taken]
                left -= len(labels)
                yield (
                    images.permute(0, 3, 1, 2) if request.uint8 else images,
                    _labels(labels, request),
                )
        except RuntimeError as error:
            self.close()
            cause = " ".join(
                str(error).rpartition("encountered:")[2].split("C++ context")[0].split()
            )
            raise LoadbenchError(f"DALI cannot load the data: {cause}") from error

    def close(self) -> None:
        self._iterator = None  # The pipeline's threads end with it.


def stage_costs(request: Request) -> dict[str, float]:
    if _gpu(request) is not None:
        return {}  # The work is the GPU's, and shows as contention with the model.
    request = replace(request, workers=1, options={"prefetch_queue_depth": 1})
    stages: dict[str, Callable[[graph.Node], graph.Node]] = {
        "read": lambda encoded: encoded,
        "decode": lambda encoded: graph.decode(encoded, request, on_gpu=False),
        "augment+collate": partial(_images, request),
    }

    def runs(work: Callable[[graph.Node], graph.Node]) -> Iterator[Any]:
        return iter(_pipeline(request, 0, work).run, None)

    return time_prefixes(
        {name: partial(runs, work) for name, work in stages.items()}, request.batch_size
    )


def _gpu(request: Request) -> int | None:
    device = torch.device(request.device)
    if device.type != "cuda":
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _images(request: Request, encoded: graph.Node) -> graph.Node:
    return graph.augment(
        encoded, graph.decode(encoded, request, _gpu(request) is not None), request
    )


def _pipeline(request: Request, epoch: int, work: Callable[[graph.Node], graph.Node]) -> Any:
    pipeline = Pipeline(
        batch_size=request.batch_size,
        num_threads=request.workers,
        device_id=_gpu(request),
        seed=request.seed_for("crops", epoch, request.rank),
        prefetch_queue_depth=int(request.options["prefetch_queue_depth"]),
    )
    with pipeline:
        encoded, labels = graph.read(request, epoch)
        pipeline.set_outputs(work(encoded), labels)
    pipeline.build()
    return pipeline


def _labels(stored: torch.Tensor, request: Request) -> torch.Tensor:
    data = request.data
    if isinstance(data, TarShards):  # DALI hands over the label's characters.
        return torch.tensor([label_of(row.tobytes(), data.label_field) for row in stored.numpy()])
    return stored.flatten().long() - (data.first_label if isinstance(data, RecordShards) else 0)
