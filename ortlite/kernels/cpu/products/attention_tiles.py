"""The products of Softmax attention, for a strip of queries and a block of keys.

A strip is as wide as a register tile, and its rows are adjacent. So its queries and sums stay in
the first cache level while its scores pass through, which those of a whole panel would not.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import Target
from ortlite.codegen.values import Float, Int, Mask
from ortlite.kernels.cpu.products.scores import Adjuster, Adjustment
from ortlite.kernels.cpu.products.tiles import FEWEST_SUMS, DenseRows, Registers, multiplied

_ROWS = 4  # of a tile. Heads are multiples of it, and more rows would wait for their stores.
_UNROLLED = 16
_LONG_ADJUSTMENT = 16  # terms; to write them for each sum of a tile would slow the compiling


def strip_lanes(target: Target) -> int:
    return target.dense_vectors * target.lanes


class _Product:
    """The arguments for a strided matrix of `rows` by `depth`, times a strip."""

    def __init__(self, code: Code) -> None:
        self._code, self.pitch = code, strip_lanes(code.target)
        self.rows, self.depth = code.integer("rows"), code.integer("depth")
        strides = code.integer("row_stride"), code.integer("depth_stride")
        self.matrix = DenseRows(code.floats(name="matrix"), *strides)
        self._strip, self.lanes = code.floats(name="strip"), code.integer("lanes")
        self.result = code.floats(name="result")

    def sums(
        self, rows: Sequence[Pointer[Float]], vectors: int, *, opens: bool = False
    ) -> Registers:
        strip = self._strip, self.pitch, self.depth
        unrolled = _UNROLLED if vectors > 1 else 1  # A last, narrow strip is not worth the code.
        return multiplied(self._code, rows, self.matrix, *strip, vectors, unrolled, opens)


@generated
def multiply_strip(code: Code) -> None:
    """Writes the result, or `adds` to it. Rows past the last repeat it, and go to spare rows."""
    product = _Product(code)
    for vectors, _ in code.vector_counts(product.lanes, code.target.dense_vectors):
        count = max(_ROWS, FEWEST_SUMS // vectors)
        with code.loop(0, product.rows, count) as first:
            rows = [product.matrix.row((first + n).at_most(product.rows - 1)) for n in range(count)]
            result = product.result + first * product.pitch
            places = [result + n * product.pitch for n in range(count)]
            product.sums(rows, vectors).store(places, code.integer("adds"))


@generated
def score_keys(code: Code, adjustment: Adjustment) -> None:
    """Write the adjusted scores of the keys from `first` on, and raise the `peaks` to them.

    Whole tiles are adjusted in their registers, and the rest in a pass of their own.
    """
    product, adjuster = _Product(code), Adjuster(code, adjustment)
    peaks, first, lane = code.floats(name="peaks"), code.integer("first"), code.integer("lane")
    most = code.target.dense_vectors
    highest = [code.variable((peaks + n * code.lanes).load(code.lanes)) for n in range(most)]

    def keep(key: Int, scores: Sequence[Float], place: Pointer[Float], edge: Mask | None) -> None:
        masks = adjuster.rows_of(key)
        for n, raw in enumerate(scores):
            at, is_last = n * code.lanes, n + 1 == len(scores)
            score = adjuster.adjusted(raw, masks, lane + at, edge if is_last else None)
            (place + at).store(score)
            highest[n].set(highest[n].get().at_least(score))

    whole = code.constant(0)
    if len(adjustment.terms) <= _LONG_ADJUSTMENT:
        is_whole = product.lanes.equals(product.pitch) & (product.depth >= _UNROLLED)
        whole = (product.rows & -_ROWS).where(is_whole, 0)
        with code.loop(0, whole, _ROWS) as row:
            rows, result = [product.matrix.row(row)], product.result + row * product.pitch
            for _ in range(_ROWS - 1):
                rows.append((rows[-1] + product.matrix.row_stride).in_register())
            for n, scores in enumerate(product.sums(rows, most, opens=True).totals()):
                keep(first + row + n, scores, result + n * product.pitch, None)
    with code.when(whole < product.rows):
        rest = {
            "matrix": product.matrix.row(whole),
            "result": product.result + whole * product.pitch,
        }
        code.call_by_name(multiply_strip(), {**rest, "rows": product.rows - whole, "adds": 0})
        for vectors, edge in code.vector_counts(product.lanes, most):
            with code.loop(whole, product.rows) as row:
                place = product.result + row * product.pitch
                scores = [(place + n * code.lanes).load(code.lanes) for n in range(vectors)]
                keep(first + row, scores, place, edge)
    for n, peak in enumerate(highest):
        (peaks + n * code.lanes).store(peak.get())
