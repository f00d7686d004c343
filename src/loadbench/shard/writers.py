"""Write one shard, in either format, with its index and checksum."""

import hashlib
import tarfile
from abc import ABC, abstractmethod
from typing import BinaryIO

from loadbench.data.index import Span, record_index_text, tar_index_text
from loadbench.data.manifest import StoredFile
from loadbench.data.records import build_example, frame
from loadbench.data.tars import Member
from loadbench.schema.data import ShardFormat


class Writer(ABC):
    def __init__(self, file: BinaryIO, classes: int) -> None:
        self._file = file
        self._label_digits = len(str(classes - 1))
        self._digest = hashlib.sha256()
        self._size = 0

    @abstractmethod
    def add(self, key: str, jpeg: bytes, label: int) -> None: ...

    @abstractmethod
    def index(self) -> str: ...

    def finish(self) -> StoredFile:
        return StoredFile(size_bytes=self._size, sha256=self._digest.hexdigest())

    def _write(self, *pieces: bytes) -> None:
        for piece in pieces:
            self._file.write(piece)
            self._digest.update(piece)
            self._size += len(piece)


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
        info = tarfile.TarInfo(name)
        info.size = len(data)
        offset = self._size + tarfile.BLOCKSIZE
        self._write(info.tobuf(tarfile.USTAR_FORMAT), data, bytes(-len(data) % tarfile.BLOCKSIZE))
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
