"""Gets a ModelProto from a path or bytes, and says what a file is when it is no model."""

from __future__ import annotations

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO, TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.limits import MAX_NESTING
from ortlite.graph.payloads import Payloads
from ortlite.graph.stamps import stamp_of
from ortlite.graph.wire import detach_payloads, promised_size

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto


def read_proto(source: Source, *, detach: bool = False) -> tuple[ModelProto, Payloads]:
    """The model, and the means to read its tensors. A ModelProto is returned as it is.

    With `detach`, large tensors hold a token that only the Payloads can resolve: quicker and
    smaller, but such a model must not be saved.
    """
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise Error(StatusCode.INVALID_PROTOBUF, "the model has no graph")
        return source, Payloads()
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(io.BytesIO(bytes(source)), None, detach)
    if not isinstance(source, str | os.PathLike):
        raise invalid_argument(
            f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}"
        )
    path = Path(os.fsdecode(source))
    if "\0" in str(path):
        raise invalid_argument("the model's path holds a NUL; pass a serialized model as bytes")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            kind = "a folder" if path.is_dir() else "not an ordinary file"
            raise Error(StatusCode.NO_SUCH_FILE, f"{path} is {kind}; pass the .onnx file's path")
        stamp = stamp_of(path)
        with path.open("rb") as stream:
            model, payloads = _parse(stream, path, detach)
        payloads.stamps[path.absolute()] = stamp
        return model, payloads
    except FileNotFoundError:
        raise Error(StatusCode.NO_SUCH_FILE, f"{path}: no such file") from None
    except OSError as error:
        raise Error(StatusCode.FAIL, f"{path} cannot be read: {error.strerror}") from None


def _parse(stream: BinaryIO, path: Path | None, detach: bool) -> tuple[ModelProto, Payloads]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    try:
        data, detached = detach_payloads(stream, size) if detach else (stream.read(), {})
        model = ModelProto.FromString(data)
        if model.HasField("graph"):
            return model, Payloads(path, detached)
        fault = "has no graph: it is truncated, or not an ONNX model"
    except (DecodeError, EOFError, UnicodeDecodeError) as error:
        fault = "is not an ONNX model, or is damaged: it does not parse as protobuf"
        if "depth" in str(error).lower():
            fault = f"is nested deeper than the limit of {MAX_NESTING}"
    stream.seek(0)
    fault = _recognise(stream, size) or fault
    raise Error(StatusCode.INVALID_PROTOBUF, f"{path or 'the model'} {fault}")


def _recognise(stream: BinaryIO, size: int) -> str | None:
    """What the file is instead of a model, for the mistakes that people make."""
    head = stream.read(256)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty; download or export it again"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself; run `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        return "is a web page (HTML), not a model; download the raw file"
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's own .ort format; use the .onnx file that it was made from"
    if head.startswith(b"PK\x03\x04"):
        return "is a zip archive, perhaps a PyTorch checkpoint; unpack it, or export it to ONNX"
    if head.startswith(b"\x1f\x8b"):
        return "is compressed with gzip; unpack it"
    stream.seek(0)
    if head[0] == 0x08 and (promised := promised_size(stream)) and promised > size:
        return f"is truncated: it has {size} bytes of at least {promised}; download it again"
    return None
