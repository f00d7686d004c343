"""The operators of the DALI pipeline."""

import hashlib
import os
import random
from contextlib import suppress
from typing import Any

import numpy as np
from nvidia.dali import fn, math, tfrecord, types

from loadbench.backend import (
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    SHUFFLE_SAMPLES,
    STD,
    ImageFiles,
    Request,
    TarShards,
    eval_short_side,
)
from loadbench.backend.internal import cache_dir, index_path

Node = Any
READER = "reader"


def read(request: Request, epoch: int) -> tuple[Node, Node]:
    """Encoded images and labels. DALI gives each rank an equal run of the whole sequence."""
    data, seed = request.data, request.seed_for("order", epoch)
    # A reader refuses more shards than samples; then each rank has one sample or none.
    shares = min(request.world_size, len(data))
    common = {
        "name": READER,
        "shard_id": request.rank if shares == request.world_size else request.own_range.start,
        "num_shards": shares,
        "stick_to_shard": True,
        "seed": request.seed_for("shuffle", epoch, request.rank),
    }
    if isinstance(data, ImageFiles):
        order = np.arange(len(data))
        if request.train:
            np.random.RandomState(seed).shuffle(order)
        files = [_utf8(data.path(index)) for index in order.tolist()]
        encoded, labels = fn.readers.file(files=files, labels=data.labels[order].tolist(), **common)
        return encoded, labels
    shards = list(data.shards)
    if request.train:
        random.Random(seed).shuffle(shards)
    common |= {"random_shuffle": request.train, "initial_fill": SHUFFLE_SAMPLES}
    paths = [_utf8(str(shard.path)) for shard in shards]
    indexes = [_utf8(str(index_path(data, shard))) for shard in shards]
    if isinstance(data, TarShards):
        encoded, text = fn.readers.webdataset(
            paths=paths,
            index_paths=indexes,
            ext=[";".join(data.image_keys), data.label_key],
            missing_component_behavior="error",
            **common,
        )
        return encoded, fn.pad(text, fill_value=ord(" "))
    features = {
        data.image_key: tfrecord.FixedLenFeature((), tfrecord.string, ""),
        data.label_key: tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
    }
    record = fn.readers.tfrecord(path=paths, index_path=indexes, features=features, **common)
    return record[data.image_key], record[data.label_key]


def _utf8(path: str) -> str:
    """DALI takes only paths that are valid UTF-8, so any other is reached through a link."""
    with suppress(UnicodeEncodeError):
        path.encode()
        return path
    link = cache_dir() / "links" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(path)
    return str(link)


def decode(encoded: Node, request: Request, on_gpu: bool) -> Node:
    common = {
        "device": "mixed" if on_gpu else "cpu",
        "output_type": types.RGB,
        "adjust_orientation": False,
    }
    if not request.train:
        return fn.decoders.image(encoded, **common)
    return fn.decoders.image_random_crop(
        encoded,
        random_area=list(CROP_SCALE),
        random_aspect_ratio=list(CROP_RATIO),
        num_attempts=10,
        **common,
    )


def augment(encoded: Node, images: Node, request: Request) -> Node:
    """Height, width and channel order for uint8; channels first for normalised floats."""
    side = request.image_size
    size, place = ([side, side], {}) if request.train else _centre_crop(encoded, side)
    images = fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
    flip = fn.random.coin_flip() if request.train else 0
    if request.uint8:
        return (
            fn.flip(images, horizontal=flip)
            if request.train
            else fn.crop(images, crop=[side, side], **place)
        )
    return fn.crop_mirror_normalize(
        images,
        crop=[side, side],
        mirror=flip,
        mean=[255 * mean for mean in MEAN],
        std=[255 * std for std in STD],
        dtype=types.FLOAT,
        output_layout="CHW",
        **place,
    )


def _centre_crop(encoded: Node, side: int) -> tuple[Node, dict[str, Node]]:
    """torchvision's size and crop position. DALI's own rounding would shift it by a pixel."""
    shape = fn.peek_image_shape(encoded, adjust_orientation=False)[:2]
    size = shape * eval_short_side(side) // fn.reductions.min(shape)
    slack = size - side
    corner = slack // 2 + (slack & (slack // 2) & 1)  # Halves round to even, as in Python.
    position = corner / math.max(slack, 1)
    return fn.cast(size, dtype=types.FLOAT), {"crop_pos_y": position[0], "crop_pos_x": position[1]}
