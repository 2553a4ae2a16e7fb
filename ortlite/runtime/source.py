"""What a session keeps of its model, so that it can be pickled and loaded again."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from ortlite.framework.status import Error, StatusCode
from ortlite.graph.file import Source
from ortlite.graph.ir import Model
from ortlite.graph.stamps import Stamp, digest_of, is_unchanged, stamp_of

# Loads a model, with its external data from the folder if one is given.
Reader: TypeAlias = Callable[[Source, Path | None], Model]


@dataclass(frozen=True)
class KeptModel:
    """Gives the same model again, or an error that names the file that has changed.

    A pickle may travel or outlive the files, so it holds the model's bytes in place of its path,
    and a digest of each data file.
    """

    source: Path | bytes | onnx.ModelProto
    data_folder: Path | None = None
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)

    def check(self) -> None:
        for path, stamp in self.stamps.items():
            if not is_unchanged(path, stamp):
                raise _changed(path)

    def __reduce__(self) -> tuple[Any, ...]:
        digests = {str(path): digest_of(path) for path in self.stamps if path != self.source}
        path, content = None, self.source
        if isinstance(self.source, Path):
            path, content = str(self.source), _content(self.source)
        self.check()  # last, so that it vouches for what was just read
        return _restore, (path, content, self.data_folder and str(self.data_folder), digests)


def read_and_keep(source: Source | KeptModel, read: Reader) -> tuple[Model, KeptModel]:
    """The model, and what gives it again whatever the caller then does to `source`."""
    if isinstance(source, KeptModel):
        source.check()
        model = read(source.source, source.data_folder)
        source.check()
        return model, source
    model = read(source, None)
    lasting: Path | bytes | onnx.ModelProto
    if isinstance(source, str | os.PathLike):
        lasting = Path(os.fsdecode(source)).absolute()
    else:
        lasting = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else bytes(source)
    return model, KeptModel(lasting, model.data_folder, model.stamps)


def _restore(
    path: str | None,
    content: bytes | onnx.ModelProto,
    data_folder: str | None = None,
    digests: Mapping[str, bytes] | None = None,
) -> KeptModel:
    folder = Path(data_folder) if data_folder else None
    stamps = {}
    for name, digest in (digests or {}).items():
        stamps[Path(name)] = stamp_of(Path(name))
        if digest_of(Path(name)) != digest:
            raise _changed(Path(name))
    if path is not None:  # The file is better than its bytes if it is here too: it takes no memory.
        stamp = stamp_of(file := Path(path))
        if _content(file) == content:
            return KeptModel(file, folder, {**stamps, file: stamp})
    return KeptModel(content, folder, stamps)


def _content(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _changed(path: Path) -> Error:
    return Error(
        StatusCode.NO_SUCH_FILE,
        f"{path} has changed or gone since the session loaded it; a session needs its files as "
        "they were to be pickled, unpickled or given other providers",
    )
