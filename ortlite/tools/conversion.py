"""sparsify and densify: the same model, with its weights stored the other way."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, SparseTensorProto, numpy_helper

from ortlite.framework.arrays import Array, Shape
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.sparse import host
from ortlite.tools.atomic import check_destination
from ortlite.tools.model_file import allow_sparse_initializers, editing, graphs, nodes, write_model
from ortlite.tools.progress import Progress, silent
from ortlite.tools.pruning import prune_by_magnitude
from ortlite.tools.rewriting import smaller_if_sparse, store, without_excluded
from ortlite.tools.stored import (
    Encoded,
    StoredWeight,
    otherwise_read,
    product_weights,
    stored_bytes,
    stored_weights,
)

_PRUNABLE = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class WeightChange:
    """A weight that was rewritten. `sparse` tells how it is stored now."""

    name: str
    shape: Shape
    nonzeros: int
    sparse: bool
    bytes_before: int
    bytes_after: int


def sparsify(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    prune: float = 0.0,
    block: tuple[int, int] = (1, 1),
    exclude: Iterable[str] = (),
    narrow_indices: bool = False,
    external_data: bool = False,
    progress: Progress | None = None,
) -> list[WeightChange]:
    """Write the model with its weights as sparse initializers, wherever that is smaller.

    Args:
        source: The path of an ONNX file, its bytes, or a ModelProto. It is not changed.
        destination: The file to write, atomically. It may be `source`.
        prune: First make this share of each MatMul, Gemm and convolution weight zero, by magnitude.
            A weight that something else reads too, such as a tied embedding, is left whole.
        block: Prune whole blocks of this size, along the first two axes as they are stored.
        exclude: Names or shell patterns of weights, or of the products that use them, to leave be.
        narrow_indices: Use the narrowest type for indices, in place of int64.
        external_data: Put the tensors' data in a second file, beside `destination`.
        progress: Is called with what is being done, and the share of it that is finished.
    """
    _check_pruning(prune, block)
    path, report = check_destination(destination), progress or silent
    report("reading", 0)
    with editing(source) as model:
        products, shared = product_weights(model), otherwise_read(model)
        weights = without_excluded(stored_weights(model), products, exclude)
        ends = {info.name for graph in graphs(model) for info in graph.output}
        changes, pruned, spared = [], 0, []
        for index, weight in enumerate(weights):
            report("converting", index / len(weights))
            value = before = weight.read()
            # A function's names are its own, whatever the graph calls its weights.
            is_weight = weight.name in products and weight.graph is not None
            if prune and is_weight and _is_prunable(value):
                if weight.name in shared:
                    spared.append(weight.name)
                else:
                    value = _pruned(value, prune, block, weight.name)
                    pruned += 1
            # ONNX Runtime would return a sparse initializer that is an output as a sparse tensor.
            may_be_sparse = weight.graph is not None and weight.name not in ends
            new: Encoded | None
            new = smaller_if_sparse(value, narrow_indices) if may_be_sparse else None
            if new is None and value is not before and isinstance(value, np.ndarray):
                new = numpy_helper.from_array(value)
            if new is not None:
                if isinstance(new, SparseTensorProto):
                    allow_sparse_initializers(model)
                changes.append(_store(weight, value, new))
    for name in spared:
        message = (
            f"{name!r} is not pruned, since more than products read it, as in a tied embedding"
        )
        warnings.warn(message, stacklevel=2)
    if pruned or (prune and not spared):
        done = f"pruned {pruned} weights; that loses accuracy, which `ortlite compress` keeps"
        missed = "nothing was pruned: no MatMul, Gemm or Conv has a floating-point weight to prune"
        warnings.warn(done if pruned else missed, stacklevel=2)
    if narrow_indices and any(change.sparse for change in changes):
        message = "ortlite and ONNX Runtime read narrow indices, but onnx.checker refuses them"
        warnings.warn(message, stacklevel=2)
    report("writing", 1)
    write_model(model, path, external_data=external_data)
    return changes


def densify(
    source: Source,
    destination: str | os.PathLike[str],
    *,
    external_data: bool = False,
    progress: Progress | None = None,
) -> list[WeightChange]:
    """Write the model with dense weights in place of sparse ones. Arguments are as in `sparsify`.

    A weight stays sparse, with a warning, where the model needs that type.
    """
    path, report = check_destination(destination), progress or silent
    report("reading", 0)
    with editing(source) as model:
        weights = [weight for weight in stored_weights(model) if weight.is_sparse]
        needed_sparse = _needed_sparse(model)
        changes = []
        for index, weight in enumerate(weights):
            report("converting", index / len(weights))
            if weight.name in needed_sparse:
                warnings.warn(f"{weight.name!r} stays sparse, as the model needs", stacklevel=2)
                continue
            value = weight.read()
            changes.append(
                _store(weight, value, numpy_helper.from_array(_dense(value, weight.name)))
            )
    report("writing", 1)
    write_model(model, path, external_data=external_data)
    return changes


def _check_pruning(prune: float, block: tuple[int, int]) -> None:
    if not isinstance(prune, numbers.Real) or not 0 <= float(prune) <= 1:
        raise invalid_argument(f"prune is {prune!r}; give a share from 0 to 1, such as 0.9")
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_pair or not all(isinstance(size, numbers.Integral) and size > 0 for size in block):
        raise invalid_argument(f"block is {block!r}; give two positive sizes, such as 4 and 1")
    if max(block) > 1 and not prune:
        raise invalid_argument("block says how to prune, so it needs prune too")


def _is_prunable(value: Array | SparseTensor) -> bool:
    return value.ndim >= 2 and value.dtype.name in _PRUNABLE


def _pruned(
    value: Array | SparseTensor, sparsity: float, block: tuple[int, int], name: str
) -> Array | SparseTensor:
    if max(block) == 1 and host.count_nonzeros(value) <= (1 - sparsity) * value.size:
        return value
    return prune_by_magnitude(_dense(value, name), sparsity, block)


def _needed_sparse(model: ModelProto) -> set[str]:
    ends = [info for graph in graphs(model) for info in (*graph.input, *graph.output)]
    products = [node for node in nodes(model) if node.op_type == "SparseToDenseMatMul"]
    return {info.name for info in ends if info.type.HasField("sparse_tensor_type")} | {
        name for node in products for name in node.input[:1]
    }


def _dense(value: Array | SparseTensor, name: str) -> Array:
    if isinstance(value, SparseTensor):
        return host.densify(value, f"the dense form of {name!r}")
    return value


def _store(weight: StoredWeight, value: Array | SparseTensor, new: Encoded) -> WeightChange:
    before = stored_bytes(weight.tensor)
    store(weight, new)
    sparse = isinstance(new, SparseTensorProto)
    return WeightChange(
        weight.name, value.shape, host.count_nonzeros(value), sparse, before, stored_bytes(new)
    )
