"""Which of a model's weights may be rewritten, and how a new value is stored."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import DType
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.fields import read_remark
from ortlite.sparse import host
from ortlite.tools.stored import Encoded, StoredWeight, encode_sparse

_SPARSE_OVERHEAD_BYTES = 16  # of the second tensor's header


def without_excluded(
    weights: list[StoredWeight], products: Mapping[str, set[str]], exclude: Iterable[str]
) -> list[StoredWeight]:
    excluded: set[StoredWeight] = set()
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        matches = {
            weight
            for weight in weights
            for name in map(read_remark, [weight.name, *products.get(weight.name, ())])
            if name == pattern or fnmatchcase(name, pattern)
        }
        if not matches:
            warnings.warn(f"the excluded pattern {pattern!r} matches no weight", stacklevel=3)
        excluded |= matches
    return [weight for weight in weights if weight not in excluded]


def store(weight: StoredWeight, new: Encoded) -> None:
    """Replace the weight. If it becomes dense, so does the type that its graph declares."""
    weight.replace(new)
    if weight.graph is not None and isinstance(new, TensorProto):
        for info in weight.graph.value_info:
            if info.name == weight.name and info.type.HasField("sparse_tensor_type"):
                info.type.CopyFrom(helper.make_tensor_type_proto(new.data_type, new.dims))


def smaller_if_sparse(value: Array | SparseTensor, narrow: bool) -> SparseTensorProto | None:
    index_type = _narrowest_index(value.size) if narrow else np.dtype(np.int64)
    if not isinstance(value, SparseTensor):
        # Shape inference cannot read sparse shapes, axes or pads.
        if not _is_portable(value.dtype) or (value.dtype.kind == "i" and value.ndim < 2):
            return None
        entry_bytes = value.itemsize + index_type.itemsize
        if host.count_nonzeros(value) * entry_bytes + _SPARSE_OVERHEAD_BYTES >= value.nbytes:
            return None
    positions, values = host.linear_entries(value)
    return encode_sparse(positions.astype(index_type, copy=False), values, value.shape)


def _is_portable(dtype: DType) -> bool:
    """Whether ONNX Runtime reads sparse tensors of this type."""
    return dtype.kind in "biuf" or dtype.name == "bfloat16" or dtype.name.startswith("float8")


def _narrowest_index(size: int) -> DType:
    return np.min_scalar_type(-max(size, 1))
