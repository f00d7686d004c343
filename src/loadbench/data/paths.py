"""Expand what the user typed: paths and URLs, with wildcards and brace ranges."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from loadbench.data.webdataset import SUFFIXES
from loadbench.remote.url import Location, Url
from loadbench.util.errors import UsageError
from loadbench.util.redact import is_url

# Far more than the largest public datasets have, and it stops a mistyped range at once.
MAX_SHARDS = 1_000_000

_WILD = re.compile(r"[*?[]").search


def expand(patterns: Sequence[str]) -> set[Location]:
    urls = [Url.parse(pattern) for pattern in patterns if is_url(pattern)]
    if not urls:
        return {path for pattern in patterns for path in _local(pattern)}
    if len(urls) < len(patterns):
        raise UsageError("the data mixes paths and URLs. Measure each alone, then `compare` them.")
    named = (replace(url, key=key) for url in urls for key in _braces(url.key))
    return {match for url in named for match in _remote(url)}


def missing(name: str, in_range: bool) -> UsageError:
    if in_range or name.lower().endswith(SUFFIXES):
        return UsageError(f"the shard {name} does not exist. Restore it, or check the path.")
    path = Path(name)
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    nearest = get_close_matches(path.name, siblings, n=1)
    hint = f"Did you mean {path.with_name(nearest[0])}?" if nearest else "Check the path."
    return UsageError(f"{name} does not exist. {hint}")


def _local(pattern: str) -> list[Path]:
    if not pattern.strip():
        raise UsageError("the data path is empty. Give a folder of images or shards.")
    pattern = os.path.expanduser(pattern)
    names, paths = [pattern] if os.path.exists(pattern) else _braces(pattern), []
    for name in names:
        if not (matches := [name] if os.path.exists(name) else glob.glob(name)):
            raise missing(name, in_range=len(names) > 1)
        paths += [Path(os.path.abspath(match)) for match in matches]
    return paths


def _remote(url: Url) -> list[Url]:
    if _WILD(url.parent.key):
        raise UsageError(f"{url} has a wildcard in a folder's name. Name the folder in full.")
    if not _WILD(url.name):
        return [url]
    if not (names := [name for name in url.parent.entries() if fnmatchcase(name, url.name)]):
        raise UsageError(f"nothing matches {url}. Check it, or give a range such as {{000..127}}.")
    return [url.parent / name for name in names]


def _braces(pattern: str) -> list[str]:
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except UnbalancedBracesError:
        return [pattern]
    if len(names) > MAX_SHARDS:
        raise UsageError(f"{pattern} names more than {MAX_SHARDS:,} shards. Check the range.")
    return names
