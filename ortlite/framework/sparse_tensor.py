"""A sparse tensor in the memory of any device, and its exchange with scipy."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from ortlite.framework.allocator import Allocator, check_allocation
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.device import Device
from ortlite.framework.element_types import DType, as_element_array
from ortlite.framework.sparse_indices import (
    Duplicates,
    as_indices,
    canonical_coo,
    canonical_rows,
    check_axis,
    check_count,
    check_row_pointer,
    compressed_index_type,
    to_coordinates,
)
from ortlite.framework.status import invalid_argument
from ortlite.framework.tensor import Tensor, as_shape, read_only, wrap

Format: TypeAlias = Literal["coo", "csr", "bsr"]


class SparseTensor:
    """A tensor that stores some of its elements; the rest are zero.

    | format | values                      | indices                     | indptr             |
    |--------|-----------------------------|-----------------------------|--------------------|
    | coo    | [nnz]                       | [nnz] flat, or [nnz, rank]  | none               |
    | csr    | [nnz]                       | [nnz] columns               | [rows + 1]         |
    | bsr    | [blocks, height, width]     | [blocks] block columns      | [block rows + 1]   |

    Entries are in range, in row-major order and unique; a stored value may be zero. The arrays are
    contiguous, and the index arrays read-only, since kernels trust them. They are int64 in COO;
    in CSR and BSR they are int32 if the sizes and the count of entries fit, else int64.

    The factories copy the caller's indices. They share the values if those are already in order.
    """

    __slots__ = ("__weakref__", "_format", "_parts", "_shape")

    _format: Format
    _shape: Shape
    _parts: tuple[Tensor, ...]

    def __init__(self, *_: object, **__: object) -> None:
        raise invalid_argument(
            "make a SparseTensor with SparseTensor.from_coo, from_csr, from_bsr or from_scipy"
        )

    @staticmethod
    def from_coo(
        values: npt.ArrayLike,
        indices: npt.ArrayLike,
        shape: Iterable[int],
        *,
        duplicates: Duplicates = "error",
    ) -> SparseTensor:
        """A tensor of any rank, from flat positions `[nnz]` or coordinates `[nnz, rank]`."""
        data, shape = _checked("coo", values, shape)
        return from_arrays("coo", shape, *canonical_coo(data, indices, shape, duplicates))

    @staticmethod
    def from_csr(
        values: npt.ArrayLike,
        indices: npt.ArrayLike,
        indptr: npt.ArrayLike,
        shape: Iterable[int],
        *,
        duplicates: Duplicates = "error",
    ) -> SparseTensor:
        """A matrix whose row `r` has the entries from `indptr[r]` up to `indptr[r + 1]`."""
        data, shape = _checked("csr", values, shape)
        return from_arrays("csr", shape, *canonical_rows(data, indices, indptr, shape, duplicates))

    @staticmethod
    def from_bsr(
        values: npt.ArrayLike,
        indices: npt.ArrayLike,
        indptr: npt.ArrayLike,
        shape: Iterable[int],
        *,
        duplicates: Duplicates = "error",
    ) -> SparseTensor:
        """As `from_csr`, but each entry is a dense block. `shape` counts elements."""
        data, shape = _checked("bsr", values, shape)
        return from_arrays("bsr", shape, *canonical_rows(data, indices, indptr, shape, duplicates))

    @staticmethod
    def from_scipy(matrix: Any, *, duplicates: Duplicates = "sum") -> SparseTensor:
        """Any scipy sparse array. COO and BSR keep their format; other matrices become CSR."""
        if not is_scipy_sparse(matrix):
            raise invalid_argument(f"expected a scipy sparse array, not {type(matrix).__name__}")
        if matrix.format == "coo" or matrix.ndim != 2:
            coo = matrix.tocoo()
            positions = _flat_positions(coo)
            return SparseTensor.from_coo(coo.data, positions, coo.shape, duplicates=duplicates)
        if matrix.format == "csc":  # scipy's conversion trusts the indices
            rows = as_indices(matrix.indices, "the indices")
            check_count(matrix.data, rows)
            check_row_pointer(matrix.indptr, matrix.shape[1], len(rows))
            check_axis(rows, 0, matrix.shape)
        if matrix.format not in ("csr", "bsr"):
            check_allocation((matrix.shape[0] + 1,), np.int64, "the row pointer")
            matrix = matrix.tocsr()
        build = SparseTensor.from_bsr if matrix.format == "bsr" else SparseTensor.from_csr
        return build(
            matrix.data, matrix.indices, matrix.indptr, matrix.shape, duplicates=duplicates
        )

    def to_scipy(self) -> Any:
        """The scipy sparse array of this format, over the same values.

        CSR and BSR share their read-only indices too: `copy()` it before changing its structure.
        """
        import scipy.sparse

        if self.dtype.char not in "?bBhHiIlLqQfdFD":
            raise invalid_argument(f"scipy has no sparse arrays of {self.dtype}")
        values, indices = self.values.numpy(), self.indices.numpy()
        matrix: Any
        if self._format == "coo":
            coordinates = indices if indices.ndim == 2 else to_coordinates(indices, self._shape)
            try:
                matrix = scipy.sparse.coo_array((values, tuple(coordinates.T.copy())), self._shape)
            except (TypeError, ValueError) as error:  # rank 0, or above 2 in an older scipy
                raise invalid_argument(f"scipy cannot hold {self!r}: {error}") from None
        else:
            # Given the arrays, scipy's constructor would copy those that are views of a block.
            build = scipy.sparse.csr_array if self._format == "csr" else scipy.sparse.bsr_array
            matrix = build(self._shape, dtype=self.dtype)
            matrix.data, matrix.indices, matrix.indptr = values, indices, self.indptr.numpy()
        matrix.has_canonical_format = True
        return matrix

    @property
    def format(self) -> Format:
        return self._format

    @property
    def shape(self) -> Shape:
        """The shape of the dense tensor."""
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        """The count of elements of the dense tensor."""
        return math.prod(self._shape)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nnz(self) -> int:
        """The count of stored values; in BSR, every element of every block."""
        return self.values.size

    @property
    def nbytes(self) -> int:
        """The memory of the values and the indices."""
        return sum(part.nbytes for part in self._parts)

    @property
    def allocator(self) -> Allocator:
        return self.values.allocator

    @property
    def device(self) -> Device:
        return self.values.device

    @property
    def values(self) -> Tensor:
        return self._parts[0]

    @property
    def indices(self) -> Tensor:
        return self._parts[1]

    @property
    def indptr(self) -> Tensor:
        """The row pointer of CSR or BSR."""
        if self._format == "coo":
            raise invalid_argument("COO has no row pointer; use ortlite.to_sparse(tensor, 'csr')")
        return self._parts[2]

    @property
    def block_shape(self) -> Shape:
        """The height and width of a BSR block; empty for the other formats."""
        return self.values.shape[1:]

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise invalid_argument(
            f"{self!r} does not become dense by accident; call ortlite.to_dense(tensor)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        build = getattr(SparseTensor, f"from_{self._format}")
        return build, (*self._parts, self._shape)

    def __repr__(self) -> str:
        return (
            f"SparseTensor(format={self._format}, shape={self._shape}, dtype={self.dtype}, "
            f"nnz={self.nnz}, device={self.device})"
        )


def is_scipy_sparse(value: object) -> bool:
    """Whether `value` is a scipy sparse array or matrix. Does not import scipy."""
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(value))


def parts_of(tensor: SparseTensor) -> tuple[Tensor, ...]:
    """The values, the indices and, unless it is COO, the row pointer."""
    return tensor._parts


def from_parts(format: Format, shape: Shape, values: Tensor, *structure: Tensor) -> SparseTensor:
    """The inverse of `parts_of`. Checks nothing: the parts must be as SparseTensor promises."""
    tensor = object.__new__(SparseTensor)
    tensor._format, tensor._shape = format, shape
    tensor._parts = (values, *map(read_only, structure))
    return tensor


def from_arrays(format: Format, shape: Shape, values: Array, *structure: Array) -> SparseTensor:
    """A host tensor from entries that are in range, in order and unique. Checks nothing."""
    shape = tuple(map(int, shape))
    index_type = np.int64 if format == "coo" else compressed_index_type(shape, len(values))
    values = np.ascontiguousarray(values)
    return from_parts(
        format,
        shape,
        wrap(values if values.flags.aligned else values.copy()),
        *(wrap(np.ascontiguousarray(array, index_type)) for array in structure),
    )


def _flat_positions(coo: Any) -> Array:
    """Of the entries of a scipy COO array, whose coordinates are checked on the way."""
    shape = as_shape(coo.shape)
    positions = np.zeros(len(coo.data), np.int64)
    for axis, coordinates in enumerate(coo.coords):
        indices = as_indices(coordinates, "the indices")
        check_count(coo.data, indices)
        check_axis(indices, axis, shape)
        positions *= shape[axis]
        np.add(positions, indices, out=positions, dtype=np.int64, casting="unsafe")
    return positions


def _checked(format: Format, values: npt.ArrayLike, shape: Iterable[int]) -> tuple[Array, Shape]:
    data, shape = as_element_array(values, "the values"), as_shape(shape)
    check_rank(format, shape)
    rank = 3 if format == "bsr" else 1
    if data.ndim != rank:
        raise invalid_argument(
            f"the values of {format.upper()} must be {rank}-D, but have shape {data.shape}"
        )
    return data, shape


def check_rank(format: Format, shape: Shape) -> None:
    if format != "coo" and len(shape) != 2:
        raise invalid_argument(
            f"{format.upper()} holds rank 2, but the shape is {shape}; COO holds any rank"
        )
