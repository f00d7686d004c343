"""The names that a conversion gets by default."""

import re
from pathlib import PurePath
from typing import TypeVar

AnyPath = TypeVar("AnyPath", bound=PurePath)


def default_output(source: AnyPath) -> AnyPath:
    return source.parent / f"{source.name}-shards"


def tfds_name(folder_name: str) -> str:
    """Lower snake case, with a suffix: `tfds.builder` prefers a built-in dataset to the files."""
    words = re.findall("[a-z0-9]+", folder_name.lower())
    prefix = [] if words and words[0][0].isalpha() else ["images"]
    return "_".join([*prefix, *words, "shards"])
