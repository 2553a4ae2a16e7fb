"""The two sides of `planes` in generated code: splitting an input, and reading one tap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import Argument, Call
from ortlite.codegen.target import Target, current_target
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.spatial.planes import Planes, Reach, Split, lay_out
from ortlite.kernels.cpu.tiling import PANEL, Tile


def planes_for(reaches: Iterable[Reach]) -> Planes:
    return lay_out(tuple(reaches), not has_masked_loads(current_target()))


def has_masked_loads(target: Target) -> bool:
    return target.name != "neon"


def tap_arguments(
    binder: Binder, planes: Planes, channels: Tile, first_lane: Argument
) -> list[Argument]:
    """What `Taps` takes. `channels` starts at position 0 of a task's first channel."""
    tables = binder.table(planes.offsets), binder.table(planes.inside)
    sizes = planes.offsets.size, planes.positions + PANEL
    return [channels.address, channels.row_stride, first_lane, *tables, *sizes]


class Taps:
    """Reads a task's windows. Lanes count from the task's first output position."""

    def __init__(self, code: Code) -> None:
        self._code = code
        source, self.channel_stride, first_lane = code.floats(), code.integer(), code.integer()
        self._offsets, inside = code.integers(), code.integers(np.uint8)
        self.count, self._inside_pitch = code.integer(), code.integer()
        self.source, self._inside = source + first_lane, inside + first_lane

    def offset(self, tap: Int) -> Int:
        return self._offsets[tap]

    def masks(self, tap: Int, lane: Int | int, vectors: int) -> list[Mask]:
        """Where the tap is inside the input, for some vectors from `lane` on."""
        lanes = self._code.lanes
        bits, bit = self._inside + (tap >> 3) * self._inside_pitch + lane, tap & 7
        return [((bits + lanes * n).load(lanes) << (31 - bit)) < 0 for n in range(vectors)]

    def load(self, start: Pointer[Float], masks: Sequence[Mask], padding: float = 0) -> list[Float]:
        lanes, masked = self._code.lanes, has_masked_loads(self._code.target)
        vectors = []
        for n, mask in enumerate(masks):
            vector = (start + lanes * n).load(lanes, mask if masked else None)
            vectors.append(vector if masked and padding == 0 else vector.where(mask, padding))
        return vectors


def split_call(binder: Binder, split: Split, source: Tile, result: Tile, rows: Argument) -> Call:
    """Split a plane for each of `rows` channels."""
    stride = split.source_steps[-1]
    table = binder.table(split.blocks), split.blocks.shape[0]
    steps = *split.source_steps, *split.result_steps[:2]
    kernel = _split_planes(int(stride) if stride <= 2 else None)
    return Call(kernel, [*source[:2], *result[:2], rows, *table, *steps])


@generated
def _split_planes(code: Code, known_stride: int | None) -> None:
    """Rows are written in whole vectors and in order, so each covers what the last overran."""
    source, source_channel = code.floats(), code.integer()
    result, result_channel = code.floats(), code.integer()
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
                for column, mask in code.vectors(columns):
                    (new + column).store((old + column).load(code.lanes, mask))
            else:
                for column, mask in code.vectors(columns):
                    count = None if mask is None else columns - column
                    (new + column).store(_every_other(code, old + column * 2, count))


def _every_other(code: Code, start: Pointer[Float], count: Int | None) -> Float:
    """Elements 0, 2, 4 and so on: a vector of them, or `count`. Nothing later is touched."""
    lanes = code.lanes
    masks: list[Mask | None] = [None, None]
    if count is not None:
        masks = [code.first_lanes(count * 2 - skipped) for skipped in (1, lanes)]
    low, high = start.load(lanes, masks[0]), (start + (lanes - 1)).load(lanes, masks[1])
    return low.shuffle(high, [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)])
