"""Copies between strided views, which is how a layout or an element type changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import N, Pointer
from ortlite.codegen.script import ABSOLUTE, Argument, Call, Stage
from ortlite.codegen.team import current_team
from ortlite.codegen.values import Float, Int, Mask
from ortlite.framework.arrays import Array, address_of
from ortlite.kernels.cpu.products.non_finite import Witness
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling
from ortlite.plan.views import FLOAT32, View, as_matrices, merge_axes

_TRANSPOSED_ROWS = 256

# The source's element type, and the result's: a float, or bytes for values that are whole.
Types: TypeAlias = tuple[np.dtype[Any], np.dtype[Any]]
_SINGLE = FLOAT32, FLOAT32
_MOVES: dict[int, Types] = {1: (np.dtype(np.uint8), np.dtype(np.uint8)), 4: _SINGLE}  # by size
_Span: TypeAlias = tuple[Int | int, Int]  # a start and a stop


def copy_arrays(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copy each source to its result now. NumPy is several times slower across layouts.

    Both must be aligned, and hold values that float32 does; or both be int32.
    """
    views = [[View.of(array, ABSOLUTE, address_of(array)) for array in pair] for pair in pairs]
    current_team().run_stages(*[copy_stage(*pair) for pair in views])


def copy_stage(source: View, result: View) -> Stage:
    """Copy between two views of one shape."""
    groups = merge_axes([result, source], result.memory_order())
    # If the source runs along another axis than the result, a tile has both.
    across = [group for group in groups[:-1] if source.strides[group[-1]] == 1][:1]
    if across:
        groups.remove(across[0])
        groups.insert(-1, across[0])
    source, result = as_matrices([source, result], groups)
    if across:
        tiling = Tiling(result.shape, _TRANSPOSED_ROWS, PANEL)
    else:
        tiling = Tiling.for_streaming(result.shape, PANEL)
    tiles, types = (tiling.tile(source), tiling.tile(result)), (source.dtype, result.dtype)
    call = copy_call(*tiles, tiling.rows, tiling.lanes, types=types)
    return Stage(tiling.grid, [call])


def copy_call(
    source: Tile,
    result: Tile,
    rows: Argument,
    lanes: Argument,
    padded: bool = False,
    types: Types = _SINGLE,
) -> Call:
    """The rows of a `padded` result have room for whole vectors."""
    if types[0] == types[1] and types[0].kind in "iu":  # Their bits move as they are.
        types = _MOVES.get(types[0].itemsize, types)
    if result.lane_stride != 1 and result.row_stride == 1:
        source, result = (Tile(t.address, t.lane_stride, t.row_stride) for t in (source, result))
        rows, lanes = lanes, rows
    if result.lane_stride != 1:
        kernel = _copy_elements(False, types)
    elif source.lane_stride == 1:
        kernel = _copy_rows(padded, types)
    else:
        kernel = strided_copy(source, types=types)
    return Call(kernel, [*source, *result, rows, lanes])


def strided_copy(source: Tile, *, watched: bool = False, types: Types = _SINGLE) -> Kernel:
    """The kernel that makes lanes adjacent. It takes two Tiles, rows and lanes.

    If `watched`, the address for a Witness's report follows.
    """
    return (_transpose if source.row_stride == 1 else _copy_elements)(watched, types)


class _Copy:
    """The arguments that all copying kernels take."""

    def __init__(self, code: Code, types: Types) -> None:
        source, result = types
        self._code, self._is_boolean = code, source == np.bool_
        stored = np.dtype(np.uint8) if self._is_boolean else source
        self.source = code.elements(stored)
        self.source_row, self.source_lane = code.integer(), code.integer()
        self.result = code.elements(result)
        self.result_row, self.result_lane = code.integer(), code.integer()
        self.rows, self.lanes = code.integer(), code.integer()

    def as_float(self, loaded: Float | Int) -> Float:
        if isinstance(loaded, Float):
            return loaded
        return (loaded.at_most(1) if self._is_boolean else loaded).to_float()

    def by_elements(self, rows: _Span, lanes: _Span, witness: Witness | None) -> None:
        code = self._code
        with code.loop(*rows) as row:
            source, result = (
                self.source + row * self.source_row,
                self.result + row * self.result_row,
            )
            with code.loop(*lanes) as lane:
                element = self.as_float(source[lane * self.source_lane])
                result[lane * self.result_lane] = element
                if witness:
                    witness.see([code.vector(element)])


