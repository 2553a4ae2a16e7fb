"""ConvInteger with a constant weight: an integer product whose slices are gathered from planes.

Few processors can mask a load of bytes, so the planes are first copied between margins.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.quads import QUAD, Recoding, has_bit, select_bytes
from ortlite.codegen.script import Call, Stage
from ortlite.framework.arrays import Array, Shape
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.operation import InputAxes
from ortlite.kernels.cpu.products.integer_matmul import IntegerProduct, IntegerWeight, Types
from ortlite.kernels.cpu.products.integer_multiply import ByteFiller, add_integer_product
from ortlite.kernels.cpu.products.integer_tiles import ROW_QUADS
from ortlite.kernels.cpu.products.multiply import product_tiling
from ortlite.kernels.cpu.spatial.convolution import Lowering
from ortlite.kernels.cpu.spatial.operation import batch_axis, flat_planes, unbindable_on_error
from ortlite.kernels.cpu.spatial.planes import Reach, Split, lay_out
from ortlite.kernels.cpu.spatial.taps import tap_arguments
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.kernels.windows import Axis
from ortlite.plan.sizes import larger
from ortlite.plan.views import View, check_room

_SPLIT_BYTES = 32768  # in one task
_EVERY_BYTE = 0x01010101


class IntegerConvolution(IntegerProduct):
    def __init__(
        self,
        name: str,
        weight: IntegerWeight,
        types: Types,
        biases: Array | None,
        shape: Shape,
        lower: Lowering,
    ) -> None:
        """`shape` is the weight's, KCYX."""
        super().__init__(name, weight, types, biases)
        self._shape, self._lower = shape, lower

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        return [batch_axis(ranks[0], axis), None, *[axis] * len(ranks[2:])]

    def unpacked(self) -> dict[str, Constant]:
        return {self._name: self._weight.codes().reshape(self._shape)}

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        epilogue = Epilogue(self.epilogue, inputs[2:])
        with unbindable_on_error():
            counts = self._lower(inputs[0].shape, self._shape)
            check_room(shape := counts.output_shape, "the result")
        if all(axis == Axis(axis.input, 1) for axis in counts.axes):
            return self._multiply_along(binder, inputs, 1, epilogue, leaves)
        if epilogue.fits(shape):
            return self._convolve(binder, inputs, counts.axes, shape, epilogue, leaves)
        sums = self._convolve(binder, inputs, counts.axes, shape, Epilogue(), True)
        return epilogue.after(binder, sums, leaves=leaves)

    def _convolve(
        self,
        binder: Binder,
        inputs: Sequence[View],
        axes: Sequence[Axis],
        shape: Shape,
        epilogue: Epilogue,
        leaves: bool,
    ) -> View:
        planes, weight = lay_out(tuple(map(Reach.of, axes)), margins=True), self._weight.packed
        assert planes.split is not None
        x = self._as_bytes(binder, flat_planes(binder, inputs[0], (1,)), -1)
        x = _split(binder, planes.split, x)
        result = binder.allocate(shape, None, 0 if leaves else len(axes), self._result_type(leaves))
        sums = flat_planes(binder, result, (1,))
        operands = [flat_planes(binder, v.broadcast_to(shape), (0, 1)) for v in epilogue.operands]
        packing = weight.packing_for(larger(math.prod(shape[2:]), 2))
        tiling = product_tiling(sums.shape, weight, binder.threads, packing)
        channels = tiling.tile(x, all_rows=True, all_lanes=True)
        taps = tap_arguments(binder, planes, channels, tiling.first_lane)
        offsets = self._offsets(inputs[1], packing)
        filler = ByteFiller(_gather_patches(offsets.recoding), taps)
        binder.may_overwrite(operands, sums)
        epilogue = Epilogue(epilogue.operation, operands)
        add_integer_product(binder, tiling, packing, offsets, filler, epilogue, sums)
        return result


def _split(binder: Binder, split: Split, x: View) -> View:
    result = binder.allocate((*x.shape[:2], split.size), lane_axes=1, dtype=x.dtype)
    tiling = Tiling(result.shape, larger(_SPLIT_BYTES // split.size, 1), split.size)
    stride = split.source_steps[-1]
    arguments = [*tiling.tile(x)[:2], *tiling.tile(result)[:2], tiling.rows]
    arguments += [binder.table(split.blocks), split.blocks.shape[0]]
    arguments += [*split.source_steps, *split.result_steps[:2]]
    kernel = _split_bytes(int(stride) if stride <= 2 else None)
    binder.stages.append(Stage(tiling.grid, [Call(kernel, arguments)]))
    return result


@generated
def _split_bytes(code: Code, known_stride: int | None) -> None:
    """Rows go in whole vectors and in order, so each covers what the last overran."""
    source, source_channel = code.integers(np.uint8), code.integer()
    result, result_channel = code.integers(np.uint8), code.integer()
    channels, blocks, block_count = code.integer(), code.integers(), code.integer()
    source_layer, source_row, stride = code.integer(), code.integer(), code.integer()
    result_layer, result_row = code.integer(), code.integer()

    with code.loop(0, channels) as channel, code.loop(0, block_count) as number:
        origin, place, layers, rows, columns = (blocks[number * 5 + n] for n in range(5))
        with code.loop(0, layers) as layer, code.loop(0, rows) as row:
            old = source + (channel * source_channel + layer * source_layer + origin)
            new = result + (channel * result_channel + layer * result_layer + place)
            old, new = old + row * source_row, new + row * result_row
            if known_stride is None:
                with code.loop(0, columns) as column:
                    new[column] = old[column * stride]
            elif known_stride == 1:
                with code.loop(0, columns, QUAD * code.lanes) as column:
                    quads = (old + column).as_integers(np.int32).load(code.lanes)
                    (new + column).as_integers(np.int32).store(quads)
            else:  # The low byte of a pair is its first.
                with code.loop(0, columns, code.lanes) as column:
                    (new + column).store((old + column * 2).as_integers(np.uint16).load(code.lanes))


@generated
def _gather_patches(code: Code, recoding: Recoding) -> None:
    """Goes tap by tap, since the rows of one tap share their masks. It takes `tap_arguments`."""
    first, count, slice_ = code.integer(), code.integer(), code.integers(np.int32)
    padding = code.integer_vector((code.integer() & 0xFF) * _EVERY_BYTE)
    planes, channel_stride, first_lane = code.integers(np.int8), code.integer(), code.integer()
    offsets, inside = code.integers(), code.integers(np.uint8) + first_lane
    taps, inside_pitch = code.integer(), code.integer()
    parts = range(0, ROW_QUADS, code.lanes)

    with code.loop(0, count.at_most(taps)) as first_row:
        channel, tap = (first + first_row) // taps, (first + first_row) % taps
        bits = (inside + (tap >> 3) * inside_pitch).as_integers(np.int32)
        bit = code.integer_vector(code.constant(_EVERY_BYTE) << (tap & 7))
        masks = [has_bit((bits + at).load(code.lanes), bit) for at in parts]
        source = code.variable(planes + (first_lane + channel * channel_stride + offsets[tap]))
        with code.loop(first_row, count, taps) as row:
            for at, mask in zip(parts, masks, strict=True):
                stored = (source.get().as_integers(np.int32) + at).load(code.lanes)
                features = select_bytes(mask, recoding(stored), padding)
                (slice_ + row * ROW_QUADS + at).store(features)
            source.set(source.get() + channel_stride)
