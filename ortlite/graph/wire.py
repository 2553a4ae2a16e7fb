"""Lifts the large payloads out of a serialized model before protobuf sees it.

Parsing a model whole copies every weight three times, and all of them stay in memory for as long
as any part of the message does. Here each weight is read once, into an array of its own, and a
short token takes its place.
"""

from __future__ import annotations

import os
from typing import BinaryIO

from ortlite.framework.allocator import HOST
from ortlite.framework.arrays import Array

_LARGE = 16 * 1024
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

# The ways to TensorProto.raw_data: by message and field number, what the field holds.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse_tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 22: "sparse_tensor"},
    "sparse_tensor": {1: "tensor", 2: "tensor"},
    "tensor": {9: "payload"},
}
_MAX_DEPTH = 32


def read_bytes(stream: BinaryIO, count: int) -> Array:
    """The next `count` bytes, in memory that goes back to the system when they are dropped.

    Raises EOFError if there are fewer.
    """
    array = HOST.allocate(count).as_array()
    if count and stream.readinto(array.data) != count:  # type: ignore[attr-defined]
        raise EOFError
    return array


def detach_payloads(stream: BinaryIO, size: int) -> tuple[bytes, dict[bytes, Array]]:
    """The model with tokens in place of its large payloads, and the bytes behind each token.

    What does not look like protobuf is passed on unchanged, for the real parser to refuse.
    """
    payloads: dict[bytes, Array] = {}
    return _rewrite(stream, payloads, "model", size, 0), payloads


def _rewrite(
    stream: BinaryIO, payloads: dict[bytes, Array], message: str, end: int, depth: int
) -> bytes:
    if message == "payload":
        token = os.urandom(16)
        payloads[token] = read_bytes(stream, end - stream.tell())
        return token
    pieces = []
    start = kept = stream.tell()  # Bytes from `kept` on are yet to be passed on.
    # A message of many tiny fields holds no weights, and Python would be slow to walk it.
    for _ in range(64 + (end - kept) // 256):
        header = _read_header(stream)
        body = stream.seek(0, os.SEEK_CUR)  # Unlike `tell`, it makes no system call.
        if header is None or body + header[1] > end:
            break
        tag, length = header
        inner = _ROUTES[message].get(tag >> 3)
        if inner and length >= _LARGE and depth < _MAX_DEPTH:
            stream.seek(kept)
            pieces.append(stream.read(start - kept))
            stream.seek(body)
            kept = body + length
            content = _rewrite(stream, payloads, inner, kept, depth + 1)
            pieces += [_varint(tag), _varint(len(content)), content]
        else:
            stream.seek(body + length)
        start = body + length
    stream.seek(kept)
    pieces.append(stream.read(end - kept))
    return b"".join(pieces)


def promised_size(stream: BinaryIO) -> int | None:
    """Where the model's graph ends, if the stream begins as a model does."""
    for _ in range(16):
        if (header := _read_header(stream)) is None:
            break
        tag, length = header
        if tag == 7 << 3 | _LENGTH_DELIMITED:
            return stream.tell() + length
        if length > _LARGE:
            break
        stream.seek(length, os.SEEK_CUR)
    return None


def _read_header(stream: BinaryIO) -> tuple[int, int] | None:
    """A field's tag, and how many of its bytes are still to come."""
    if (tag := _read_varint(stream)) is None:
        return None
    wire_type = tag & 7
    if wire_type in _FIXED_SIZES:
        return tag, _FIXED_SIZES[wire_type]
    if wire_type not in (_VARINT, _LENGTH_DELIMITED) or (number := _read_varint(stream)) is None:
        return None
    return tag, number if wire_type == _LENGTH_DELIMITED else 0


def _read_varint(stream: BinaryIO) -> int | None:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    return None


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
