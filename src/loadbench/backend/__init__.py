"""The contract between loadbench and a backend: all that a backend may import from the core."""

from loadbench.backend.contract import (
    Backend,
    Batch,
    Knob,
    Options,
    Problem,
    Request,
    Stream,
    data_loader_bytes,
)
from loadbench.backend.recipe import (
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    SHUFFLE_SAMPLES,
    STD,
    eval_short_side,
)
from loadbench.backend.slices import Slice, index_batches, share_shards, window_batches
from loadbench.backend.stages import time_prefixes, time_steps
from loadbench.batches import leaves, samples_in
from loadbench.cache import cache_dir
from loadbench.data.images import BadImage, decode_image, inspect_image
from loadbench.data.index import index_path, tar_spans
from loadbench.data.records import parse_record
from loadbench.data.splits import Factory, ImageFiles, RecordShards, Shard, Split, TarShards
from loadbench.data.tars import label_of
from loadbench.errors import LoadbenchError
from loadbench.usercode import load_function

__all__ = [
    "CROP_RATIO",
    "CROP_SCALE",
    "MEAN",
    "SHUFFLE_SAMPLES",
    "STD",
    "Backend",
    "BadImage",
    "Batch",
    "Factory",
    "ImageFiles",
    "Knob",
    "LoadbenchError",
    "Options",
    "Problem",
    "RecordShards",
    "Request",
    "Shard",
    "Slice",
    "Split",
    "Stream",
    "TarShards",
    "cache_dir",
    "data_loader_bytes",
    "decode_image",
    "eval_short_side",
    "index_batches",
    "index_path",
    "inspect_image",
    "label_of",
    "leaves",
    "load_function",
    "parse_record",
    "samples_in",
    "share_shards",
    "tar_spans",
    "time_prefixes",
    "time_steps",
    "window_batches",
]
