"""Windows of 64 features that overlap by half, for processors that shuffle 64 bytes at once."""

from __future__ import annotations

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, dot, look_up_bytes, looks_up_bytes
from ortlite.codegen.values import Int
from ortlite.kernels.cpu.products.format import Traits, streaming_cost
from ortlite.kernels.cpu.products.integer_tiles import BYTE_BLOCK, IntegerTask
from ortlite.kernels.cpu.products.sorted_rows import shared_chunk
from ortlite.kernels.cpu.products.windows import Geometry, Group, Steps, Windows, by_token
from ortlite.kernels.cpu.tiling import even_piece

GROUP = 16  # rows; and the most tokens in one pass, so that their sums form a square
_WINDOW, _STRIDE = 64, 32
_SQUARE = GROUP * GROUP  # quads in one window of every token of a pass
_PREFETCH_STEPS = 24


class WindowedQuads(Windows):
    name = "windows"
    geometry = Geometry(GROUP, _WINDOW, _STRIDE)

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype == np.int8 and looks_up_bytes()

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        padded = 0.95 * traits.density + 0.06  # fitted to weights that were pruned by magnitude
        return streaming_cost(2 * padded, padded / GROUP) if one_token else 0.04 + 1.85 * padded

    @classmethod
    def few_tokens(cls, traits: Traits) -> int:
        return 48

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        block = even_piece(traits.depth, BYTE_BLOCK, _WINDOW)
        return block, traits.chunk or shared_chunk(traits.rows, GROUP)

    def tile(self) -> Kernel:
        return windowed_quads_tile()

    def one_token_tile(self) -> Kernel:
        return windowed_quads_one_token_tile()


FORMAT = WindowedQuads


def _totals(
    code: Code, steps: Steps, group: Group, table: Pointer[Int], pitch: int, tokens: int
) -> list[Int]:
    """A group's sums for each token. Its windows are `pitch` quads apart."""
    totals = [code.variable(code.integer_vector(0)) for _ in range(tokens)]
    with code.loop(group.start, group.stop) as number:
        window = (table + steps.windows[number] * pitch).in_register()
        places = [each + number * GROUP for each in (steps.picks, steps.values)]
        for place in places:
            (place + _PREFETCH_STEPS * GROUP).prefetch()
        picks, weights = (place.load(GROUP) for place in places)
        for token, total in enumerate(totals):
            features = look_up_bytes(code, window + token * GROUP, picks)
            total.set(dot(total.get(), features, weights))
    return [total.get() for total in totals]


@generated
def windowed_quads_tile(code: Code) -> None:
    task, square = IntegerTask(code), code.integers(np.int32, "spare")
    steps, table = Steps(code, task, GROUP), square + 2 * _SQUARE
    with code.loop(0, task.lanes, GROUP) as lane:
        _fill_windows(code, task, lane, table)
        tokens = (task.lanes - lane).at_most(GROUP)
        for group in steps.groups():
            for count in code.cases(tokens, range(1, GROUP + 1)):
                for token, total in enumerate(_totals(code, steps, group, table, _SQUARE, count)):
                    (square + token * GROUP).store(total)
            steps.add_square(group, square, lane)


def _fill_windows(code: Code, task: IntegerTask, lane: Int, table: Pointer[Int]) -> None:
    """As [window][token][feature]. Half of the window before the first is written too."""
    half = GROUP // 2
    with code.loop(0, task.features, _WINDOW) as first:
        window = table + first // _STRIDE * _SQUARE
        for token, features in enumerate(by_token(task, first, lane, GROUP)):
            place = window + token * GROUP
            place.store(features)
            (place + (half - _SQUARE)).store(features.shuffle(features, range(half)))
            (place + _SQUARE).store(features.shuffle(features, range(half, GROUP)))


@generated
def windowed_quads_one_token_tile(code: Code) -> None:
    task = IntegerTask(code)
    steps = Steps(code, task, GROUP)
    for group in steps.groups():
        steps.add_vector(group, _totals(code, steps, group, task.quads, _STRIDE // QUAD, 1)[0])
