"""Relay's sparse operators.

`data, indices, indptr` is CSR if `data` is 1-D, and BSR if it is [blocks, rows, columns]; order is
free and duplicates add. One SparseTensor or scipy matrix may stand for the three. Results are
ndarrays, or Tensors on the device where an operand is.
"""

from __future__ import annotations

from typing import Any, Literal

from ortlite.ops.calling import call, integer


def sparse_dense(
    dense: Any, data: Any, indices: Any = None, indptr: Any = None, sparse_lhs: bool = False
) -> Any:
    """`dense @ S.T`, with any leading dimensions on `dense`; with `sparse_lhs`, `S @ dense.T`."""
    operands = {"dense": dense, "data": data, "indices": indices, "indptr": indptr}
    return call("sparse_dense", operands, sparse_lhs=int(bool(sparse_lhs)))


def sparse_dense_padded(dense: Any, data: Any, indices: Any = None, indptr: Any = None) -> Any:
    """`dense @ S.T`, for the arrays that `ortlite.sparse.pad_rows` gives."""
    operands = {"dense": dense, "data": data, "indices": indices, "indptr": indptr}
    return call("sparse_dense_padded", operands)


def sparse_transpose(
    data: Any, indices: Any = None, indptr: Any = None, columns: int | None = None
) -> tuple[Any, Any, Any]:
    """The sorted CSR arrays of `S.T`. Three arrays make a square S unless `columns` is given."""
    operands = {"data": data, "indices": indices, "indptr": indptr}
    columns = None if columns is None else integer(columns, "columns")
    values, rows, pointer = call("sparse_transpose", operands, outputs=3, columns=columns)
    return values, rows, pointer


def sparse_add(dense: Any, data: Any, indices: Any = None, indptr: Any = None) -> Any:
    """`dense + S`, which have one shape and one element type."""
    return call("sparse_add", {"dense": dense, "data": data, "indices": indices, "indptr": indptr})


def sparse_conv2d(
    dense: Any,
    data: Any,
    indices: Any = None,
    indptr: Any = None,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    kernel_size: Literal[1, 3] = 1,
) -> Any:
    """A convolution with stride 1 that keeps the image's size. Rows of S are output channels.

    Columns run over (y, x, channel) in NHWC, and over (channel, y, x) in NCHW. 2-D `data` is BSR
    with blocks one column wide.
    """
    operands = {"dense": dense, "data": data, "indices": indices, "indptr": indptr}
    size = integer(kernel_size, "kernel_size")
    return call("sparse_conv2d", operands, layout=layout, kernel_size=size)
