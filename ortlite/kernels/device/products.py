"""MatMul and Gemm, dense or with one sparse operand on either side."""

from __future__ import annotations

import math
from typing import TypeAlias

from ortlite.devices.cuda import CUDADriver
from ortlite.devices.driver import GROUP_SIZE
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.rounding import divide_up, round_up
from ortlite.framework.status import invalid_argument
from ortlite.kernels.device import sliced_matrix
from ortlite.kernels.device.columns import Columns
from ortlite.kernels.device.elementwise import NO_EPILOGUE, Epilogue, Sums
from ortlite.kernels.device.layout import broadcast_shape, copied, copy, merged, walk
from ortlite.kernels.device.script import WARPS, Script, lanes_for, struct
from ortlite.kernels.device.sliced_matrix import SlicedMatrix
from ortlite.kernels.device.sparse_matrix import SparseMatrix
from ortlite.plan.views import FLOAT32, View, contiguous_strides

DENSE_TILE = 64
_MOST_VECTOR_COLUMNS = 4  # so few cannot fill a warp with columns, so its lanes take entries

# A sparse operand has a row for each of the result's rows (on the left) or columns (on the right).
Sparse: TypeAlias = SparseMatrix | SlicedMatrix
Factor: TypeAlias = View | Sparse


def matmul(script: Script, a: Factor, b: Factor, epilogue: Epilogue = NO_EPILOGUE) -> View:
    """As `np.matmul`."""
    if not a.shape or not b.shape:
        raise invalid_argument("MatMul takes no scalars")
    if isinstance(a, Sparse) and isinstance(b, Sparse):
        if _harm_of_densifying(a, b) < _harm_of_densifying(b, a):
            return matmul(script, a.to_dense(script), b, epilogue)
        return matmul(script, a, b.to_dense(script).matrix_transpose(), epilogue)
    if isinstance(b, Sparse):
        assert isinstance(a, View)
        check_depth(a.shape[-1], b.shape[1])
        return _sparse_product(script, b, a, epilogue, -1)
    if isinstance(a, Sparse):
        x, axis = (b, -1) if b.ndim == 1 else (b.matrix_transpose(), -2)
        check_depth(a.shape[1], x.shape[-1])
        return _sparse_product(script, a, x, epilogue, axis, on_left=True)
    return _dense_product(script, a, b, epilogue)


def _harm_of_densifying(matrix: Sparse, other: Sparse) -> tuple[bool, int]:
    """It must not turn absent entries into zeros that meet an inf or NaN. After that, size."""
    skips_absent = isinstance(matrix, SparseMatrix) and not matrix.is_weight
    return skips_absent and not other.is_finite, math.prod(matrix.shape)


def check_depth(left: int, right: int) -> None:
    if left != right:
        raise invalid_argument(f"the inner dimensions differ: {left} and {right}")


def batches(batch: Shape, *views: View) -> tuple[Array, list[Array]]:
    """The sizes of a batch, and the kernels' `Matrices` for views of [..., lines, depth] in it."""
    whole = [view.broadcast_to(batch + view.shape[-2:]) for view in views]
    sizes, *steps = walk(batch, *(view.strides[:-2] for view in whole))
    return struct(sizes), [struct(n, x.strides[-2:]) for n, x in zip(steps, whole, strict=True)]


