"""The task that every product is made of: fill a slice, run a tile over it, block after block.

A task's scratch holds the slice, then the sums.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import FAULT, Argument, Call, Linear, Stage
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import Shape, address_of
from ortlite.framework.rounding import divide_up
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise, Epilogue
from ortlite.kernels.cpu.layout.copying import strided_copy
from ortlite.kernels.cpu.operation import Operation, Pattern
from ortlite.kernels.cpu.products.format import Packing
from ortlite.kernels.cpu.products.non_finite import Witness, is_suspect
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.products.tiles import (
    BLOCK,
    SLICE_ROWS,
    SPARE_ROWS,
    lane_step,
    strided_tile,
)
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling, even_piece, scratch_tile
from ortlite.plan.expression import Expression, Term
from ortlite.plan.views import FLOAT32, View

_SLICE, SUMS = scratch_tile(0), scratch_tile(SLICE_ROWS)
_FAULT = Linear(0, slot=FAULT)

CACHED_LANES = 4 * PANEL  # With more tokens than this, activations outgrow the caches.
_CACHED_FEATURES = 1 << 16  # More elements than this have left the second level when they are read.

_TASK_ROWS = {"sparse": 768, "dense": 384}  # Their sums stay in the second cache level.
_ONE_TOKEN_ROWS = 3072  # and these in the first
_HEADROOM = 2.0**20  # A tile may sum the products with whole codes before it scales them down.
_FILLING_ROWS = 6  # Filling a slice takes as long as this many dense rows.
_STRAGGLING = 0.1  # the share of a task by which one thread may be later than the others

# A sum of one product. The sum's zero makes 0 of -0.
_OUTER_TERMS = (
    Term("operand"),
    Term("operand", number=1),
    Term("Mul", (0, 1)),
    Term("literal"),
    Term("Add", (2, 3)),
)
_OUTER_PRODUCT = Elementwise(Expression(_OUTER_TERMS, np.zeros(1, np.float32), 0, None))


class Product(Operation):
    """An operation that can take on the elementwise work that follows it.

    The epilogue's other operands are then the last inputs.
    """

    epilogue: Elementwise | None = None

    def _with_epilogue(self, own: Pattern) -> Pattern:
        return own if self.epilogue is None else own.including(self.epilogue.pattern())


class Factor(NamedTuple):
    """The side of a product that is broadcast: a tile, and the arguments of its own.

    A `remedy` follows the tile on a slice that holds inf or NaN. It may also ask for the `fault`.
    """

    tile: Kernel
    arguments: Mapping[str, Argument]
    depth: int
    block: int
    remedy: Kernel | None = None
    panel: int = PANEL


class Filler(NamedTuple):
    """The side that lies along the lanes.

    `kernel(first feature, features, slice, lanes, report, *arguments)` fills rows of the slice,
    which are a factor's panel apart. A Witness of them reports to that address.
    With no kernel, the one argument is the address of such rows for all features.
    """

    kernel: Kernel | None
    arguments: Sequence[Argument]
    features: Tile | None = None  # if it reads one row for each


def packed_factor(
    binder: Binder, weight: PackedWeight, first_row: Linear, *, one_token: bool = False
) -> Factor:
    packing = weight.packing(one_token=one_token)
    arguments = {"first_row": first_row, **packing_arguments(binder, packing)}
    tile = packing.one_token_tile() if one_token else packing.tile()
    remedy = packing.remedy(one_token=one_token)
    return Factor(tile, arguments, weight.depth, packing.block, remedy, packing.panel())


def packing_arguments(binder: Binder, packing: Packing) -> dict[str, Argument]:
    slots = {name: binder.slot_at(address_of(array)) for name, array in packing.arrays.items()}
    return {**packing.numbers, **{name: Linear(0, slot=slot) for name, slot in slots.items()}}


def strided_factor(rows: Tile, depth: int) -> Factor:
    """A matrix that is computed in the run, read where it is."""
    block = even_piece(depth, BLOCK)
    arguments: dict[str, Argument] = {
        "values": rows.address,
        "first_row": 0,
        "block_stride": block * rows.lane_stride,
        "row_stride": rows.row_stride,
        "depth_stride": rows.lane_stride,
    }
    return Factor(strided_tile(), arguments, depth, block)


def copying_filler(features: Tile, panel: int = PANEL) -> Filler:
    if features.lane_stride == 1:
        return Filler(_fill_by_rows(panel), features, features)
    return Filler(_fill_by(strided_copy(features, watched=True), panel), features, features)


def multiply_call(
    factor: Factor,
    filler: Filler,
    sums: Tile,
    rows: Argument,
    lanes: Argument,
    ahead: tuple[Tile | None, Tile | None] = (None, None),
) -> Call:
    """The tile fetches `ahead` the features and the destination of the sums, if given."""
    arguments = _task_arguments(factor, sums, rows) | {"lanes": lanes}
    for name, tile in zip(("source", "destination"), ahead, strict=True):
        start_and_stride = tile[:2] if tile and tile.lane_stride == 1 else (0, 0)
        arguments[name], arguments[f"{name}_stride"] = start_and_stride
    kernel = _multiply(factor.tile, filler.kernel, factor.remedy, factor.panel)
    return Call(kernel, kernel.arranged(arguments, filler.arguments))


def _task_arguments(factor: Factor, sums: Tile, rows: Argument) -> dict[str, Argument]:
    places = {"slice": _SLICE.address, "sums": sums.address, "fault": _FAULT}
    return {
        **factor.arguments,
        **places,
        "depth": factor.depth,
        "block": factor.block,
        "rows": rows,
    }


def panel_lanes(lanes: int, most: int = PANEL) -> int:
    """The width of the panels that `lanes` are cut into."""
    return even_piece(lanes, most, lane_step(current_target().lanes))


def product_tiling(
    shape: Shape, weight: PackedWeight | None, threads: int, packing: Packing | None = None
) -> Tiling:
    """The tasks for a result of shape (*outer, rows, lanes); by default, for many tokens."""
    *outer, rows, lanes = shape
    packing = packing or (weight.packing() if weight else None)
    width = panel_lanes(lanes, packing.panel() if packing else PANEL)
    panels = math.prod(outer) * divide_up(lanes, width)
    chunk = packing.chunk if packing else current_target().dense_rows
    is_sparse = packing is not None and packing.kind == "sparse"
    most = max(_TASK_ROWS["sparse" if is_sparse else "dense"] // chunk, 1)
    filling = _FILLING_ROWS / (max(weight.density, 0.01) if weight and is_sparse else 1) / chunk
    height = chunk * _task_chunks(divide_up(rows, chunk), most, filling, panels, threads)
    # Of the weights and the activations, the larger is the one to read only once. But a thread
    # that stays with its panel finds the activations in its own cache.
    feature_bytes = ITEM * _roughly(lanes) * (packing.traits.depth if packing else 0)
    small_weight = packing is not None and lanes > PANEL and packing.nbytes < feature_bytes
    return Tiling(shape, height, width, rows_fastest=small_weight or threads > 1)


def _roughly(lanes: int) -> int:
    """Rounded up, so that all weights change their tasks at the same few lengths."""
    return next((most for most in (PANEL, 2 * PANEL, CACHED_LANES) if lanes <= most), lanes)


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
    tokens = result.size // result.shape[-2]
    is_large = tokens > CACHED_LANES
    is_far = is_large or (tokens > PANEL and _roughly(tokens) * factor.depth > _CACHED_FEATURES)
    fetches_result = is_large and result.dtype == FLOAT32 and not epilogue.hides_misses
    ahead = filler.features if is_far else None, tiling.tile(result) if fetches_result else None
    sums = SUMS._replace(row_stride=factor.panel)
    call = multiply_call(factor, filler, sums, tiling.rows, tiling.lanes, ahead)
    _add_stage(binder, tiling, call, sums, tiling.height, epilogue, result)


def add_outer_product(
    binder: Binder, tiling: Tiling, factors: tuple[View, View], epilogue: Epilogue, result: View
) -> None:
    """The same for a column times a row, which needs no tile."""
    tiles = [tiling.tile(binder.along(view.broadcast_to(result.shape), -1)) for view in factors]
    call = _OUTER_PRODUCT.call(binder, SUMS, tiles, tiling, padded=True)
    _add_stage(binder, tiling, call, SUMS, tiling.height, epilogue, result)


def _add_stage(
    binder: Binder,
    tiling: Tiling,
    call: Call,
    sums: Tile,
    rows: int,
    epilogue: Epilogue,
    result: View,
) -> None:
    """`call` leaves its `sums` in so many `rows` of scratch, and the epilogue takes them on."""
    finish = epilogue.calls(binder, tiling, sums, tiling.tile(result), (FLOAT32, result.dtype))
    binder.stages.append(Stage(tiling.grid, [call, *finish], scratch_bytes(rows)))


def vector_tiling(packing: Packing, threads: int) -> Tiling:
    """The tasks for one token, whose result has the shape (1, rows)."""
    rows, chunk = packing.traits.rows, packing.chunk
    chunks, most = divide_up(rows, chunk), max(_ONE_TOKEN_ROWS // chunk, 1)
    height = chunk * _task_chunks(chunks, most, _FILLING_ROWS / chunk, 1, threads)
    return Tiling((1, rows), 1, height)


def add_vector_product(
    binder: Binder, weight: PackedWeight, features: View, epilogue: Epilogue, result: View
) -> None:
    """Add the stage for one token. The views have shape (1, depth) and (1, rows)."""
    tiling = vector_tiling(weight.packing(one_token=True), binder.threads)
    factor = packed_factor(binder, weight, tiling.first_lane, one_token=True)
    source = tiling.tile(features, all_lanes=True)
    arguments = _task_arguments(factor, SUMS, tiling.lanes)
    arguments |= {"source": source.address, "source_stride": source.lane_stride}
    kernel = _multiply_vector(factor.tile, factor.remedy)
    call = Call(kernel, kernel.arranged(arguments))
    _add_stage(binder, tiling, call, SUMS, divide_up(tiling.width, PANEL), epilogue, result)


@generated
def _multiply_vector(code: Code, tile: Kernel, remedy: Kernel | None) -> None:
    depth, block, rows = code.integer("depth"), code.integer("block"), code.integer("rows")
    slice_, sums = code.floats(name="slice"), code.floats(name="sums")
    source, stride = code.floats(name="source"), code.integer("source_stride")

    with code.loop(0, rows + PANEL, code.lanes) as row:
        (sums + row).store(code.vector(0.0))
    with code.loop(0, depth, block) as first:
        count = (depth - first).at_most(block)
        with code.when(stride.equals(1)):
            for offset, mask in code.vectors(count):
                (slice_ + offset).store((source + first + offset).load(code.lanes, mask))
        with code.when(~stride.equals(1)), code.loop(0, count) as feature:
            slice_[feature] = source[(first + feature) * stride]
        slice_[block] = 0.0
        task = {"block_number": first // block, "features": count, "lanes": code.constant(1)}
        code.call_by_name(tile, task)
        if remedy is not None:
            witness = Witness(code)
            witness.see_all(slice_, count, times=_HEADROOM)
            with code.when(witness.suspects()):
                code.call_by_name(remedy, task)


@generated
def _multiply(
    code: Code, tile: Kernel, filler: Kernel | None, remedy: Kernel | None, panel: int
) -> None:
    """The arguments without a name are the filler's."""
    depth, block, rows = code.integer("depth"), code.integer("block"), code.integer("rows")
    slice_, lanes = code.floats(name="slice"), code.integer("lanes")
    source, source_stride = code.floats(name="source"), code.integer("source_stride")
    destination, result_stride = code.floats(name="destination"), code.integer("destination_stride")
    filler_arguments = [code.integer() for _ in range(filler.argument_count - 5 if filler else 1)]
    report = code.local(code.lanes // 2).as_floats()

    for lane in range(0, panel, code.lanes):
        (slice_ + block * panel + lane).store(code.vector(0.0))
    share = ((rows * block + depth - 1) // depth).where(destination.address() > 0, 0)
    with code.loop(0, depth, block) as first:
        number, count = first // block, (depth - first).at_most(block)
        if filler is None:
            slice_ = code.pointer_at(filler_arguments[0]).as_floats() + first * panel
        else:
            code.call(filler, first, count, slice_, lanes, report, *filler_arguments)
        is_last = first + block >= depth  # The next panel's first slice then follows.
        next_count = block.where(is_last, depth - first - block).at_most(block)
        task: dict[str, Int | Pointer[Float]] = {
            "block_number": number,
            "features": count,
            "slice": slice_,
            "next_slice": source + lanes.where(is_last, (first + block) * source_stride),
            "next_slice_stride": source_stride,
            "next_slice_rows": next_count.where(source.address() > 0, 0),
            "results": destination + number * share * result_stride,
            "results_stride": result_stride,
            "results_rows": share,
        }
        code.call_by_name(tile, task)
        if remedy is not None:
            with code.when(is_suspect(report.load(code.lanes))):
                code.call_by_name(remedy, task)


class _Fill:
    """The arguments of a filler that reads a Tile."""

    def __init__(self, code: Code) -> None:
        first, self.count = code.integer(), code.integer()
        self.slice, self.lanes, self.report = code.floats(), code.integer(), code.floats()
        start, self.row_stride, self.lane_stride = code.floats(), code.integer(), code.integer()
        self.source = start + first * self.row_stride


@generated
def _fill_by_rows(code: Code, panel: int) -> None:
    fill, witness = _Fill(code), Witness(code)
    for vectors, last_mask in code.vector_counts(fill.lanes, panel // code.lanes):
        *whole, last = range(0, vectors * code.lanes, code.lanes)
        masks = {**dict.fromkeys(whole), last: last_mask}
        with code.loop(0, fill.count) as row:
            source, result = fill.source + row * fill.row_stride, fill.slice + row * panel
            loaded = {lane: (source + lane).load(code.lanes, mask) for lane, mask in masks.items()}
            for lane, vector in loaded.items():
                (result + lane).store(vector)
            witness.see(list(loaded.values()))
    witness.report(fill.report)


@generated
def _fill_by(code: Code, copy: Kernel, panel: int) -> None:
    fill = _Fill(code)
    # Whatever was here before might be subnormal, which is slow to multiply.
    last = (fill.lanes - 1) & -code.lanes
    with code.loop(0, fill.count) as row:
        (fill.slice + row * panel + last).store(code.vector(0.0))
    source = (fill.source, fill.row_stride, fill.lane_stride)
    code.call(copy, *source, fill.slice, panel, 1, fill.count, fill.lanes, fill.report)
