"""The task that every product is made of: fill a slice, run a tile over it, block after block.

A task's scratch holds the slice, then the sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.script import FAULT, Argument, Call, Linear, Stage
from ortlite.codegen.target import current_target
from ortlite.framework.arrays import Shape
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise, Epilogue
from ortlite.kernels.cpu.layout.copying import strided_copy
from ortlite.kernels.cpu.operation import Operation, Pattern
from ortlite.kernels.cpu.products.non_finite import Witness, is_suspect
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.products.tiles import BLOCK, SPARE_ROWS, dense_tile, lane_step
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling, even_piece, scratch_tile
from ortlite.plan.views import View

SLICE_ROWS = BLOCK + 1  # The one after a block's last is zero.
_SLICE, SUMS = scratch_tile(0), scratch_tile(SLICE_ROWS)
_FAULT = Linear(0, slot=FAULT)

CACHED_LANES = 4 * PANEL  # With more tokens than this, activations outgrow the caches.
_CACHED_FEATURES = 1 << 16  # More elements than this have left the second level when they are read.

_TASK_ROWS = {"sparse": 768, "dense": 384}  # Their sums stay in the second cache level.
_FILLING_ROWS = 6  # Filling a slice takes as long as this many dense rows.
_STRAGGLING = 0.1  # the share of a task by which one thread may be later than the others


class Product(Operation):
    """An operation that can take on the elementwise work that follows it.

    The epilogue's other operands are then the last inputs.
    """

    epilogue: Elementwise | None = None

    def _with_epilogue(self, own: Pattern) -> Pattern:
        return own if self.epilogue is None else own.including(self.epilogue.pattern())


class Factor(NamedTuple):
    """The side of a product that is broadcast: a tile, and the arguments of its own.

    A `remedy` follows the tile on a slice that holds inf or NaN. It takes a TileTask, the address
    of the fault, and those arguments.
    """

    tile: Kernel
    arguments: Sequence[Argument]
    depth: int
    block: int
    remedy: Kernel | None = None


class Filler(NamedTuple):
    """The side that lies along the lanes.

    `kernel(first feature, features, slice, lanes, report, *arguments)` fills rows of the slice,
    which are PANEL apart. A Witness of them reports to that address.
    With no kernel, the one argument is the address of such rows for all features.
    """

    kernel: Kernel | None
    arguments: Sequence[Argument]
    features: Tile | None = None  # if it reads one row for each


def packed_factor(
    binder: Binder, weight: PackedWeight, first_row: Linear, *, one_token: bool = False
) -> Factor:
    slots = [binder.slot_at(address) for address in weight.addresses]
    tile = weight.tile(first_row, slots, one_token=one_token)
    return Factor(*tile, weight.depth, weight.block, weight.remedy(one_token=one_token))


def strided_factor(rows: Tile, depth: int) -> Factor:
    """A matrix that is computed in the run, read where it is."""
    block = even_piece(depth, BLOCK)
    return Factor(
        dense_tile(packed=False), [rows.address, block * rows.lane_stride, *rows[1:]], depth, block
    )


def copying_filler(features: Tile) -> Filler:
    if features.lane_stride == 1:
        return Filler(_fill_by_rows(), features, features)
    return Filler(_fill_by(strided_copy(features, watched=True)), features, features)


def multiply_call(
    factor: Factor,
    filler: Filler,
    sums: Tile,
    rows: Argument,
    lanes: Argument,
    ahead: tuple[Tile | None, Tile | None] = (None, None),
) -> Call:
    """The tile fetches `ahead` the features and the destination of the sums, if given."""
    arguments: list[Argument] = [
        factor.depth,
        factor.block,
        _SLICE.address,
        sums.address,
        lanes,
        rows,
    ]
    for tile in ahead:
        arguments += tile[:2] if tile and tile.lane_stride == 1 else (0, 0)
    arguments += (_FAULT if factor.remedy else 0, *factor.arguments, *filler.arguments)
    return Call(_multiply(factor.tile, filler.kernel, factor.remedy), arguments)


def panel_lanes(lanes: int) -> int:
    """The width of the panels that `lanes` are cut into."""
    return even_piece(lanes, PANEL, lane_step(current_target().lanes))


def product_tiling(shape: Shape, weight: PackedWeight | None, threads: int) -> Tiling:
    """The tasks for a result of shape (*outer, rows, lanes)."""
    *outer, rows, lanes = shape
    width = panel_lanes(lanes)
    panels = math.prod(outer) * divide_up(lanes, width)
    chunk = weight.chunk if weight else current_target().dense_rows
    is_sparse = weight is not None and weight.kind == "sparse"
    most = max(_TASK_ROWS["sparse" if is_sparse else "dense"] // chunk, 1)
    filling = _FILLING_ROWS / (max(weight.density, 0.01) if weight and is_sparse else 1) / chunk
    height = chunk * _task_chunks(divide_up(rows, chunk), most, filling, panels, threads)
    # Of the weights and the activations, the larger is the one to read only once. But a thread
    # that stays with its panel finds the activations in its own cache.
    small_weight = weight is not None and weight.nbytes < ITEM * weight.depth * lanes
    return Tiling(shape, height, width, rows_fastest=small_weight or threads > 1)


def _task_chunks(chunks: int, most: int, filling: float, panels: int, threads: int) -> int:
    """The height that finishes soonest, given that each task fills the slices again."""

    def duration(pieces: int) -> int:  # in hundredths, since sizes must stay whole numbers
        rounds = 100 * divide_up(panels * pieces, threads) + round(100 * _STRAGGLING)
        return rounds * (100 * divide_up(chunks, pieces) + round(100 * filling))

    fewest = divide_up(chunks, most)
    if threads == 1:
        return divide_up(chunks, fewest)
    choices = range(fewest, min(fewest + 2 * (threads - 1), chunks) + 1)
    return divide_up(chunks, min(choices, key=duration))


def scratch_bytes(*rows_of_sums: int) -> int:
    return ITEM * PANEL * (SLICE_ROWS + sum(rows_of_sums) + SPARE_ROWS * len(rows_of_sums))


def add_product(
    binder: Binder, tiling: Tiling, factor: Factor, filler: Filler, epilogue: Epilogue, result: View
) -> None:
    """Add the stage for `result`, which has the shape that `tiling` cuts, as the epilogue does."""
    written = tiling.tile(result)
    tokens = result.size // result.shape[-2]
    is_large = tokens > CACHED_LANES
    is_far = is_large or (tokens > PANEL and tokens * factor.depth > _CACHED_FEATURES)
    ahead = (filler.features if is_far else None, written if is_large else None)
    calls = [multiply_call(factor, filler, SUMS, tiling.rows, tiling.lanes, ahead)]
    calls += epilogue.calls(binder, tiling, SUMS, written)
    binder.stages.append(Stage(tiling.grid, calls, scratch_bytes(tiling.height)))


def add_vector_product(
    binder: Binder, weight: PackedWeight, features: View, epilogue: Epilogue, result: View
) -> None:
    """Add the stage for one token. The views have shape (1, depth) and (1, rows)."""
    rows = product_tiling((weight.rows, 1), weight, binder.threads).height
    tiling = Tiling(result.shape, 1, rows)
    factor = packed_factor(binder, weight, tiling.first_lane, one_token=True)
    source = tiling.tile(features, all_lanes=True)
    arguments = (weight.depth, weight.block, _SLICE.address, SUMS.address, tiling.lanes)
    calls = [
        Call(
            _multiply_vector(factor.tile, factor.remedy),
            [*arguments, source.address, source.lane_stride, _FAULT, *factor.arguments],
        )
    ]
    calls += epilogue.calls(binder, tiling, SUMS, tiling.tile(result))
    binder.stages.append(Stage(tiling.grid, calls, scratch_bytes(divide_up(rows, PANEL))))


@generated
def _multiply_vector(code: Code, tile: Kernel, remedy: Kernel | None) -> None:
    depth, block, slice_, sums = code.integer(), code.integer(), code.floats(), code.floats()
    rows, features, stride, fault = code.integer(), code.floats(), code.integer(), code.integer()
    tile_arguments = [code.integer() for _ in range(tile.argument_count - 6)]

    slice_[block] = 0.0
    with code.loop(0, rows, code.lanes) as row:
        (sums + row).store(code.vector(0.0))
    with code.loop(0, depth, block) as first:
        count = (depth - first).at_most(block)
        with code.loop(0, count) as feature:
            slice_[feature] = features[(first + feature) * stride]
        task = (first // block, count, slice_, sums, code.constant(1), rows)
        code.call(tile, *task, *tile_arguments)
        if remedy is not None:
            witness = Witness(code)
            witness.see_all(slice_, count)
            with code.when(witness.suspects()):
                code.call(remedy, *task, fault, *tile_arguments)


@generated
def _multiply(code: Code, tile: Kernel, filler: Kernel | None, remedy: Kernel | None) -> None:
    depth, block, slice_, sums = code.integer(), code.integer(), code.floats(), code.floats()
    lanes, rows = code.integer(), code.integer()
    features, feature_stride = code.floats(), code.integer()
    destination, result_stride, fault = code.floats(), code.integer(), code.integer()
    tile_arguments = [code.integer() for _ in range(tile.argument_count - 12)]
    filler_arguments = [code.integer() for _ in range(filler.argument_count - 5 if filler else 1)]
    report = code.local(code.lanes // 2).as_floats()

    for lane in range(0, PANEL, code.lanes):
        (slice_ + block * PANEL + lane).store(code.vector(0.0))
    share = ((rows * block + depth - 1) // depth).where(destination.address() > 0, 0)
    with code.loop(0, depth, block) as first:
        number, count = first // block, (depth - first).at_most(block)
        if filler is None:
            slice_ = code.pointer_at(filler_arguments[0]).as_floats() + first * PANEL
        else:
            code.call(filler, first, count, slice_, lanes, report, *filler_arguments)
        next_count = (depth - first - block).at_most(block).where(features.address() > 0, 0)
        next_slice = (features + (first + block) * feature_stride, feature_stride, next_count)
        results = (destination + number * share * result_stride, result_stride, share)
        task = (number, count, slice_, sums, lanes, rows)
        code.call(tile, *task, *next_slice, *results, *tile_arguments)
        if remedy is not None:
            with code.when(is_suspect(report.load(code.lanes))):
                code.call(remedy, *task, fault, *tile_arguments)


class _Fill:
    """The arguments of a filler that reads a Tile."""

    def __init__(self, code: Code) -> None:
        first, self.count = code.integer(), code.integer()
        self.slice, self.lanes, self.report = code.floats(), code.integer(), code.floats()
        start, self.row_stride, self.lane_stride = code.floats(), code.integer(), code.integer()
        self.source = start + first * self.row_stride


@generated
def _fill_by_rows(code: Code) -> None:
    fill, witness = _Fill(code), Witness(code)
    for vectors, last_mask in code.vector_counts(fill.lanes, PANEL // code.lanes):
        *whole, last = range(0, vectors * code.lanes, code.lanes)
        masks = {**dict.fromkeys(whole), last: last_mask}
        with code.loop(0, fill.count) as row:
            source, result = fill.source + row * fill.row_stride, fill.slice + row * PANEL
            loaded = {lane: (source + lane).load(code.lanes, mask) for lane, mask in masks.items()}
            for lane, vector in loaded.items():
                (result + lane).store(vector)
            witness.see(list(loaded.values()))
    witness.report(fill.report)


@generated
def _fill_by(code: Code, copy: Kernel) -> None:
    fill = _Fill(code)
    # Whatever was here before might be subnormal, which is slow to multiply.
    last = (fill.lanes - 1) & -code.lanes
    with code.loop(0, fill.count) as row:
        (fill.slice + row * PANEL + last).store(code.vector(0.0))
    source = (fill.source, fill.row_stride, fill.lane_stride)
    code.call(copy, *source, fill.slice, PANEL, 1, fill.count, fill.lanes, fill.report)