def _dense_product(script: Script, a: View, b: View, epilogue: Epilogue) -> View:
    kept = a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    axis = -1 if b.ndim > 1 else None
    a = a.broadcast_to((1, *a.shape)) if a.ndim == 1 else a
    b = b.broadcast_to((1, *b.shape)) if b.ndim == 1 else b.matrix_transpose()
    check_depth(a.shape[-1], b.shape[-1])
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = batch + kept
    if b.ndim == 2 and a.size and (flat := a.reshape((a.size // a.shape[-1], a.shape[-1]))):
        a, batch = flat, ()
    (rows, depth), columns = a.shape[-2:], b.shape[-2]
    source = epilogue.source("tiles.h", "dense.c", dtype=a.dtype)

    driver = script.driver
    if isinstance(driver, CUDADriver) and (layouts := _for_cublas(batch, a, b)):
        sums = Sums(script, epilogue, shape, axis, unfinished=True)
        sizes = math.prod(batch), rows, columns, depth
        script.call(driver.multiply, 1, a, *layouts[0], b, *layouts[1], sums.view, *sizes)
        return sums.finish(source)
    sums = Sums(script, epilogue, shape, axis, a.dtype)
    batch_sizes, (left, right) = batches(batch, a, b)
    groups = math.prod(batch) * divide_up(rows, DENSE_TILE) * divide_up(columns, DENSE_TILE)
    arguments = a, left, b, right, batch_sizes, rows, columns, depth, *sums.arguments()
    script.launch(source, "dense_product", groups, *arguments)
    return sums.finish(source)


def _for_cublas(batch: Shape, *views: View) -> list[Shape] | None:
    """For views of [..., lines, depth]: whether a line is contiguous, the stride along the other
    axis, and that of the batch. None if cuBLAS cannot read them."""
    whole = [view.broadcast_to(batch + view.shape[-2:]) for view in views]
    sizes, *batch_steps = merged(batch, *(view.strides[:-2] for view in whole))
    layouts: list[Shape] = []
    for view, steps in zip(whole, batch_steps, strict=True):
        if view.dtype != FLOAT32 or not view.size or len(sizes) > 1 or sum(steps) < 0:
            return None
        for inner, outer in (-1, -2), (-2, -1):
            length = view.shape[inner]
            pitch = view.strides[outer] if view.shape[outer] > 1 else length
            if (view.strides[inner] == 1 or length == 1) and pitch >= length:
                layouts.append((int(inner == -1), pitch, sum(steps)))
                break
        else:
            return None
    return layouts


def _sparse_product(
    script: Script, matrix: Sparse, x: View, epilogue: Epilogue, axis: int, *, on_left: bool = False
) -> View:
    """x has its features along its last axis. The matrix's rows lie along `axis` of the result."""
    rows, depth = matrix.shape
    edge = x.ndim + axis
    shape = (*x.shape[:edge], rows, *x.shape[edge:-1])
    if isinstance(matrix, SlicedMatrix):
        along_depth = not on_left and depth % 4 == 0
        if along_depth and not _has_aligned_lines(x):
            x = copied(script, x)
        columns = Columns.of(x)
        return sliced_matrix.multiply(
            script, matrix, columns, epilogue, shape, axis, along_depth=along_depth
        )
    sums = Sums(script, epilogue, shape, axis, x.dtype, unfinished=matrix.is_weight)
    source, columns = matrix.source(epilogue), Columns.of(x)
    count, rest = columns.positions, [*columns.arguments(), *sums.arguments()]
    if count <= _MOST_VECTOR_COLUMNS:
        groups = count * divide_up(rows, WARPS)
        script.launch(source, "sparse_vector_product", groups, *matrix.parts, rows, *rest)
    else:
        lines, quads = _as_lines(script, x), divide_up(count, 4)
        lanes = lanes_for(quads)
        height = GROUP_SIZE // lanes * matrix.rows_per_thread
        groups = divide_up(rows, height) * divide_up(quads, lanes)
        arguments = *matrix.parts, rows, lines, count, quads, lanes, *sums.arguments()
        script.launch(source, "sparse_product", groups, *arguments)
    if matrix.is_weight:
        script.launch(source, "spoil_pruned", count, *matrix.parts, rows, depth, *rest)
    return sums.finish(source)


def _has_aligned_lines(x: View) -> bool:
    """Whether its last axis can be read four elements at a time."""
    outer = (step for length, step in zip(x.shape, x.strides[:-1], strict=False) if length > 1)
    return x.strides[-1] == 1 and not any(n % 4 for n in (x.offset // x.dtype.itemsize, *outer))


def _as_lines(script: Script, x: View) -> View:
    """A line for each feature, with all positions, and room up to a multiple of four."""
    positions, depth = x.shape[:-1], x.shape[-1]
    length = round_up(math.prod(positions), 4)
    moved = x.transpose([-1, *range(x.ndim - 1)])
    if moved.is_contiguous() and x.size == depth * length and not x.offset:
        return x
    lines = script.allocate((depth, length), x.dtype)
    inside = lines._replace(shape=moved.shape, strides=(length, *contiguous_strides(positions)))
    copy(script, moved, inside)
    return lines
