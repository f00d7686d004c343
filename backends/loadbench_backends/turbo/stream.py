"""Cut each batch into chunks, and let threads fill them in place."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from loadbench.backend import MEAN, STD, Batch, ImageFiles, Request, Stream, index_batches
from loadbench.backend.internal import window_batches
from loadbench_backends.turbo import crops
from loadbench_backends.turbo.engine import Engine, decoded
from loadbench_backends.turbo.ram import Buffers, Cached
from loadbench_backends.turbo.readahead import RUN_SAMPLES, Planned, Read, read_ahead
from loadbench_backends.turbo.sources import open_source

# A thread takes the GIL a few times for each chunk, so a chunk must be long beside that wait.
CHUNK_IMAGES = 32
# Chunks that wait for each thread, and the fewest batches that are loaded ahead.
AHEAD = 2

Started = tuple[torch.Tensor, list["Future[list[int]]"]]


class TurboStream(Stream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        options, size = request.options, request.batch_size
        self._engine = _engine(request)
        self._source = open_source(request.data, self._engine.read_spans)
        if options["cache"] != "off":
            self._source = Cached(
                self._source, int(options["cache_mb"]) * 10**6, options["cache"] == "decoded"
            )
            self.settling_batches = -(-len(request.own_range) // size)
        self._chunk = -(-size // -(-size // CHUNK_IMAGES))  # Equal chunks, of about that many.
        remote = request.data.remote
        usual = "sequential" if remote else "random"
        access = usual if options["access"] == "auto" else options["access"]
        self._reads_ahead, self._readers = remote or access == "sequential", int(options["readers"])
        # A folder's neighbours share a class, so it keeps its full shuffle and only reads ahead.
        in_runs = access == "sequential" and not isinstance(request.data, ImageFiles)
        self._run = RUN_SAMPLES if in_runs else 1
        self.burst_batches = -(-request.workers * self._chunk // size)
        self.queued_batches = AHEAD * self.burst_batches + 1
        if self._reads_ahead:
            self.buffered_samples = 2 * window_batches(request) * size
        shape = (size, request.image_size, request.image_size, 3)
        dtype = torch.uint8 if request.uint8 else torch.float32
        self._buffers = Buffers(shape, dtype, request.pin_memory, spares=AHEAD * self.burst_batches)
        if remote:  # Behind a slow server, batches come a shuffle buffer at a time.
            self.burst_batches = max(self.burst_batches, window_batches(request))
        self.order_depends_on = {"access": access}
        self.details = {"decoder": f"turbo ({self._engine.name})"}
        self._pools: list[ThreadPoolExecutor] = []

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self.resume(epoch, 0)

    def resume(self, epoch: int, step: int) -> Iterator[Batch]:
        self.close()
        decoders = ThreadPoolExecutor(self.request.workers, "turbo")
        readers = ThreadPoolExecutor(
            self._readers, "turbo-read"
        )  # It starts threads only when used.
        self._pools = [decoders, readers]
        work = enumerate(self._plan(epoch, step, readers), step)
        started = (self._start(decoders, epoch, number, *planned) for number, planned in work)
        queue = deque(islice(started, self.queued_batches - 1))
        while queue:
            queue.extend(islice(started, 1))
            yield _finished(*queue.popleft())

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        while self._pools:
            self._pools.pop().shutdown()

    def _plan(self, epoch: int, step: int, readers: ThreadPoolExecutor) -> Iterator[Planned]:
        request = self.request
        if not self._reads_ahead:
            return (
                (batch, self._source.read)
                for batch in islice(index_batches(request, epoch), step, None)
            )
        window = window_batches(request)
        batches = islice(index_batches(request, epoch, self._run), step - step % window, None)
        planned = read_ahead(batches, window, self._source, readers, self._readers)
        return islice(planned, step % window, None)

    def _start(
        self, pool: ThreadPoolExecutor, epoch: int, step: int, indices: list[int], read: Read
    ) -> Started:
        request = self.request
        images = self._buffers.take()[: len(indices)]
        draws = crops.draw(request.seed_for(epoch, request.rank, step), len(indices))
        parts = (slice(at, at + self._chunk) for at in range(0, len(indices), self._chunk))
        return images, [
            pool.submit(
                self._fill,
                read,
                indices[part],
                draws[part] if request.train else None,
                images.numpy()[part],
            )
            for part in parts
        ]

    def _fill(
        self, read: Read, indices: Sequence[int], draws: crops.Draws | None, out: Any
    ) -> list[int]:
        samples = read(indices)
        pixels = out if self.request.uint8 else np.empty(out.shape, np.uint8)
        images = [image for image, _ in samples]
        self._engine.load(images, draws, pixels, lambda at: self._source.name(indices[at]))
        if not self.request.uint8:
            _normalize(pixels, out)
        return [label for _, label in samples]


def stage_costs(request: Request) -> dict[str, float]:
    """Decoding and resizing are one pass, so resizing is also timed alone, on decoded pixels."""
    engine = _engine(request)
    source = open_source(request.data, engine.read_spans)
    stride = 1 if request.data.remote else 7  # A server is read in runs.
    indices = [stride * index % len(request.data) for index in range(128)]
    draws, out = (
        crops.draw(0, len(indices)),
        np.ones((len(indices), request.image_size, request.image_size, 3), np.uint8),
    )
    started = time.process_time()
    images = [image for image, _ in source.read(indices)]
    read_s = time.process_time() - started

    def load_s(inputs: Sequence[Any], at: int) -> float:
        started, part = time.process_time(), slice(at, at + len(inputs))
        engine.load(inputs, draws[part], out[part], str)
        return time.process_time() - started

    both_s = load_s(images, 0)
    resize_s = sum(
        load_s([decoded(image, source.name(indices[at]))], at) for at, image in enumerate(images)
    )
    costs = {"read": read_s, "decode": max(both_s - resize_s, 0), "augment+collate": resize_s}
    return {name: seconds / len(indices) for name, seconds in costs.items()}


def _engine(request: Request) -> Engine:
    options = request.options
    return Engine(
        request.image_size, native=bool(options["native"]), dct_scaling=bool(options["dct_scaling"])
    )


def _finished(images: torch.Tensor, chunks: list["Future[list[int]]"]) -> Batch:
    labels = [label for chunk in chunks for label in chunk.result()]
    return images.permute(0, 3, 1, 2), torch.tensor(labels)


def _normalize(pixels: Any, out: Any) -> None:
    # Whole rows of constants vectorise; broadcasting three channels does not.
    mean, std = (
        np.tile(255 * np.array(each, np.float32), (out.shape[2], 1)) for each in (MEAN, STD)
    )
    for image, target in zip(pixels, out, strict=True):
        np.subtract(image, mean, out=target)
        target /= std
