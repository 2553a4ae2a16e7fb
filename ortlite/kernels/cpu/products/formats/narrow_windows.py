"""Windows of 16 features that may start at any one, which is what AVX2's shuffle reaches.

A pick takes four bits: the low ones of a byte are for the first half of a group's rows.
"""

from __future__ import annotations

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.quads import QUAD, SEGMENT, Dot, dot, look_up_in_segment, looks_up_in_segments
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Int
from ortlite.framework.arrays import Array
from ortlite.kernels.cpu.products.format import Traits, streaming_cost
from ortlite.kernels.cpu.products.integer_tiles import CACHED_BLOCK, IntegerTask
from ortlite.kernels.cpu.products.sorted_rows import shared_chunk
from ortlite.kernels.cpu.products.windows import Geometry, Group, Steps, Windows, by_token
from ortlite.kernels.cpu.tiling import PANEL, even_piece

GROUP = 8
_HALF = GROUP // 2
_PASS = 12  # the most tokens whose sums stay in registers
_PITCH = CACHED_BLOCK + CACHE_LINE  # from one token's features to the next one's
_STEP_BYTES = 2 + QUAD * (GROUP + _HALF)
_PREFETCH_STEPS = 64
_LOW_BITS = 0x0F0F0F0F


class NarrowWindows(Windows):
    name = "windows"
    geometry = Geometry(GROUP, SEGMENT, 1)

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return traits.dtype == np.int8 and looks_up_in_segments()

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        """Fitted to weights that were pruned by magnitude."""
        steps = 0.046 + 0.2 * traits.density  # for each feature
        if one_token:
            return streaming_cost(_STEP_BYTES / GROUP * steps, 0.45 * steps)
        # By its count of instructions, the dense tile gains more from VNNI than this one.
        return (0.25 + 1.05 * traits.density) * (1.0 if Dot.current().limits_pairs else 1.4)

    @classmethod
    def few_tokens(cls, traits: Traits) -> int:
        """Each further answer would cut a model's range of lengths into more plans."""
        return 40 if traits.density >= 0.175 else 14

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        block = even_piece(traits.depth, CACHED_BLOCK, QUAD * GROUP)
        return block, traits.chunk or shared_chunk(traits.rows, GROUP)

    @staticmethod
    def encoded(picks: Array) -> Array:
        return np.asarray(picks[:, :_HALF] | picks[:, _HALF:] << 4)

    @staticmethod
    def decoded(picks: Array) -> Array:
        return np.concatenate([picks & 0x0F, picks >> 4], axis=1)

    def tile(self) -> Kernel:
        return narrow_windows_tile()

    def one_token_tile(self) -> Kernel:
        return narrow_windows_one_token_tile()


FORMAT = NarrowWindows


def _totals(code: Code, steps: Steps, group: Group, table: Pointer[Int], tokens: int) -> list[Int]:
    """A group's sums for each token, whose features are rows of `table`."""
    totals = [code.variable(code.integer_vector(0)) for _ in range(tokens)]
    shifts = code.lane_numbers() & _HALF
    with code.loop(group.start * _HALF, group.stop * _HALF, _HALF) as at:
        window = (table.as_integers(np.int8) + steps.windows[at // _HALF]).in_register()
        (steps.picks + at + _PREFETCH_STEPS * _HALF).prefetch()
        (steps.values + at * 2 + _PREFETCH_STEPS * GROUP).prefetch()
        picks = Int.joined([(steps.picks + at).load(_HALF)] * 2) >> shifts & _LOW_BITS
        weights = (steps.values + at * 2).load(GROUP)
        for token, total in enumerate(totals):
            features = look_up_in_segment((window + token * _PITCH).as_integers(np.int32), picks)
            total.set(dot(total.get(), features, weights))
    return [total.get() for total in totals]


@generated
def narrow_windows_tile(code: Code) -> None:
    task, sums = IntegerTask(code), code.integers(np.int32, "spare")
    steps, table, pitch = Steps(code, task, GROUP), sums + PANEL * GROUP, _PITCH // QUAD
    with code.loop(0, task.lanes, GROUP) as lane:
        with code.loop(0, task.features, QUAD * GROUP) as first:
            for token, features in enumerate(by_token(task, first, lane, GROUP)):
                (table + (lane + token) * pitch + first // QUAD).store(features)

    passes = (task.lanes + (_PASS - 1)) // _PASS
    width = (task.lanes + passes - 1) // passes
    for group in steps.groups():
        with code.loop(0, task.lanes, width) as lane:
            for count in code.cases(width.at_most(task.lanes - lane), range(1, _PASS + 1)):
                totals = _totals(code, steps, group, table + lane * pitch, count)
                for token, total in enumerate(totals):
                    (sums + (lane + token) * GROUP).store(total)
        with code.loop(0, task.lanes, GROUP) as lane:
            steps.add_square(group, sums + lane * GROUP, lane)


@generated
def narrow_windows_one_token_tile(code: Code) -> None:
    task = IntegerTask(code)
    steps = Steps(code, task, GROUP)
    for group in steps.groups():
        steps.add_vector(group, _totals(code, steps, group, task.quads, 1)[0])
