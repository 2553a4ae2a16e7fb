"""Codes of 2, 4 or 8 bits, in groups of inputs that share a scale and a zero point.

A matrix's `group_type` says what a group holds. Packed, rows lie along the lanes, three vectors to
a panel, and a lane holds a word of codes for consecutive inputs. So a scale is a vector, and
nothing is summed across lanes. Arithmetic is in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import Kernel, generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE, current_target
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import copy_arrays
from ortlite.kernels.cpu.products.format import Packing, Traits, streaming_cost
from ortlite.kernels.cpu.products.non_finite import give_up
from ortlite.kernels.cpu.products.tiles import DenseRows, TileTask, multiply_dense

_BLOCK = 64  # a multiple or a divisor of every group's size
_VECTORS = 3  # in a panel, whose rows are then a multiple of the dense tile's
_PREFETCH_BYTES = 4096


def group_type(size: int, bits: int, zero_type: npt.DTypeLike | None) -> np.dtype[Any]:
    """With no zero point, it is the middle code. The lowest bits of a byte come first."""
    fields = [("codes", np.uint8, (size // 8, bits)), ("scale", np.float32, ())]
    return np.dtype(fields if zero_type is None else [*fields, ("zero", zero_type, ())])


class _Layout(NamedTuple):
    size: int  # of a group
    bits: int
    zero_type: np.dtype[Any] | None

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> _Layout:
        eighths, bits = dtype["codes"].shape
        return cls(8 * eighths, bits, dtype["zero"] if "zero" in (dtype.names or ()) else None)

    @property
    def words(self) -> int:
        """For one row of a block."""
        return _BLOCK * self.bits // 32

    @property
    def groups(self) -> int:
        """That a block has a part in."""
        return divide_up(_BLOCK, self.size)


class LowBits(Packing):
    name = "low-bit groups"
    kind = "dense"

    def __init__(self, codes: Array, scaling: Sequence[Array], traits: Traits) -> None:
        """`codes` has the bytes of whole groups; `scaling` their scales, and any zero points."""
        super().__init__(codes, False, traits)
        for name, values in zip(("scale", "zero"), scaling, strict=False):
            typed = values.astype(traits.dtype[name], copy=False)
            self.arrays[name] = self._in_panels(typed, self._layout.groups)

    @classmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        return "codes" in (traits.dtype.names or ())

    @classmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        nbytes = traits.dtype.itemsize / _Layout.of(traits.dtype).size
        return streaming_cost(nbytes, 1 / current_target().lanes) if one_token else 1.0

    @classmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        return _BLOCK, _VECTORS * current_target().lanes

    def pack(self, matrix: Constant, transposed: bool) -> None:
        assert isinstance(matrix, np.ndarray)
        layout = self._layout = _Layout.of(self.traits.dtype)
        if not matrix.flags.c_contiguous:
            strided, matrix = matrix, self.allocate(matrix.shape, np.uint8)
            copy_arrays([(strided, matrix)])
        self.arrays = {"codes": self._in_panels(matrix.view("<i4"), layout.words)}
        self.numbers = {"panels": divide_up(len(matrix), self.chunk)}

    def unpack(self) -> Array:
        return self._out_of_panels("codes", self._layout.size * self._layout.bits // 32).view("u1")

    def scaling(self) -> list[Array]:
        """The scales, and any zero points, as they were given."""
        return [self._out_of_panels(name, 1) for name in self.arrays if name != "codes"]

    def tile(self) -> Kernel:
        return low_bits_tile(self._layout)

    def one_token_tile(self) -> Kernel:
        return low_bits_one_token_tile(self._layout)

    def remedy(self, *, one_token: bool) -> Kernel | None:
        """That tile scales its sums last, so they may overflow where the result does not."""
        return give_up() if one_token else None

    def row_copier(self) -> Kernel:
        return _copy_row(self._layout)

    def _in_panels(self, matrix: Array, width: int) -> Array:
        """As [block][panel][column within the block][row within the panel]."""
        (rows, columns), height = matrix.shape, self.chunk
        blocks, panels = divide_up(columns, width), divide_up(rows, height)
        if (panels * height, blocks * width) != matrix.shape:
            matrix = np.pad(matrix, [(0, panels * height - rows), (0, blocks * width - columns)])
        result = self.allocate((blocks, panels, width, height), matrix.dtype)
        parts = np.require(matrix, requirements="A").reshape(panels, height, blocks, width)
        copy_arrays([(parts.transpose(2, 0, 3, 1), result)])
        return result

    def _out_of_panels(self, name: str, per_group: int) -> Array:
        array, (rows, depth, *_) = self.arrays[name], self.traits
        matrix = array.transpose(1, 3, 0, 2).reshape(-1, len(array) * array.shape[2])
        return np.ascontiguousarray(
            matrix[:rows, : divide_up(depth, self._layout.size) * per_group]
        )


FORMAT = LowBits


class _Panel:
    """The addresses of one panel's part of a block."""

    def __init__(self, code: Code, layout: _Layout, block: Int, row: Int) -> None:
        self._code, self._layout, self.height = code, layout, _VECTORS * code.lanes
        panels, panel = code.integer("panels"), row // self.height
        first_word = (block * panels + panel) * (layout.words * self.height)
        self.codes = code.integers(np.int32, "codes") + first_word
        span = block // divide_up(layout.size, _BLOCK)
        first_group = (span * panels + panel) * (layout.groups * self.height)
        self.scales = code.floats(name="scale") + first_group
        self.zeros: Pointer[Any] | None = None
        if layout.zero_type is not None:
            typed = code.floats if layout.zero_type.kind == "f" else code.integers
            self.zeros = typed(layout.zero_type, "zero") + first_group
        self.group_words = layout.words // layout.groups
        self._looks_up = _looks_up(code, layout)
        self._middle = 2 ** (layout.bits - 1)

    def values(self, words: Int) -> list[Float]:
        """For each input, its code as a number from which `zero` is yet to be taken."""
        bits = self._layout.bits
        shifted = [words >> shift if shift else words for shift in range(0, 32, bits)]
        if not self._looks_up:
            return [(each & (2**bits - 1)).to_float() for each in shifted]
        table = ((self._code.lane_numbers() & (2**bits - 1)) - self._middle).to_float()
        return [table.look_up(table, each) for each in shifted]

    def raised_zeros(self, at: Int) -> list[Float]:
        """What `raised_values` takes off. Taken off the sums, it would cancel their digits."""
        if (zero := self.zero(at)) is None:
            return []
        shifts = [0] if self._looks_up else range(0, 16, self._layout.bits)
        return [zero * 2.0**shift for shift in shifts]

    def raised_values(self, words: Int, zeros: list[Float]) -> list[Float]:
        """The codes less their zero, each times a power of two: left in place, none is shifted."""
        if self._looks_up:
            values = self.values(words)
        else:
            bits, halves = self._layout.bits, (words, words >> 16)
            masks = [(2**bits - 1) << shift for shift in range(0, 16, bits)]
            values = [(half & mask).to_float() for half in halves for mask in masks]
        return [x - zeros[n % len(zeros)] for n, x in enumerate(values)] if zeros else values

    def zero(self, at: Int) -> Float | None:
        taken = self._middle if self._looks_up else 0
        if self.zeros is None:
            return None if taken else self._code.vector(float(self._middle))
        return _as_float((self.zeros + at).load(self._code.lanes)) - float(taken)

    def fetch_ahead(self, word: Int) -> None:
        for line in range(0, 4 * self.height, CACHE_LINE):
            (self.codes + word * self.height + (_PREFETCH_BYTES + line) // 4).prefetch(level=2)

    def fetch_scales_ahead(self, group: Int) -> None:
        for line in range(0, 4 * self.height, CACHE_LINE):
            (self.scales + group * self.height + (_PREFETCH_BYTES + line) // 4).prefetch(level=2)


def _looks_up(code: Code, layout: _Layout) -> bool:
    """A table gives each code less the middle one, which saves two instructions."""
    return layout.bits <= 4 and code.lanes == 16 and code.target.has("avx512f")


def _lowered_inputs(code: Code, layout: _Layout, inputs: Pointer[Float]) -> Pointer[Float]:
    """A block of inputs, each divided by the power of two in its `raised_values`."""
    if _looks_up(code, layout):
        return inputs
    lowered = code.local(_BLOCK // 2).as_floats()
    for first in range(0, _BLOCK, code.lanes):
        shifts = ((code.lane_numbers() + first) * layout.bits) & 15
        factors = ((127 - shifts) << 23).as_float()
        (lowered + first).store((inputs + first).load(code.lanes) * factors)
    return lowered


def _as_float(number: Int | Float) -> Float:
    return number.to_float() if isinstance(number, Int) else number


@generated
def low_bits_tile(code: Code, layout: _Layout) -> None:
    """The dense tile, on one panel after another in float32."""
    task, lanes, height = TileTask(code), code.lanes, _VECTORS * code.lanes
    widened = code.local(_BLOCK * height // 2 + CACHE_LINE // 8).aligned(CACHE_LINE).as_floats()

    def widen(panel: _Panel) -> None:
        with code.loop(0, layout.words) as word:
            panel.fetch_ahead(word)
            with code.loop(0, height, lanes) as row:
                group = word // panel.group_words * height + row
                scale, zero = (panel.scales + group).load(lanes), panel.zero(group)
                values = panel.values((panel.codes + word * height + row).load(lanes))
                first = widened + word * (len(values) * height) + row
                for n, value in enumerate(values):
                    (first + n * height).store((value if zero is None else value - zero) * scale)

    def rows_from(first: Int) -> DenseRows:
        with code.when((first % height).equals(0)):
            widen(_Panel(code, layout, task.block_number, task.first_row + first))
        return DenseRows(widened + first % height, code.constant(1), code.constant(height))

    multiply_dense(code, task, rows_from)


@generated
def low_bits_one_token_tile(code: Code, layout: _Layout) -> None:
    task, lanes, height = TileTask(code), code.lanes, _VECTORS * code.lanes
    vectors, per_word = range(0, height, lanes), 32 // layout.bits
    with code.loop(task.features, _BLOCK) as feature:
        task.slice[feature] = 0.0
    inputs = _lowered_inputs(code, layout, task.slice)

    with code.loop(0, task.rows, height) as first:
        panel = _Panel(code, layout, task.block_number, task.first_row + first)
        with code.loop(0, layout.groups) as group:
            panel.fetch_scales_ahead(group)
            zeros = {at: panel.raised_zeros(group * height + at) for at in vectors}
            # Two sums for each vector, so that no multiply-add waits for the one before.
            totals = [[code.variable(code.vector(0.0)) for _ in range(2)] for _ in vectors]
            with code.loop(group * panel.group_words, (group + 1) * panel.group_words) as word:
                panel.fetch_ahead(word)
                codes = panel.codes + word * height
                values = [
                    panel.raised_values((codes + at).load(lanes), zeros[at]) for at in vectors
                ]
                for n in range(per_word):
                    input_ = code.vector(inputs[word * per_word + n])
                    for pair, each in zip(totals, values, strict=True):
                        pair[n % 2].set(pair[n % 2].get() + each[n] * input_)
            for at, (even, odd) in zip(vectors, totals, strict=True):
                total, place = even.get() + odd.get(), group * height + at
                sums = task.sums + first + at
                sums.store(sums.load(lanes) + total * (panel.scales + place).load(lanes))


@generated
def _copy_row(code: Code, layout: _Layout) -> None:
    row, result, depth = code.integer("row"), code.floats(name="result"), code.integer("depth")
    per_word = 32 // layout.bits
    with code.loop(0, depth, _BLOCK) as first:
        panel = _Panel(code, layout, first // _BLOCK, row)
        with code.loop(0, (depth - first).at_most(_BLOCK)) as n:
            word = panel.codes[n // per_word * panel.height + row % panel.height]
            value = ((word >> n % per_word * layout.bits) & (2**layout.bits - 1)).to_float()
            group = n // layout.size * panel.height + row % panel.height
            zero = (
                2.0 ** (layout.bits - 1) if panel.zeros is None else _as_float(panel.zeros[group])
            )
            result[first + n] = (value - zero) * panel.scales[group]
