"""Read slices of TFRecord shards as a dataset of encoded images and labels."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

from loadbench.backend import RecordShards, Slice

Dataset = Any
# Files that are read side by side: TFDS's default. Changing it changes the order of samples.
OPEN_FILES = 16
# The read buffer of each of those files.
BUFFER_BYTES = 1 << 20


def plain(function: Callable[..., Any]) -> Any:
    """Keep AutoGraph from rewriting a function that never branches on a tensor, as that is slow."""
    return tf.autograph.experimental.do_not_convert(function)


def read_slices(data: RecordShards, slices: Sequence[Slice]) -> Dataset:
    """Interleave the slices' records: through TFDS where the data has its metadata."""
    if data.directory:
        return _read_through_tfds(data, slices)
    return _read_bare_files(data, slices)


def _read_through_tfds(data: RecordShards, slices: Sequence[Slice]) -> Dataset:
    # Naming the slices in the split, as in "train[:5]+train[9:]", does not scale: TFDS recurses
    # once for each term, and lists every shard for each. So it is asked for the whole split, and
    # its instructions for the files are then narrowed and put in order.
    def select_slices(file_instructions: Sequence[Any]) -> list[Any]:
        by_name = {instruction.basename(): instruction for instruction in file_instructions}
        return [
            by_name[part.shard.path.name].replace(skip=part.skip, take=part.take) for part in slices
        ]

    dataset = tfds.builder_from_directory(str(data.directory)).as_dataset(
        split=data.split,
        decoders={data.image_key: tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(
            experimental_interleave_sort_fn=select_slices,
            try_autocache=False,  # TFDS would keep a small dataset in RAM.
            skip_prefetch=True,
            interleave_cycle_length=OPEN_FILES,
            interleave_block_length=1,
            num_parallel_calls_for_decode=None,
            num_parallel_calls_for_interleave_files=1,
            override_buffer_size=BUFFER_BYTES,
        ),
    )
    return dataset.map(plain(lambda record: (record[data.image_key], record[data.label_key])))


def _read_bare_files(data: RecordShards, slices: Sequence[Slice]) -> Dataset:
    features = {
        data.image_key: tf.io.FixedLenFeature([], tf.string),
        data.label_key: tf.io.FixedLenFeature([], tf.int64),
    }

    def read(path: Any, skip: Any, take: Any) -> Dataset:
        return tf.data.TFRecordDataset(path, buffer_size=BUFFER_BYTES).skip(skip).take(take)

    def parse(payload: Any) -> tuple[Any, Any]:
        record = tf.io.parse_single_example(payload, features)
        return record[data.image_key], record[data.label_key] - data.first_label

    paths = [os.fsencode(str(part.shard.path)) for part in slices]
    skips = tf.constant([part.skip for part in slices], tf.int64)
    takes = tf.constant([part.take for part in slices], tf.int64)
    files = tf.data.Dataset.from_tensor_slices((paths, skips, takes))
    return files.interleave(plain(read), cycle_length=OPEN_FILES).map(plain(parse))
