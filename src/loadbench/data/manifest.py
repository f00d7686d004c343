"""The manifest: what `loadbench shard` wrote. It is written last, and marks a whole output."""

import json
from functools import lru_cache

from pydantic import ValidationError

from loadbench.remote.url import Location, version
from loadbench.schema.manifest import MANIFEST_VERSION, Manifest
from loadbench.util.errors import LoadbenchError

MANIFEST_FILE = "loadbench-manifest.json"
INDEX_FOLDER = "index"
WORK_FOLDER = ".loadbench-unfinished"


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST_FILE
    return _read(path, version(path))


@lru_cache(maxsize=4)
def _read(path: Location, version_of_file: object) -> Manifest:
    try:
        stored = json.loads(path.read_bytes())
        if stored["manifest_version"] > MANIFEST_VERSION:
            raise LoadbenchError(
                f"{path} has manifest version {stored['manifest_version']}, and this loadbench "
                f"reads up to {MANIFEST_VERSION}. Upgrade loadbench."
            )
        stored.pop("sha256", None)
        return Manifest.model_validate(stored)
    except (ValueError, KeyError, TypeError, ValidationError):
        raise LoadbenchError(f"{path} is damaged. Copy or write the shards again.") from None


def manifest_folder(shard: Location) -> Location | None:
    """The output folder that a shard belongs to: its own, or the one above NAME/VERSION."""
    folders = shard.parents[:1] if shard.name.endswith(".tar") else shard.parents[2:3]
    return next((folder for folder in folders if (folder / MANIFEST_FILE).is_file()), None)


def manifest_above(shard: Location) -> Manifest | None:
    folder = manifest_folder(shard)
    return read_manifest(folder) if folder else None
