"""The tf.data pipeline, and its hand-over to torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

import tensorflow as tf
import tensorflow_datasets as tfds
from torch.utils.dlpack import from_dlpack

from loadbench.backend import (
    SHUFFLE_SAMPLES,
    Batch,
    LoadbenchError,
    RecordShards,
    Request,
    Slice,
    Stream,
    share_shards,
)
from loadbench.backend.internal import time_prefixes
from loadbench_backends.tfds import augment

Dataset = Any
PREFETCH_BATCHES = 2
# Files that are read side by side: TFDS's default.
OPEN_FILES = 16


class RecordStream(Stream):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        _keep_off_the_gpu()
        # The map stage holds one more image per thread, and batching one more batch.
        self.queued_batches = PREFETCH_BATCHES + 1 + -(-request.workers // request.batch_size)
        self.buffered_samples = SHUFFLE_SAMPLES if request.train else 0
        self.details = {"tensorflow": tf.__version__, "tensorflow-datasets": tfds.__version__}
        self._iterator: Any = None

    def batches(self, epoch: int) -> Iterator[Batch]:
        request = self.request
        self.close()
        if records := _records(request, epoch):
            images = _images(records, request, epoch).batch(request.batch_size, request.train)
            self._iterator = iter(_with_threads(images.prefetch(PREFETCH_BATCHES), request))
        return self._handed_over()

    def _handed_over(self) -> Iterator[Batch]:
        try:
            while self._iterator and (batch := next(self._iterator, None)):
                images, labels = (from_dlpack(tf.experimental.dlpack.to_dlpack(t)) for t in batch)
                yield images.permute(0, 3, 1, 2), labels
        except tf.errors.OpError as error:
            folder = cast(RecordShards, self.request.data).shards[0].path.parent
            cause = " ".join(error.message.split())
            raise LoadbenchError(f"tf.data cannot load a record in {folder}: {cause}") from error

    def close(self) -> None:
        self._iterator = None  # Its threads end with it.


def stage_costs(request: Request) -> dict[str, float]:
    _keep_off_the_gpu()
    request = replace(request, workers=1)
    records: Dataset = _records(request, 0)
    size = request.batch_size
    crops = tf.data.Dataset.zip(records, _draws(request, 0)).map(
        lambda record, draw: augment.decode_crop(record[0], *draw[:2])
    )
    images = _images(records, request, 0)
    pipelines = {
        "read": records.map(lambda image, label: label).batch(size),
        "decode": crops.map(tf.size).batch(size),
        "augment+collate": images.batch(size),
    }
    return time_prefixes(
        {name: _with_threads(ds, request).__iter__ for name, ds in pipelines.items()}, size
    )


def _keep_off_the_gpu() -> None:
    # It is too late only where the user's own program has already started TensorFlow.
    with suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


def _records(request: Request, epoch: int) -> Dataset | None:
    """This rank's encoded images and labels; None when its share is empty."""
    data = cast(RecordShards, request.data)
    if not (slices := share_shards(data.shards, request, epoch, readers=1)[0]):
        return None
    records = _through_tfds(data, slices) if data.directory else _bare(data, slices)
    if request.cycle:
        records = records.repeat()
    if request.train:
        records = records.shuffle(SHUFFLE_SAMPLES, request.seed_for("shuffle", epoch, request.rank))
    return records


def _through_tfds(data: RecordShards, slices: Sequence[Slice]) -> Dataset:
    starts = dict(
        zip(data.shards, accumulate((s.samples for s in data.shards), initial=0), strict=False)
    )
    split = "+".join(
        f"{data.split}[{starts[s.shard] + s.skip}:{starts[s.shard] + s.skip + s.take}]"
        for s in slices
    )
    dataset = tfds.builder_from_directory(str(data.directory)).as_dataset(
        split=split,
        decoders={data.image_key: tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(
            try_autocache=False,  # TFDS would keep a small dataset in RAM.
            skip_prefetch=True,
            interleave_cycle_length=OPEN_FILES,
            interleave_block_length=1,
            num_parallel_calls_for_decode=None,
            num_parallel_calls_for_interleave_files=1,
            override_buffer_size=1 << 20,
        ),
    )
    return dataset.map(lambda record: (record[data.image_key], record[data.label_key]))


def _bare(data: RecordShards, slices: Sequence[Slice]) -> Dataset:
    features = {
        data.image_key: tf.io.FixedLenFeature([], tf.string),
        data.label_key: tf.io.FixedLenFeature([], tf.int64),
    }

    def read(path: Any, span: Any) -> Dataset:
        return tf.data.TFRecordDataset(path, buffer_size=1 << 20).skip(span[0]).take(span[1])

    def parse(payload: Any) -> tuple[Any, Any]:
        record = tf.io.parse_single_example(payload, features)
        return record[data.image_key], record[data.label_key] - data.first_label

    paths = [os.fsencode(str(s.shard.path)) for s in slices]
    spans = tf.constant([[s.skip, s.take] for s in slices], tf.int64)
    files = tf.data.Dataset.from_tensor_slices((paths, spans))
    return files.interleave(read, cycle_length=OPEN_FILES).map(parse)


def _draws(request: Request, epoch: int) -> Dataset:
    seed = tf.constant(request.seed_for("crops", epoch, request.rank), tf.int64)

    def draw(number: Any) -> Any:
        uniform = tf.random.stateless_uniform([256, augment.DRAWS], [seed, number])
        return augment.shapes_and_places(uniform)

    return tf.data.Dataset.counter().map(draw).unbatch()


def _images(records: Dataset, request: Request, epoch: int) -> Dataset:
    def train(record: Any, draw: Any) -> tuple[Any, Any]:
        crop = augment.decode_crop(record[0], *draw[:2])
        return augment.resize_and_flip(crop, draw[2], request), record[1]

    def evaluate(image: Any, label: Any) -> tuple[Any, Any]:
        return augment.evaluation_image(image, request), label

    source = tf.data.Dataset.zip(records, _draws(request, epoch)) if request.train else records
    work = tf.autograph.experimental.do_not_convert(train if request.train else evaluate)
    return source.map(work, num_parallel_calls=request.workers)


def _with_threads(dataset: Dataset, request: Request) -> Dataset:
    options = tf.data.Options()
    options.threading.private_threadpool_size = request.workers
    options.threading.max_intra_op_parallelism = 1
    # Autotuning would add threads and buffers that the sweep did not ask for.
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return dataset.with_options(options)
