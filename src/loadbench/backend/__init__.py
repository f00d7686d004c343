"""The public contract between loadbench and a backend."""

from loadbench.backend.contract import Backend, Batch, Knob, Options, Problem, Request, Stream
from loadbench.backend.recipe import (
    CROP_RATIO,
    CROP_SCALE,
    MEAN,
    SHUFFLE_SAMPLES,
    STD,
    eval_short_side,
)
from loadbench.backend.slices import Slice, index_batches, share_shards
from loadbench.data.splits import ImageFiles, RecordShards, Shard, Split, TarShards
from loadbench.util.errors import LoadbenchError

__all__ = [
    "CROP_RATIO",
    "CROP_SCALE",
    "MEAN",
    "SHUFFLE_SAMPLES",
    "STD",
    "Backend",
    "Batch",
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
    "eval_short_side",
    "index_batches",
    "share_shards",
]
