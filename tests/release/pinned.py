"""What the tests of releases share with the scripts that write their files."""

import json
import math
import shutil
from pathlib import Path

import loadbench
from loadbench.backend import MEAN, STD
from pictures import identify

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
# Where the files are written, so that the paths in them are the same on every machine.
NEUTRAL_ROOT = "/tmp/loadbench-release"
LOADERS = [
    ("imagefolder", "folder"),
    ("webdataset", "webdataset"),
    ("turbo", "folder"),
    ("turbo", "webdataset"),
    ("turbo", "tfds"),
    ("tfds", "tfds"),
    ("dali", "folder"),
]

# Keys whose text a later release may word in another way.
WORDING = {
    *("title", "label", "what", "name", "source", "caveat", "a", "b"),
    *("cause", "remedy", "cost", "costs", "failures", "warnings", "notes", "text", "fix"),
    *("code", "command", "prepare", "config", "create_loader", "pytorch", "timm"),
}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n", encoding="utf-8")


def differences(released, now, wording=(), path=""):
    """List what `now` has lost or changed. It may have more keys, and reword `wording`."""
    key = path.rpartition(".")[2]
    if key in wording and is_text(released):
        kept = type(now) is type(released) and (bool(now) or not released)
    elif isinstance(released, dict) and isinstance(now, dict):
        found = [f"{path}.{name} is gone" for name in released if name not in now]
        for name in released.keys() & now.keys():
            found += differences(released[name], now[name], wording, f"{path}.{name}")
        return found
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        found = []
        for index, item in enumerate(released):
            found += differences(item, now[index], wording, f"{path}[{index}]")
        return found
    elif isinstance(released, float) and isinstance(now, int | float):
        kept = math.isclose(released, now, rel_tol=1e-6, abs_tol=1e-12)
    else:
        kept = released == now and isinstance(released, bool) == isinstance(now, bool)
    if kept:
        return []
    return [f"{path} was {released!r}, and is {now!r}"]


def is_text(value):
    if isinstance(value, list):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, str)


def working_copy(release, folder):
    """Copy a release's files, with the paths in them pointing into the copy."""
    shutil.copytree(release, folder)
    for path in [*folder.glob("results/*/*.json"), *folder.glob("configs/*.toml")]:
        text = path.read_text(encoding="utf-8")
        path.write_text(text.replace(NEUTRAL_ROOT, folder.as_posix()), encoding="utf-8")
    return folder


def open_loader(release, backend, form, train=True):
    return loadbench.create_loader(
        release / ("pictures" if form == "folder" else "shards"),
        backend=backend,
        data_format=form,
        train=train,
        split="train",
        batch_size=2,
        image_size=16,
        workers=1,
        seed=5,
    )


def labels_and_numbers(batch):
    """A batch's labels, and the number painted on each of its pictures."""
    images, labels = batch
    mean = images.new_tensor(MEAN).view(3, 1, 1)
    std = images.new_tensor(STD).view(3, 1, 1)
    painted = identify((images * std + mean) * 255)
    return {"labels": labels.tolist(), "numbers": [number for number, _ in painted]}