@generated
def _copy_elements(code: Code, watched: bool, types: Types) -> None:
    copy, witness = _Copy(code, types), Witness(code) if watched else None
    copy.by_elements((0, copy.rows), (0, copy.lanes), witness)
    if witness:
        witness.report(code.floats())


@generated
def _copy_rows(code: Code, padded: bool, types: Types) -> None:
    copy = _Copy(code, types)
    with code.loop(0, copy.rows) as row:
        source, result = copy.source + row * copy.source_row, copy.result + row * copy.result_row
        for lane, mask in code.vectors(copy.lanes):
            vector = copy.as_float((source + lane).load(code.lanes, mask))
            (result + lane).store(vector, None if padded else mask)


@generated
def _transpose(code: Code, watched: bool, types: Types) -> None:
    """Goes square by square: a vector of rows from each lane becomes a vector of lanes."""
    copy, side, witness = _Copy(code, types), code.lanes, Witness(code) if watched else None
    # Without a masked form, LLVM would write a branch for each element, and compile them slowly.
    can_mask = code.target.has("avx512bw") or min(each.itemsize for each in types) >= ITEM

    def flip(steps: list[Int], in_rows: Mask | None = None) -> Iterator[tuple[Pointer[Any], Float]]:
        source = copy.source + lane * copy.source_lane + row
        square = [copy.as_float(start.load(side, in_rows)) for start in _every(source, steps)]
        if witness:
            witness.see(square)
        result = copy.result + row * copy.result_row + lane
        return zip(_every(result, [copy.result_row] * (side - 1)), flipped(square), strict=True)

    # Along the longer side first, so that the operand which is not in cache is read as streams.
    along_lanes = copy.lanes > copy.rows
    with code.loop(0, copy.rows.at_most(copy.lanes), side) as outer:
        with code.loop(0, copy.rows.at_least(copy.lanes), side) as inner:
            row, lane = outer.where(along_lanes, inner), inner.where(along_lanes, outer)
            rows, lanes = copy.rows - row, copy.lanes - lane
            whole = (rows >= side) & (lanes >= side)
            with code.when(whole):
                for start, vector in flip([copy.source_lane] * (side - 1)):
                    start.store(vector)
            with code.when(~whole):
                if can_mask:  # Lanes beyond the edge repeat the last one, and are not stored.
                    steps = [copy.source_lane.where(lanes > n, 0) for n in range(1, side)]
                    in_lanes = code.first_lanes(lanes)
                    for n, (start, vector) in enumerate(flip(steps, code.first_lanes(rows))):
                        start.store(vector, in_lanes & (rows > n))
                else:
                    ends = row + rows.at_most(side), lane + lanes.at_most(side)
                    copy.by_elements((row, ends[0]), (lane, ends[1]), witness)
    if witness:
        witness.report(code.floats())


def _every(start: Pointer[Any], steps: list[Int]) -> Iterator[Pointer[Any]]:
    """`start`, and the address after each step, in one register. LLVM would spill one for each."""
    yield start
    for step in steps:
        start = (start + step).in_register()
        yield start


def flipped(square: list[N]) -> list[N]:
    """The transpose. It swaps the off-diagonal blocks at each scale, from single elements up."""
    side, block = len(square), 1
    while block < side:
        low = [side + n - block if n & block else n for n in range(side)]
        high = [side + n if n & block else n + block for n in range(side)]
        square = [
            square[n - block].shuffle(vector, high)
            if n & block
            else vector.shuffle(square[n + block], low)
            for n, vector in enumerate(square)
        ]
        block *= 2
    return square
