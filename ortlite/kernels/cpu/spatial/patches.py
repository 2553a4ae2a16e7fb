"""Convolution as a product whose slices are gathered from the input, so that no im2col exists."""

from __future__ import annotations

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.script import Linear, Stage
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.products.multiply import (
    Filler,
    add_product,
    packed_factor,
    product_tiling,
    strided_factor,
)
from ortlite.kernels.cpu.products.non_finite import Witness, Zeros
from ortlite.kernels.cpu.products.packing import PackedWeight, pack
from ortlite.kernels.cpu.products.tiles import widths
from ortlite.kernels.cpu.spatial.planes import Planes, Split
from ortlite.kernels.cpu.spatial.taps import Taps, split_call, tap_arguments
from ortlite.kernels.cpu.tiling import LINE, Tiling
from ortlite.plan.sizes import larger
from ortlite.plan.views import View

_SPLIT_ELEMENTS = 16384  # in one task
_LARGEST_CHUNK = 192


def pack_groups(matrix: Constant, groups: int, *, sparse: bool, zeros: Zeros) -> PackedWeight:
    """Pack the groups' rows, one group after another, so that no chunk of rows spans two."""
    rows = matrix.shape[0] // groups
    chunk = next(size for size in range(min(rows, _LARGEST_CHUNK), 0, -1) if rows % size == 0)
    return pack(
        matrix, transposed=False, sparse=sparse, zeros=zeros, chunk=chunk if groups > 1 else 0
    )


def multiply_patches(
    binder: Binder,
    weight: PackedWeight | View,
    groups: int,
    planes: Planes,
    x: View,
    epilogue: Epilogue,
    result: View,
) -> None:
    """`x`, `result` and the epilogue's operands are (batch, channels, positions).

    The weight's columns run over a group's channels and, within each, the taps.
    """

    def grouped(view: View) -> View:
        batch, channels, positions = view.shape
        return binder.reshape(view, (batch, groups, channels // groups, positions))

    if planes.split is not None:
        x = split_planes(binder, planes.split, x)
    result = grouped(result)
    if isinstance(weight, View):
        tiling = product_tiling(result.shape, None, binder.threads)
        rows = grouped(weight.broadcast_to((x.shape[0], *weight.shape)))
        factor = strided_factor(tiling.tile(rows, all_lanes=True), weight.shape[1])
    else:
        tiling = product_tiling(result.shape, weight, binder.threads)
        first_row = Linear(0, (0, weight.rows // groups, *tiling.first_row.strides[2:]))
        factor = packed_factor(binder, weight, first_row)
    channels = tiling.tile(grouped(x), all_rows=True, all_lanes=True)
    taps = tap_arguments(binder, planes, channels, tiling.first_lane)
    filler = Filler(_gather_patches(factor.panel), taps)
    epilogue = Epilogue(epilogue.operation, [grouped(view) for view in epilogue.operands])
    binder.may_overwrite(epilogue.operands, result)
    add_product(binder, tiling, factor, filler, epilogue, result)


def split_planes(binder: Binder, split: Split, x: View) -> View:
    result = binder.allocate((*x.shape[:2], split.size), lane_axes=1)
    tiling = Tiling(result.shape, larger(_SPLIT_ELEMENTS // split.size, 1), split.size)
    call = split_call(binder, split, tiling.tile(x), tiling.tile(result), tiling.rows)
    binder.stages.append(Stage(tiling.grid, [call]))
    return result


@generated
def _gather_patches(code: Code, panel: int) -> None:
    """Goes tap by tap, since the rows of one tap share their masks."""
    first, count, slice_, lanes = code.integer(), code.integer(), code.floats(), code.integer()
    report, taps, witness = code.floats(), Taps(code), Witness(code)
    first_channel = first // taps.count
    first_tap = first - first_channel * taps.count

    # The processor follows too few streams to fetch every channel's later panels itself.
    foremost = taps.source + taps.offset(taps.count - 1)
    with code.loop(first_channel, (first + count) // taps.count) as channel:
        for lane in range(2 * panel, 3 * panel, LINE):
            (foremost + channel * taps.channel_stride + lane).prefetch(level=2)
    for vectors in widths(code, lanes, panel // code.lanes):
        with code.loop(0, count.at_most(taps.count)) as first_row:
            wraps = first_tap + first_row >= taps.count
            tap = first_tap + first_row - taps.count.where(wraps, 0)
            channel = (first_channel + 1).where(wraps, first_channel)
            masks = taps.masks(tap, 0, vectors)
            source = code.variable(taps.source + (channel * taps.channel_stride + taps.offset(tap)))
            with code.loop(first_row, count, taps.count) as row:
                loaded = taps.load(source.get(), masks)
                for n, vector in enumerate(loaded):
                    (slice_ + row * panel + code.lanes * n).store(vector)
                witness.see(loaded)
                source.set(source.get() + taps.channel_stride)
    witness.report(report)
