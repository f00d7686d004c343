"""Build trees of empty image files, and see what is found in them."""

import os

from loadbench.data.dataset import open_dataset
from loadbench.data.protocol import Fields


def build(root, *names):
    """Make empty files. A name that ends in a slash gets the folders cat and dog."""
    for name in names:
        for path in [name + "cat/1c.jpg", name + "dog/2d.jpg"] if name[-1] == "/" else [name]:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
    return root


def found(path, notes=None, **fields):
    """Map each split to its images' paths below `path`, and their classes."""
    splits = {}
    notify = print if notes is None else notes.append
    for source in open_dataset([path], notify, Fields(**fields)).sources:
        files = source.load(None)
        names = [os.path.relpath(name, path) for name in files.files()]
        splits[source.split] = dict(
            zip(names, (files.classes[at] for at in files.labels), strict=True)
        )
    return splits
