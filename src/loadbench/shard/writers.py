"""Write one shard, in either format, with its index and checksum."""

import tarfile
from abc import ABC, abstractmethod
from typing import BinaryIO

import xxhash

from loadbench.data.index import Span, record_index_text, tar_index_text
from loadbench.data.records import build_example, frame
from loadbench.data.tars import Member
from loadbench.schema.data import ShardFormat
from loadbench.schema.manifest import StoredFile

# Threads trade the GIL at every write and digest, so those are few; and a block still fits in
# the processor's cache.
WRITE_BYTES = 1 << 19
_BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = sum(_BLANK_HEADER[:124] + _BLANK_HEADER[135:148] + b" " * 8 + _BLANK_HEADER[156:])


def _tar_header(name: bytes, size: int) -> bytes:
    """A short name and a size in tarfile's own header, which is slow to make afresh."""
    octal = b"%011o" % size
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(name) + sum(octal))
    blank = _BLANK_HEADER
    return b"".join((name, blank[len(name) : 124], octal, blank[135:148], checksum, blank[156:]))


class Writer(ABC):
    def __init__(self, file: BinaryIO, classes: int) -> None:
        self._file = file
        self._label_digits = len(str(classes - 1))
        self._digest = xxhash.xxh128()
        self._pending: list[bytes] = []
        self._size = self._flushed = 0

    @abstractmethod
    def add(self, key: str, jpeg: bytes, label: int) -> None: ...

    @abstractmethod
    def index(self) -> str: ...

    def finish(self) -> StoredFile:
        self._flush()
        return StoredFile(size_bytes=self._size, xxh128=self._digest.hexdigest())

    def _write(self, *pieces: bytes) -> None:
        self._pending += pieces
        self._size += sum(map(len, pieces))
        if self._size - self._flushed >= WRITE_BYTES:
            self._flush()

    def _flush(self) -> None:
        block, self._pending, self._flushed = b"".join(self._pending), [], self._size
        self._digest.update(block)
        self._file.write(block)


class TarWriter(Writer):
    def __init__(self, file: BinaryIO, classes: int) -> None:
        super().__init__(file, classes)
        self._samples: list[dict[str, Member]] = []

    def add(self, key: str, jpeg: bytes, label: int) -> None:
        # DALI hands over the label's characters, so one width keeps its batches rectangular.
        fields = {"jpg": jpeg, "cls": b"%0*d" % (self._label_digits, label)}
        self._samples.append(
            {field: self._member(f"{key}.{field}", data) for field, data in fields.items()}
        )

    def _member(self, name: str, data: bytes) -> Member:
        offset = self._size + tarfile.BLOCKSIZE
        self._write(
            _tar_header(name.encode(), len(data)), data, bytes(-len(data) % tarfile.BLOCKSIZE)
        )
        return Member(name, offset, len(data))

    def index(self) -> str:
        return tar_index_text(self._samples)

    def finish(self) -> StoredFile:
        self._write(bytes(2 * tarfile.BLOCKSIZE))
        return super().finish()


class RecordWriter(Writer):
    def __init__(self, file: BinaryIO, classes: int) -> None:
        super().__init__(file, classes)
        self._spans: list[Span] = []

    def add(self, key: str, jpeg: bytes, label: int) -> None:
        start = self._size
        self._write(*frame(build_example(jpeg, label)))
        self._spans.append((start, self._size - start))

    def index(self) -> str:
        return record_index_text(self._spans)


WRITERS: dict[ShardFormat, type[Writer]] = {"webdataset": TarWriter, "tfds": RecordWriter}
