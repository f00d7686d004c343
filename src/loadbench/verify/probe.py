"""A tiny dataset whose pixels are their own coordinates, so that a crop can be read off."""

from pathlib import Path

import numpy as np
from PIL import Image

from loadbench.data.dataset import open_dataset
from loadbench.data.splits import Split
from loadbench.schema.data import Format
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.convert import convert
from loadbench.shard.plan import folder_splits

PROBE_SIZE = (256, 192)
_COPIES = 64


def write_probe(root: Path) -> dict[Format, Split]:
    red, green = np.meshgrid(*((np.arange(side) + 0.5) * 255 / side for side in PROBE_SIZE))
    picture = Image.fromarray(np.dstack([red, green, 0 * red + 128]).round().astype(np.uint8))
    (root / "folder/probe").mkdir(parents=True)
    for number in range(_COPIES):
        picture.save(root / f"folder/probe/{number}.jpg", quality=95, subsampling="4:4:4")
    convert(folder_splits(root / "folder", print), root / "shards", ShardSettings())
    sources = open_dataset([root / "folder", root / "shards"], print).split("train")
    return {form: source.load(None) for form, source in sources.items()}
