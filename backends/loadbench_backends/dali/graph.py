"""The operators of the DALI pipeline."""

import hashlib
import os
import random
from contextlib import suppress
from typing import Any

import numpy as np
from nvidia.dali import fn, math, tfrecord, types

from loadbench.backend import (
    CROP_ATTEMPTS,
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    SHUFFLE_SAMPLES,
    STD,
    CacheEntry,
    ImageFiles,
    RecordShards,
    Request,
    TarShards,
    cache_dir,
    eval_short_side,
)
from loadbench_backends.dali.formats import PngCopies

Node = Any
READER = "reader"
# The hardware decoder reserves memory for an image of this size, as growing it later stalls the
# GPU. These are NVIDIA's figures for ImageNet's largest photographs. Larger ones still decode.
LARGEST_WIDTH = 5980
LARGEST_HEIGHT = 6430


def read(request: Request, epoch: int, copies: PngCopies) -> tuple[Node, Node]:
    """Read encoded images and labels. DALI gives each rank an equal run of the whole sequence."""
    data = request.data
    arguments = _reader_arguments(request, epoch)
    order_seed = request.seed_for("order", epoch)
    if isinstance(data, ImageFiles):
        order = np.arange(len(data))
        if request.train:
            np.random.RandomState(order_seed).shuffle(order)
        files = [_utf8_path(copies.decodable(data.path(index))) for index in order.tolist()]
        labels = data.labels[order].tolist()
        encoded, labels = fn.readers.file(files=files, labels=labels, **arguments)
        return encoded, labels
    assert isinstance(data, TarShards | RecordShards)
    shards = list(data.shards)
    if request.train:
        random.Random(order_seed).shuffle(shards)
    paths = [_utf8_path(str(shard.path)) for shard in shards]
    indexes = [_utf8_path(str(data.index_path(shard))) for shard in shards]
    arguments |= {"random_shuffle": request.train, "initial_fill": SHUFFLE_SAMPLES}
    if isinstance(data, TarShards):
        return _read_tars(data, paths, indexes, arguments)
    return _read_records(data, paths, indexes, arguments)


def _reader_arguments(request: Request, epoch: int) -> dict[str, Any]:
    # What DALI calls a shard is one rank's share of the samples.
    shares = request.world_size
    share = request.rank
    if len(request.data) < shares:
        # A reader refuses more shares than samples. Each rank has one sample or none.
        shares = len(request.data)
        share = request.own_range.start
    return {
        "name": READER,
        "shard_id": share,
        "num_shards": shares,
        "stick_to_shard": True,
        # A mapped file that shrinks ends the process with a bus error, which cannot be caught.
        "dont_use_mmap": True,
        "seed": request.seed_for("shuffle", epoch, request.rank),
    }


def _read_tars(
    data: TarShards, paths: list[str], indexes: list[str], arguments: dict[str, Any]
) -> tuple[Node, Node]:
    encoded, label_text = fn.readers.webdataset(
        paths=paths,
        index_paths=indexes,
        ext=[";".join(data.image_keys), data.label_key],
        missing_component_behavior="error",
        **arguments,
    )
    return encoded, fn.pad(label_text, fill_value=ord(" "))


def _read_records(
    data: RecordShards, paths: list[str], indexes: list[str], arguments: dict[str, Any]
) -> tuple[Node, Node]:
    features = {
        data.image_key: tfrecord.FixedLenFeature((), tfrecord.string, ""),
        data.label_key: tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    record = fn.readers.tfrecord(path=paths, index_path=indexes, features=features, **arguments)
    return record[data.image_key], record[data.label_key]


def _utf8_path(path: str) -> str:
    """Reach a file through a link if its path is not valid UTF-8, as DALI takes no other."""
    with suppress(UnicodeEncodeError):
        path.encode()
        return path
    link = cache_dir() / "links" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    return str(CacheEntry(link).get(lambda draft: draft.symlink_to(os.path.abspath(path))))


def decode(encoded: Node, request: Request, on_gpu: bool) -> Node:
    """Decode the whole image for evaluation, and only its random crop for training."""
    arguments: dict[str, Any] = {
        "device": "cpu",
        "output_type": types.RGB,
        "adjust_orientation": False,
    }
    if on_gpu:
        arguments |= {
            "device": "mixed",
            "hw_decoder_load": request.options["hw_decoder_load"],
            "preallocate_width_hint": LARGEST_WIDTH,
            "preallocate_height_hint": LARGEST_HEIGHT,
        }
    if not request.train:
        return fn.decoders.image(encoded, **arguments)
    return fn.decoders.image_random_crop(
        encoded,
        random_area=list(CROP_SCALE),
        random_aspect_ratio=list(CROP_RATIO),
        num_attempts=CROP_ATTEMPTS,
        **arguments,
    )


def augment(encoded: Node, images: Node, request: Request) -> Node:
    """Resize, then flip or crop. uint8 comes out channels-last, and floats channels-first."""
    side = request.image_size
    if request.train:
        images = _resize(images, [side, side])
        flip = fn.random.coin_flip()
        if request.uint8:
            return fn.flip(images, horizontal=flip)
        return _normalize(images, side, mirror=flip)
    size, position = _centre_crop(encoded, side)
    images = _resize(images, size)
    if request.uint8:
        return fn.crop(images, crop=[side, side], **position)
    return _normalize(images, side, mirror=0, **position)


def _resize(images: Node, size: Node) -> Node:
    return fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)


def _normalize(images: Node, side: int, **arguments: Node) -> Node:
    return fn.crop_mirror_normalize(
        images,
        crop=[side, side],
        mean=[255 * mean for mean in MEAN],
        std=[255 * std for std in STD],
        dtype=types.FLOAT,
        output_layout="CHW",
        **arguments,
    )


def _centre_crop(encoded: Node, side: int) -> tuple[Node, dict[str, Node]]:
    """Compute torchvision's size and crop position. DALI's rounding would be a pixel off."""
    shape = fn.peek_image_shape(encoded, adjust_orientation=False)[:2]
    size = shape * eval_short_side(side) // fn.reductions.min(shape)
    slack = size - side
    half = slack // 2
    # Halves round to even, as in Python: up where both the slack and its half are odd.
    corner = half + (slack & half & 1)
    position = corner / math.max(slack, 1)
    return fn.cast(size, dtype=types.FLOAT), {"crop_pos_y": position[0], "crop_pos_x": position[1]}
