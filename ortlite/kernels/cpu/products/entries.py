"""Generated loops that take a matrix's entries into a sparse format, and out again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.framework.sparse_indices import compressed_index_type
from ortlite.framework.sparse_tensor import SparseTensor, from_arrays
from ortlite.kernels.cpu.products.format import Packing

# Each entry's place among the values, its row and its input feature.
Entries: TypeAlias = Iterator[tuple[Int, Int, Int]]


def bits_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Values are moved as integers of their size, whatever they mean."""
    return np.dtype(f"i{dtype.itemsize}")


def csr_arguments(matrix: SparseTensor) -> dict[str, Array | int]:
    """What `csr_entries` asks for, and the `source` of the values."""
    indptr, indices, values = (p.numpy() for p in (matrix.indptr, matrix.indices, matrix.values))
    return {"lines": matrix.shape[0], "indptr": indptr, "indices": indices, "source": values}


def csr_entries(code: Code, index_type: np.dtype[Any], transposed: bool) -> Entries:
    indptr, indices = code.integers(index_type, "indptr"), code.integers(index_type, "indices")
    with code.loop(0, code.integer("lines")) as line:
        with code.loop(indptr[line], indptr[line + 1]) as entry:
            yield (entry, indices[entry], line) if transposed else (entry, line, indices[entry])


def unpacked(packing: Packing, walk: Callable[..., Entries], *variant: Hashable) -> SparseTensor:
    """As CSR. `walk(code, *variant)` must give each row's entries in the order of their features.

    It may ask for what a tile may of the packing, and for `rows`, `depth`, `block` and `chunk`.
    """
    rows, depth, dtype, *_ = packing.traits
    sizes = {"rows": rows, "depth": depth, "block": packing.block, "chunk": packing.chunk}
    given: dict[str, Array | int] = {**packing.arrays, **packing.numbers, **sizes}
    counts = np.zeros(rows + 1, np.int64)
    _count(walk, variant).by_name(**given, counts=counts[1:])
    indptr = np.cumsum(counts)
    values = np.empty(indptr[-1], dtype)
    indices = np.empty(len(values), compressed_index_type((rows, depth), len(values)))
    kernel = _collect(walk, variant, bits_of(dtype), indices.dtype)
    kernel.by_name(**given, cursors=indptr.copy(), indices=indices, result=values)
    return from_arrays("csr", (rows, depth), values, indices, indptr)


@generated
def _count(code: Code, walk: Callable[..., Entries], variant: tuple[Hashable, ...]) -> None:
    counts = code.integers(name="counts")
    for _, row, _ in walk(code, *variant):
        counts[row] += 1


@generated
def _collect(
    code: Code,
    walk: Callable[..., Entries],
    variant: tuple[Hashable, ...],
    bits: np.dtype[Any],
    index_type: np.dtype[Any],
) -> None:
    values, result = code.integers(bits, "values"), code.integers(bits, "result")
    cursors, indices = code.integers(name="cursors"), code.integers(index_type, "indices")
    for entry, row, feature in walk(code, *variant):
        cursor = cursors[row]
        result[cursor], indices[cursor] = values[entry], feature
        cursors[row] = cursor + 1
