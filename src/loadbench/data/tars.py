"""Read the structure of a WebDataset tar: its samples, and where their fields lie."""

import json
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loadbench.data.scan import is_junk
from loadbench.remote.url import Location, Url
from loadbench.util.errors import LoadbenchError

# Labels and their JSON wrappers are small. Larger fields are located but not read.
MAX_LABEL_BYTES = 1 << 16
GZIP_START = b"\x1f\x8b"
IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    content: bytes = b""


@dataclass(frozen=True)
class TarSample:
    key: str
    fields: dict[str, Member]


def is_gzip(path: Location) -> bool:
    if isinstance(path, Url):
        return path.read(0, 2) == GZIP_START
    with path.open("rb") as file:
        return file.read(2) == GZIP_START


def tar_samples(
    path: Location, *, contents: Literal["none", "labels", "all"] = "none"
) -> Iterator[TarSample]:
    """Group adjacent members as webdataset does: a name's first dot ends the key."""
    sample = None
    try:
        with path.open("rb") as stream, tarfile.open(fileobj=stream) as tar:
            while info := tar.next():
                folder, name = posixpath.split(info.name)
                stem, _, field = name.partition(".")
                if not info.isfile() or is_junk(name) or not field:
                    continue
                key = posixpath.join(folder, stem)
                if sample and sample.key != key:
                    yield sample
                    sample = None
                sample = sample or TarSample(key, {})
                if field in sample.fields:
                    raise LoadbenchError(
                        f"{path} has {info.name} twice. Write it again, with a key for each sample."
                    )
                content = b""
                small = info.size <= MAX_LABEL_BYTES and field.lower() not in IMAGE_FIELDS
                if (contents == "all" or (contents == "labels" and small)) and (
                    file := tar.extractfile(info)
                ):
                    content = file.read()
                sample.fields[field] = Member(info.name, info.offset_data, info.size, content)
            # tarfile takes a cut or spoilt header for the end; a real end is a block of zeros.
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError
    except (tarfile.TarError, EOFError, zlib.error):
        raise LoadbenchError(
            f"{path} is truncated, damaged or not a tar file. Copy or write it again."
        ) from None
    if sample:
        yield sample


def label_of(content: bytes, field: str | None) -> int:
    """The class in a label member: a decimal, or the value of `field` in a JSON object."""
    if field is None:
        return int(content)
    return int(json.loads(content)[field])
