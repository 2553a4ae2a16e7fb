"""Inputs from files, and outputs to one. Nothing here unpickles."""

import json
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from google.protobuf.message import DecodeError
from onnx import SparseTensorProto, TensorProto

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.ir import ValueType
from ortlite.graph.payloads import Payloads
from ortlite.graph.tensors import read_sparse_tensor, read_tensor
from ortlite.sparse.host import as_coo, with_values
from ortlite.tools.atomic import atomic_write
from ortlite.tools.attachment import cast_values
from ortlite.tools.matrix_market import read_matrix_market

_SCIPY_KEYS = {"format", "shape", "data"}

# What the readers of these formats raise for a damaged file.
_DAMAGE = (
    DecodeError,
    EOFError,
    KeyError,
    NotImplementedError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(path: Path, name: str | None, inputs: Mapping[str, ValueType]) -> dict[str, Any]:
    """The feeds in a file: that for `name`, or else whichever of the model's `inputs` it has."""
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise invalid_argument(f"{path}: an input file's name must end in {', '.join(_READERS)}")
    only = name or (next(iter(inputs)) if len(inputs) == 1 else None)
    try:
        if path.stat().st_size == 0:
            raise invalid_argument("it is empty")
        content = _READERS[suffix](path)
        if isinstance(content, dict) and not (only and inputs[only].kind == "map"):
            feeds = _select(content, name, only, inputs)
        elif only:
            feeds = {only: content}
        else:
            names = ", ".join(map(repr, inputs))
            raise invalid_argument(f"say which of {names} it is, as in --input NAME={path}")
        return {key: _as_declared(feeds[key], inputs[key], key, suffix) for key in feeds}
    except Error as error:
        raise Error(error.status.code, f"{path}: {error}") from None
    except OSError as error:
        raise Error(StatusCode.NO_SUCH_FILE, f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise Error(
            StatusCode.OUT_OF_MEMORY, f"{path}: what it holds does not fit in memory"
        ) from None
    except _DAMAGE as error:
        raise invalid_argument(f"{path} is not a valid {suffix} file: {error}") from None


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Write a NumPy .npz archive that loads without pickle."""
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        taken = set()
        for name, value in outputs.items():
            for key, array in _flatten(_member_name(name), value):
                while key in taken:
                    key += "_"
                taken.add(key)
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, _plain(array), allow_pickle=False)


def _read_numpy(path: Path) -> Any:
    with path.open("rb") as stream:
        if not stream.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise ValueError("NumPy did not write it, or it is a pickle, which is never loaded")
        stream.seek(0)
        try:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if not set(loaded) >= _SCIPY_KEYS:
                return dict(loaded)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            message = "it holds pickled objects, which are never loaded; save text as astype(str)"
            raise invalid_argument(message) from None
    import scipy.sparse

    return SparseTensor.from_scipy(scipy.sparse.load_npz(path))


def _read_protobuf(path: Path) -> Array | SparseTensor:
    data = path.read_bytes()
    # The two messages share field numbers, but only a dense one has a number in field 2.
    if (dense := _parse_dense(data)) is not None:
        return read_tensor(dense, Payloads(path), "the tensor")
    if not (sparse := SparseTensorProto.FromString(data)).values.data_type:
        raise ValueError("it is neither a TensorProto nor a SparseTensorProto")
    return read_sparse_tensor(sparse, Payloads(path), "the sparse tensor")


def _parse_dense(data: bytes) -> TensorProto | None:
    try:
        tensor = TensorProto.FromString(data)
    except DecodeError:
        return None
    return tensor if tensor.data_type else None


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"it has the key {key!r} twice")
    return dict(pairs)


_READERS = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".pb": _read_protobuf,
    ".mtx": read_matrix_market,
    ".json": _read_json,
}


def _select(
    content: dict[str, Any], name: str | None, only: str | None, inputs: Mapping[str, ValueType]
) -> dict[str, Any]:
    if name in content:
        return {name: content[name]}
    if name is None and content and content.keys() <= inputs.keys():
        return content
    if only and len(content) == 1:
        return {only: next(iter(content.values()))}
    held, wanted = (", ".join(map(repr, keys)) for keys in (content, [name] if name else inputs))
    raise invalid_argument(f"it holds {held or 'nothing'}, but the model takes {wanted}")


def _as_declared(value: Any, declared: ValueType, name: str, suffix: str) -> Any:
    """Text has no element types, so it takes the model's. A session does that for JSON's lists."""
    if suffix == ".json" and isinstance(value, dict) and declared.dtype == np.int64:
        return {int(key): item for key, item in value.items()}
    if suffix != ".mtx":
        return value
    if isinstance(value, SparseTensor):
        return with_values(value, cast_values(value.values.numpy(), declared.dtype, name))
    return cast_values(value, declared.dtype, name)


def _member_name(name: str) -> str:
    """`name`, percent-encoded if unpacking the archive could take it for a path to elsewhere."""
    parts = name.split("/")
    is_safe = name.isprintable() and "\\" not in name and name[1:3] != ":/"
    return name if is_safe and parts[0] and ".." not in parts else quote(name, safe="")


def _flatten(key: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, SparseTensor):
        coo = as_coo(value, linear_index=False)
        yield f"{key}/values", coo.values.numpy()
        yield f"{key}/indices", coo.indices.numpy()
        yield f"{key}/shape", np.array(coo.shape, np.int64)
    elif isinstance(value, dict):
        yield f"{key}/keys", np.array(list(value))
        yield f"{key}/values", np.array(list(value.values()))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten(f"{key}/{index}", item)
    elif value is not None:
        yield key, np.asarray(value)


def _plain(array: Array) -> Array:
    """The same values in a type that NumPy's format can name."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
