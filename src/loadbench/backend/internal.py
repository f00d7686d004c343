"""Helpers for the backends that ship with loadbench. Not public: they may change."""

from loadbench.backend.contract import (
    data_loader_bytes,
)
from loadbench.backend.slices import window_batches
from loadbench.backend.stages import time_prefixes, time_steps
from loadbench.data.factory import Factory
from loadbench.data.images import BadImage, decode_image, inspect_image
from loadbench.data.index import index_path, tar_spans
from loadbench.data.records import parse_record
from loadbench.data.tars import label_of
from loadbench.remote.url import Url, side_by_side
from loadbench.util.batches import images_in, leaves, samples_in
from loadbench.util.cache import cache_dir
from loadbench.util.usercode import load_function

__all__ = [
    "BadImage",
    "Factory",
    "Url",
    "cache_dir",
    "data_loader_bytes",
    "decode_image",
    "images_in",
    "index_path",
    "inspect_image",
    "label_of",
    "leaves",
    "load_function",
    "parse_record",
    "samples_in",
    "side_by_side",
    "tar_spans",
    "time_prefixes",
    "time_steps",
    "window_batches",
]
