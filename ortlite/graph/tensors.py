"""Turns a model's dense and sparse tensors into validated, read-only constants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.sparse_indices import sort_positions
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_graph, not_implemented
from ortlite.graph.fields import read_dtype, read_text
from ortlite.graph.limits import MAX_RANK
from ortlite.graph.payloads import Payloads
from ortlite.sparse.host import from_linear_entries

# The element types of which a byte holds more than one.
_PACKED_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


def read_tensor(proto: TensorProto, payloads: Payloads, what: str) -> Array:
    """The tensor as an array. `what` names it in errors: "initializer 'w'"."""
    if proto.HasField("segment"):
        raise not_implemented(f"{what}: tensors in segments are not supported")
    dtype = read_dtype(proto.data_type, what)
    shape = _read_shape(tuple(proto.dims), dtype.itemsize, what)
    array = _read_elements(proto, dtype, shape, payloads, what).reshape(shape)
    array.flags.writeable = False
    return array


def _read_shape(shape: Shape, itemsize: int, what: str) -> Shape:
    if len(shape) > MAX_RANK:
        raise invalid_graph(f"{what}: its rank, {len(shape)}, is over the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise invalid_graph(f"{what}: its shape {shape} has a negative size")
    if math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise invalid_graph(f"{what}: its shape {shape} is too large to index with 64 bits")
    return shape


def _read_elements(
    proto: TensorProto, dtype: np.dtype[Any], shape: Shape, payloads: Payloads, what: str
) -> Array:
    def expect(found: int, needed: int, unit: str) -> None:
        if found != needed:
            raise invalid_graph(
                f"{what}: it holds {found} {unit}, but {dtype} of shape {shape} needs {needed}"
            )

    count = math.prod(shape)
    if dtype.kind == "O":
        expect(len(proto.string_data), count, "strings")
        return np.array([read_text(item, what) for item in proto.string_data], object)

    bits = _PACKED_BITS.get(dtype.type.__name__, dtype.itemsize * 8)
    size = (count * bits + 7) // 8
    if (raw := payloads.read(proto, size, what)) is None:
        items = getattr(proto, helper.tensor_dtype_to_field(proto.data_type))
        needed = size if bits in (2, 4) else count * 2 if dtype.kind == "c" else count
        expect(len(items), needed, "values")
        array = numpy_helper.to_array(proto) if count else np.empty(0, dtype)
    else:
        expect(raw.size, size, "bytes")
        array = raw.view(dtype) if bits >= 8 else _unpack(raw, bits, count).view(dtype)
    # Kernels may rely on a boolean being 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array


def _unpack(raw: Array, bits: int, count: int) -> Array:
    """One byte for each element of a stream that holds the lowest bits first."""
    if bits == 6:
        stream = np.unpackbits(raw, count=count * bits, bitorder="little")
        return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")
    parts = [(raw >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, axis=1).reshape(-1)[:count]


def read_sparse_tensor(proto: SparseTensorProto, payloads: Payloads, what: str) -> SparseTensor:
    """The tensor in COO form, sorted."""
    shape = _read_shape(tuple(proto.dims), 1, what)
    values = read_tensor(proto.values, payloads, f"{what}, values")
    if values.ndim != 1:
        raise invalid_graph(f"{what}: its values have the shape {values.shape}, but must be 1-D")
    if proto.indices.data_type or proto.indices.dims:
        indices = read_tensor(proto.indices, payloads, f"{what}, indices")
    else:
        indices = np.empty(0, np.int64)
    positions = _flat_positions(indices, len(values), shape, what)

    if not np.all(positions[1:] > positions[:-1]):
        positions, order = sort_positions(positions)
        if (repeats := np.flatnonzero(positions[1:] == positions[:-1])).size:
            first, second = order[repeats[0] : repeats[0] + 2]
            raise invalid_graph(
                f"{what}: entries {first} and {second} both have the index "
                f"{indices[first].tolist()}, which ONNX forbids; add them up, or keep one"
            )
        values = values[order]
    return from_linear_entries(positions, values, shape)


def _flat_positions(indices: Array, count: int, shape: Shape, what: str) -> Array:
    if count == 0 and indices.size == 0:
        return np.empty(0, np.int64)
    if indices.dtype.kind != "i":
        raise invalid_graph(
            f"{what}: its indices are {indices.dtype}, but must be int8, int16, int32 or int64"
        )
    if indices.shape not in ((count,), (count, len(shape))):
        raise invalid_graph(
            f"{what}: its indices have the shape {indices.shape}, but {count} values in a tensor "
            f"of rank {len(shape)} need ({count},) or ({count}, {len(shape)})"
        )

    def checked(column: Array, size: int, label: str) -> Array:
        column = column.astype(np.int64, copy=False)
        # Read as unsigned, a negative index is too large as well.
        if (unsigned := column.view(np.uint64)).max() >= size:
            entry = np.argmax(unsigned >= size)
            raise invalid_graph(
                f"{what}: entry {entry} has {label.format(column[entry])}, "
                f"which is out of range: the shape is {shape}"
            )
        return column

    if indices.ndim == 1:
        return checked(indices, math.prod(shape), "the flat index {}")
    positions = np.zeros(count, np.int64)
    for axis, size in enumerate(shape):
        label = ("row {}", "column {}")[axis] if len(shape) == 2 else f"index {{}} on axis {axis}"
        positions *= size
        positions += checked(indices[:, axis], size, label)
    return positions
