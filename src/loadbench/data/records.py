"""The TFRecord container and the `tf.train.Example` inside it, without TensorFlow."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c

from loadbench.data.tars import GZIP_START
from loadbench.remote.url import Location
from loadbench.util.errors import LoadbenchError

HEAD_BYTES, TAIL_BYTES = 12, 4
# Protocol buffers cannot be larger.
MAX_RECORD_BYTES = 2**31 - 1

Feature = bytes | int | None
"""The first value of a bytes or int64 feature; None for any other."""


def frame(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """A record, in the pieces that are written one after another."""
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length), payload, _checksum(payload)


def record_spans(path: Location) -> Iterator[tuple[int, int]]:
    """Each record's offset and size, framing included. On a disk, it reads the headers alone."""
    with path.open("rb", buffering=0) as file:
        yield from _spans(file, path)


def _spans(file: BinaryIO, path: Location) -> Iterator[tuple[int, int]]:
    end, offset = path.stat().st_size, 0
    while offset < end:
        file.seek(offset)
        head = file.read(HEAD_BYTES)
        length = int.from_bytes(head[:8], "little")
        size = HEAD_BYTES + length + TAIL_BYTES
        if head[8:] != _checksum(head[:8]) and offset == 0 and head.startswith(GZIP_START):
            raise LoadbenchError(f"{path} is compressed. Decompress it with gunzip first.")
        if head[8:] != _checksum(head[:8]) or length > MAX_RECORD_BYTES or offset + size > end:
            raise LoadbenchError(
                f"{path} is truncated, damaged or not a TFRecord file, at byte {offset:,}. "
                "Copy or write it again."
            )
        yield offset, size
        offset += size


def examples(path: Location) -> Iterator[dict[str, Feature]]:
    with path.open("rb") as file:
        for offset, size in _spans(file, path):
            file.seek(offset)
            try:
                yield parse_record(file.read(size))
            except ValueError:
                raise LoadbenchError(
                    f"the record at byte {offset:,} of {path} is not a tf.train.Example. "
                    "Give records with an image and a label feature."
                ) from None


def build_example(image: bytes, label: int) -> bytes:
    """An Example with the features `image` and `label`."""
    label_feature = _nest(1, b"label") + _nest(2, _nest(3, _nest(1, _varint(label))))
    # The image is wrapped four times. Its headers are built apart, so that it is copied once.
    head = b""
    for field, before in ((1, b""), (1, b""), (2, _nest(1, b"image")), (1, b"")):
        head = before + _header(field, len(head) + len(image)) + head
    tail = _nest(1, label_feature)
    return b"".join((_header(1, len(head) + len(image) + len(tail)), head, image, tail))


def parse_record(record: bytes | memoryview) -> dict[str, Feature]:
    """The Example in a framed record. Like DALI, this does not check the record's checksum."""
    return parse_example(memoryview(record)[HEAD_BYTES:-TAIL_BYTES])


def parse_example(payload: bytes | memoryview) -> dict[str, Feature]:
    """Raises `ValueError` if the bytes are not an Example."""
    try:
        features: dict[str, Feature] = {}
        for _, body in _fields(memoryview(payload)):
            for _, entry in _fields(body):
                parts = dict(_fields(entry))
                features[bytes(parts[1]).decode()] = _first_value(parts.get(2, memoryview(b"")))
        return features
    except (IndexError, KeyError) as error:
        raise ValueError("not an Example") from error


def _first_value(feature: memoryview) -> Feature:
    for kind, values in _fields(feature):
        for _, value in _fields(values):
            if kind == 1:
                return bytes(value)
            if kind == 3 and value:  # Packed or not, the first number comes first.
                number = _read_varint(value, 0)[0]
                return number - (1 << 64) if number >> 63 else number
    return None


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        if tag & 7 == 2:
            size, at = _read_varint(message, at)
        elif tag & 7 == 0:
            size = _read_varint(message, at)[1] - at
        else:
            size = {1: 8, 5: 4}[tag & 7]
        if at + size > len(message):
            raise IndexError
        yield tag >> 3, message[at : at + size]
        at += size


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = data[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise IndexError


def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def _header(field: int, size: int) -> bytes:
    return bytes([field << 3 | 2]) + _varint(size)


def _nest(field: int, body: bytes) -> bytes:
    return _header(field, len(body)) + body


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
