"""Check a folder's subset, and put it beside its shards."""

import hashlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loadbench.data import images
from loadbench.data.manifest import MANIFEST_FILE
from loadbench.data.source import Notify
from loadbench.data.splits import ImageFiles
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.convert import convert
from loadbench.util.errors import LoadbenchError
from loadbench.util.files import locked, write_text
from loadbench.util.formatting import count, size

# Converted subsets that stay in the scratch folder for later runs; older ones are removed.
KEPT_SUBSETS = 4


def usable(files: ImageFiles) -> tuple[ImageFiles, dict[str, str], bool]:
    """The files that every backend reads alike, why the rest are out, and whether all are JPEG."""

    def judge(path: str) -> tuple[str | None, bool]:
        """A cause, and whether it rules the file out even where such files are the norm."""
        try:
            data = images.read(path)
            header = images.inspect_image(data)
            images.decode_image(data, at_least=1)
        except images.BadImage as error:
            return str(error), True
        return header.oddity, header.stock_misreads

    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(judge, files.files()))
    plain = [index for index, (cause, _) in enumerate(verdicts) if cause is None]
    readable = [index for index, (_, fatal) in enumerate(verdicts) if not fatal]
    # In a dataset of PNGs, the PNGs are the workload and not an oddity.
    kept = plain if 2 * len(plain) >= len(readable) else readable
    if not kept:
        raise LoadbenchError(
            f"none of the {count(len(files), 'image')} checked can be used: {files.path(0)} is "
            f"{verdicts[0][0]}. Mend the files; `loadbench shard` converts 16-bit images."
        )
    causes = {
        files.path(i): str(verdicts[i][0]) for i in sorted(set(range(len(files))) - set(kept))
    }
    return files.subset(kept), causes, kept is plain


def moved(files: ImageFiles, root: Path) -> ImageFiles:
    names = ((files.name(index), int(files.labels[index])) for index in range(len(files)))
    return ImageFiles.pack(root, files.classes, names)


def staged_copy(files: ImageFiles, scratch: Path, status: Notify) -> Path:
    """Put a copy of the files and their shards side by side, so that all share one file system."""
    stats = [os.stat(path) for path in files.files()]
    identity = f"{files.fingerprint}{[(s.st_size, s.st_mtime_ns) for s in stats]}"
    home = scratch.absolute() / "loadbench-subsets"
    stage = home / hashlib.sha256(identity.encode()).hexdigest()[:16]
    copy = moved(files, stage / "folder")
    home.mkdir(parents=True, exist_ok=True)
    with locked(home, wait=True):
        whole: list[str | Path] = [
            stage / "seconds",
            stage / "shards" / MANIFEST_FILE,
            *copy.files(),
        ]
        if all(map(os.path.exists, whole)):
            stage.touch()
            return stage
        shutil.rmtree(stage, ignore_errors=True)
        for old in sorted(home.iterdir(), key=os.path.getmtime, reverse=True)[KEPT_SUBSETS - 1 :]:
            shutil.rmtree(old, ignore_errors=True)
        needed, free = 3 * sum(s.st_size for s in stats), shutil.disk_usage(home).free
        if needed > free:
            raise LoadbenchError(
                f"the subset and its shards need {size(needed)}, and {home} has {size(free)} "
                "free. Choose another folder with --scratch, or fewer images with --samples."
            )
        status(f"Converting {count(len(files), 'image')} to shards")
        for origin, target in zip(files.files(), copy.files(), strict=True):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(origin, target)
        started = time.perf_counter()
        convert({"train": copy}, stage / "shards", ShardSettings())
        write_text(stage / "seconds", str(time.perf_counter() - started))
    return stage
