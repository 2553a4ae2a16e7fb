"""The task of a product of 8-bit codes: exact sums in int32, which an epilogue then scales.

A task's scratch holds the slice, the tile's spare memory, the sums' origins, and the sums. An
origin is what a sum starts from: its bias, less the codes' zero point times the row's total weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.quads import QUAD, Recoding
from ortlite.codegen.script import SCRATCH, Argument, Call, Linear, Stage
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.rounding import round_up
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.integer_tiles import BYTE_BLOCK, ROW_QUADS, SPARE_BYTES
from ortlite.kernels.cpu.products.multiply import packing_arguments
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling
from ortlite.plan.views import View

INT32 = np.dtype(np.int32)
SPARE_ROWS = 16  # A tile may touch this many sums and origins past a task's last.

_SPARE = BYTE_BLOCK * PANEL
_ORIGINS = _SPARE + SPARE_BYTES


class Offsets(NamedTuple):
    """What the origins are made of."""

    recoding: Recoding  # of the input's codes
    zero_point: View  # of the input; one element
    totals: Array  # of each row's weights, in int32
    biases: Array  # likewise


class ByteFiller(NamedTuple):
    """`kernel(first feature, features, slice, zero point, *arguments)` fills rows of the slice.

    The zero point is that of the slice's bytes.
    """

    kernel: Kernel
    arguments: Sequence[Argument]


def copying_byte_filler(features: Tile, recoding: Recoding) -> ByteFiller:
    """It reads PANEL bytes of each row, which must be adjacent."""
    return ByteFiller(_fill_rows(recoding), features[:2])


def vector_byte_filler(features: Tile, recoding: Recoding) -> ByteFiller:
    """For one token, whose features must be adjacent. It reads less than PANEL past the last."""
    return ByteFiller(_fill_vector(recoding), features[:1])


def add_integer_product(
    binder: Binder,
    tiling: Tiling,
    packing: Packing,
    offsets: Offsets,
    filler: ByteFiller,
    epilogue: Epilogue,
    result: View,
    *,
    one_token: bool = False,
) -> None:
    """Add the stage for `result`, which has the shape that `tiling` cuts, as the epilogue does.

    For one token, the weight's rows lie along the lanes.
    """
    room = round_up((tiling.width if one_token else tiling.height) + SPARE_ROWS, PANEL)
    start = _ORIGINS + (0 if one_token else ITEM * room)
    sums, zero_point = Tile(Linear(start, slot=SCRATCH), PANEL, 1), offsets.zero_point
    arguments = packing_arguments(binder, packing) | {
        "slice": Linear(0, slot=SCRATCH),
        "spare": Linear(_SPARE, slot=SCRATCH),
        "origins": Linear(_ORIGINS, slot=SCRATCH),
        "sums": sums.address,
        "zero_point": Linear(zero_point.offset, slot=zero_point.slot),
        "row_totals": Linear(0, slot=binder.slot_at(address_of(offsets.totals))),
        "biases": Linear(0, slot=binder.slot_at(address_of(offsets.biases))),
        "depth": packing.traits.depth,
        "block": packing.block,
        "first_row": tiling.first_lane if one_token else tiling.first_row,
        "rows": tiling.lanes if one_token else tiling.rows,
        "lanes": 1 if one_token else tiling.lanes,
    }
    tile = packing.one_token_tile() if one_token else packing.tile()
    kernel = _multiply(tile, filler.kernel, offsets.recoding, zero_point.dtype, one_token)
    calls = [Call(kernel, kernel.arranged(arguments, filler.arguments))]
    calls += epilogue.calls(binder, tiling, sums, tiling.tile(result), (INT32, result.dtype))
    scratch = start + ITEM * room * (1 if one_token else PANEL)
    binder.stages.append(Stage(tiling.grid, calls, scratch))


@generated
def _multiply(
    code: Code,
    tile: Kernel,
    filler: Kernel,
    recoding: Recoding,
    zero_type: np.dtype[Any],
    one_token: bool,
) -> None:
    """The arguments without a name are the filler's. For one token, the origins are the sums."""
    depth, block, rows = code.integer("depth"), code.integer("block"), code.integer("rows")
    slice_, origins = code.integers(np.int8, "slice"), code.integers(np.int32, "origins")
    totals, biases = (
        code.integers(np.int32, name) + code.integer("first_row")
        for name in ("row_totals", "biases")
    )
    zero_point = _code_at(code, zero_type) + recoding.offset
    filler_arguments = [code.integer() for _ in range(filler.argument_count - 4)]

    for row, mask in code.vectors(rows):
        total, bias = ((each + row).load(code.lanes, mask) for each in (totals, biases))
        (origins + row).store(bias - total * zero_point)
    with code.loop(0, depth, block) as first:
        count = (depth - first).at_most(block)
        code.call(filler, first, count, slice_, zero_point, *filler_arguments)
        if one_token:
            (slice_ + block).store(code.integer_vector(0, PANEL))
        code.call_by_name(tile, {"block_number": first // block, "features": count})


def _code_at(code: Code, dtype: np.dtype[Any]) -> Int:
    if dtype.kind in "iu":
        return code.integers(dtype, "zero_point")[0]
    word = code.local(1).as_integers(np.int32)
    word[0] = code.floats(dtype, "zero_point")[0].to_int()
    return word[0]


@generated
def _fill_rows(code: Code, recoding: Recoding) -> None:
    first, count, slice_, _ = (
        code.integer(),
        code.integer(),
        code.integers(np.int32),
        code.integer(),
    )
    source, row_stride = code.integers(recoding.stored), code.integer()
    with code.loop(0, count) as row:
        quads = (source + (first + row) * row_stride).as_integers(np.int32)
        for at in range(0, ROW_QUADS, code.lanes):
            (slice_ + row * ROW_QUADS + at).store(recoding((quads + at).load(code.lanes)))


@generated
def _fill_vector(code: Code, recoding: Recoding) -> None:
    first, count, slice_, _ = (
        code.integer(),
        code.integer(),
        code.integers(np.int32),
        code.integer(),
    )
    quads = (code.integers(recoding.stored) + first).as_integers(np.int32)
    with code.loop(0, (count + (QUAD - 1)) // QUAD, code.lanes) as at:
        (slice_ + at).store(recoding((quads + at).load(code.lanes)))
