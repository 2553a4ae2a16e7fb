"""Where a tensor's bytes are: in its message, lifted out of it, or in a file beside the model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import TensorProto

from ortlite.framework.arrays import Array
from ortlite.framework.status import Error, StatusCode, invalid_argument, invalid_graph
from ortlite.graph.stamps import Stamp, stamp_of
from ortlite.graph.wire import read_bytes


@dataclass(frozen=True)
class Payloads:
    """The raw data of one model. `model_path` is None for a model that came from memory.

    `stamps` gains each file, as it was just before it was first read.
    """

    model_path: Path | None = None
    detached: dict[bytes, Array] = field(default_factory=dict)
    stamps: dict[Path, Stamp] = field(default_factory=dict)
    chosen_folder: Path | None = None

    @property
    def folder(self) -> Path | None:
        """What external locations are relative to."""
        return self.chosen_folder or (self.model_path and self.model_path.parent)

    def read(self, tensor: TensorProto, size: int, what: str) -> Array | None:
        """The tensor's bytes, or None if it uses typed fields. `size` is what its shape needs."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._read_external(tensor, size, what)
        if not (raw := tensor.raw_data):
            return None
        if self.detached and raw in self.detached:
            return self.detached[raw]
        return np.frombuffer(raw, np.uint8)

    def _read_external(self, tensor: TensorProto, size: int, what: str) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location")
        if not isinstance(location, str) or not location or "\0" in location:
            raise invalid_graph(f"{what}: its external data has no valid location")
        what = f"{what}: external data {location!r}"
        offset = _count(entries.get("offset") or "0", f"{what} has the offset")
        length = _count(entries.get("length") or "0", f"{what} has the length")
        if length not in (0, size):
            raise invalid_graph(f"{what} has the length {length}, but the shape needs {size} bytes")
        if (folder := self.folder) is None:
            raise invalid_argument(
                f"{what} cannot be found for a model given in memory; pass the model's path"
            )
        try:
            path = _confine(folder, location, self.model_path, what)
            if not path.is_file():
                raise Error(
                    StatusCode.NO_SUCH_FILE, f"{what} is missing; copy it to {str(folder)!r}"
                )
            if (named := folder.absolute() / os.path.normpath(location)) not in self.stamps:
                self.stamps[named] = stamp_of(path)
            with path.open("rb") as stream:
                if offset + size > os.fstat(stream.fileno()).st_size:
                    raise EOFError
                stream.seek(offset)
                return read_bytes(stream, size)
        except EOFError:
            raise invalid_graph(
                f"{what} is too short: the tensor needs {size} bytes from offset {offset}; "
                "download or copy the file again"
            ) from None
        except OSError as error:
            raise Error(StatusCode.FAIL, f"{what} cannot be read: {error.strerror}") from None


def _count(text: str | bytes, what: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise invalid_graph(f"{what} {text!r}, which is not a count of bytes")
    return int(text)


def _confine(folder: Path, location: str, model_path: Path | None, what: str) -> Path:
    """The real path of `location`, which a model must not be able to aim at any other file."""
    relative = Path(os.path.normpath(location))
    if not relative.anchor and ".." not in relative.parts:
        path = Path(os.path.realpath(folder / relative))
        real_folder = Path(os.path.realpath(folder))
        if any(map(path.is_relative_to, [real_folder, *_blob_folders(real_folder)])):
            return path
        if model_path is not None:
            # A model that is itself a link may reach what lies beside it where it really is.
            home = Path(os.path.realpath(model_path)).parent
            if path.parent == home or path == home / relative:
                return path
    raise invalid_graph(
        f"{what} lies outside the model's folder {str(folder)!r}; "
        "put the file itself, not a link, in that folder, and name it by a relative path"
    )


def _blob_folders(folder: Path) -> list[Path]:
    """Where the links of a Hugging Face snapshot lead, if `folder` is in one."""
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            return [repository / "blobs", repository.parent / "blobs"]
    return []
