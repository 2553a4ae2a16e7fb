"""What tiles are made of. A tile is the inner loop of a product: weights times one slice.

A slice is a block of input features, each a row of PANEL lanes, small enough to stay in the first
cache level. Each weight is one broadcast, multiplied with a whole row and added to a row of sums.
Lanes are computed in whole vectors, so slices and sums are scratch memory, never a tensor's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ortlite.codegen.builder import Code, Variable
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import N, Pointer
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.tiling import LINE, PANEL

BLOCK = 96  # input features in a slice: 24 KiB of a first-level cache of 32
LONG_BLOCK = 4096  # the same for a single token
SLICE_ROWS = 128  # of scratch for any slice and its row of zeros: all of that cache
SPARE_ROWS = 8  # A tile may write this many rows of sums past the last.
_UNROLLED = 4
FEWEST_SUMS = 8  # in registers; with fewer, an FMA waits for the one before
_LONG_STEP = 16  # FMAs. They hide a loop's counting, so unrolling would only slow the compiling.


class TileTask:
    """The arguments that every tile may ask for."""

    def __init__(self, code: Code) -> None:
        self.block_number, self.features = code.integer("block_number"), code.integer("features")
        self.slice, self.sums = code.floats(name="slice"), code.floats(name="sums")
        self.first_row, self.rows = code.integer("first_row"), code.integer("rows")
        self.lanes = code.integer("lanes")


class Lookahead:
    """The arguments for two sets of rows that will be needed soon: the next slice, and results.

    Asking for a row now and then hides their cache and TLB misses behind the arithmetic.
    """

    def __init__(self, code: Code, panel: int = PANEL) -> None:
        self._code, self._panel = code, panel
        self._streams = [
            (code.floats(name=name), code.integer(f"{name}_stride"), code.integer(f"{name}_rows"))
            for name in ("next_slice", "results")
        ]
        self._row = code.variable(code.constant(0))
        self._count = self._streams[0][2].at_least(self._streams[1][2])

    def fetch_rows(self, most: int) -> None:
        code, first = self._code, self._row.get()
        with code.loop(first, (first + most).at_most(self._count)) as row:
            for start, stride, count in self._streams:
                with code.when(row < count):
                    for lane in range(0, self._panel, LINE):
                        (start + row * stride + lane).prefetch(level=2)
            self._row.set(row + 1)


class Registers:
    """Running sums for some rows, each `vectors` wide."""

    def __init__(self, code: Code, rows: int, vectors: int) -> None:
        self._code, self._vectors = code, vectors
        self._totals: list[list[Variable[Float]]] = [
            [code.variable(code.vector(0.0)) for _ in range(vectors)] for _ in range(rows)
        ]

    def load(self, row: Pointer[Float]) -> list[Float]:
        lanes = self._code.lanes
        return [(row + lanes * n).load(lanes) for n in range(self._vectors)]

    def add(self, row: int, weight: Float, features: Sequence[Float]) -> None:
        weights = self._code.vector(weight)
        for total, vector in zip(self._totals[row], features, strict=True):
            total.set(total.get() + weights * vector)

    def begin(self, row: int, weight: Float, features: Sequence[Float]) -> None:
        """In place of the first `add`."""
        weights = self._code.vector(weight)
        for total, vector in zip(self._totals[row], features, strict=True):
            total.set(weights.rounded_product(vector))

    def totals(self) -> list[list[Float]]:
        return [[total.get() for total in row] for row in self._totals]

    def store(self, rows: Sequence[Pointer[Float]], block: Int) -> None:
        """Add to what earlier blocks left. Doing so last gives those loads time to arrive."""
        code = self._code
        with code.when(block > 0):
            for row, totals in zip(rows, self._totals, strict=True):
                for total, earlier in zip(totals, self.load(row), strict=True):
                    total.set(total.get() + earlier)
        for row, totals in zip(rows, self._totals, strict=True):
            for n, total in enumerate(totals):
                (row + code.lanes * n).store(total.get())


def lane_step(lanes: int) -> int:
    """Tiles come in every width that is a multiple of this, for vectors of `lanes`."""
    return max(lanes, 8)


def widths(code: Code, lanes: Int, most: int) -> Iterator[int]:
    """Write a loop's body for each width up to `most` vectors; the one that covers `lanes` runs."""
    step = lane_step(code.lanes)
    steps = ((lanes + (step - 1)) // step).at_most(most * code.lanes // step)
    for count in code.cases(steps, range(1, most * code.lanes // step + 1)):
        yield count * step // code.lanes


class DenseRows(NamedTuple):
    """The weights of one register tile, in float32."""

    start: Pointer[Float]
    row_stride: Int
    depth_stride: Int | None = None  # None: a row's weights are adjacent
    # Work toward later rows, given the first of some features and their count, as those are met.
    meanwhile: Callable[[Int, int], None] = lambda first, count: None

    def row(self, number: Int) -> Pointer[Float]:
        return (self.start + number * self.row_stride).in_register()


RowsFrom: TypeAlias = Callable[[Int], DenseRows]


def multiply_dense(code: Code, task: TileTask, rows_from: RowsFrom) -> None:
    """The body of a dense tile. `rows_from` is given the first of each few of the task's rows."""
    lookahead, together = Lookahead(code), code.target.dense_rows
    # The last rows go in pairs, if that is quicker: narrow pairs wait for their own sums.
    left = task.rows % together
    unpaired = task.rows - left.where(left <= code.target.dense_vectors, 0)
    with code.loop(0, unpaired, together) as first:
        lookahead.fetch_rows(together // 2)
        _multiply_rows(code, task, rows_from(first), first, together, _UNROLLED)
    with code.when(unpaired < task.rows):
        start, row_stride, depth_stride, _ = rows_from(unpaired)
        with code.loop(unpaired, task.rows, 2) as first:
            pair = DenseRows(start + (first - unpaired) * row_stride, row_stride, depth_stride)
            _multiply_rows(code, task, pair, first, 2, 1)


def _multiply_rows(
    code: Code, task: TileTask, weights: DenseRows, first: Int, count: int, unrolled: int
) -> None:
    widest = max(code.target.dense_vectors, FEWEST_SUMS // count)
    last = task.rows - first - 1
    # Rows past the last repeat it, and go to the spare rows of the sums.
    rows = [weights.row(last.at_most(n)) for n in range(count)]
    with code.loop(0, task.lanes, widest * code.lanes) as lane:
        for vectors in widths(code, task.lanes - lane, widest):
            slice_ = task.slice + lane, PANEL, task.features
            registers = multiplied(code, rows, weights, *slice_, vectors, unrolled)
            sums = task.sums + first * PANEL + lane
            registers.store([sums + n * PANEL for n in range(count)], task.block_number)


def multiplied(
    code: Code,
    rows: Sequence[Pointer[Float]],
    weights: DenseRows,
    slice_: Pointer[Float],
    pitch: int,
    depth: Int,
    vectors: int,
    unrolled: int,
    opens: bool = False,
) -> Registers:
    """The products of some `rows` of the weights with a slice whose rows are `pitch` apart.

    If it `opens`, the `depth` is at least `unrolled`, and so many steps come before the loop. The
    first is then plain products, beside which the last tile's stores find room. A sum may be -0.
    """
    registers = Registers(code, len(rows), vectors)
    is_long = weights.depth_stride is not None and len(rows) * vectors >= _LONG_STEP
    step = registers.begin if opens else registers.add
    for feature, offset in _steps(code, depth, weights, 1 if is_long else unrolled, opens):
        features = registers.load(slice_ + feature * pitch)
        for n, row in enumerate(rows):
            step(n, row[offset], features)
        step = registers.add
    return registers


@generated
def strided_tile(code: Code) -> None:
    """Reads weights of any strides: from block to block, from row to row, and within a row."""
    task, strides = TileTask(code), (code.integer("row_stride"), code.integer("depth_stride"))
    weights = code.floats(name="values") + task.block_number * code.integer("block_stride")
    multiply_dense(code, task, lambda first: DenseRows(weights + first * strides[0], *strides))


def call_strided_tile(code: Code, **arguments: Int | Pointer[Float] | int) -> None:
    """Arguments that are left out are 0, so by default it fetches nothing ahead."""
    tile = strided_tile()
    code.call_by_name(tile, dict.fromkeys(tile.parameters, 0) | arguments)


def _steps(
    code: Code, depth: Int, weights: DenseRows, most: int, opens: bool
) -> Iterator[tuple[Int, Int]]:
    """Each feature, and its offset in a row of weights.

    The loop takes the `most` at a time: its counting would take a fifth of the instructions.
    """
    offset, whole = code.variable(code.constant(0)), depth & -most
    loops: list[tuple[Int | int, Int | int, int]] = [(0, most, most)] if opens else []
    loops.append((most * opens, whole, most))
    if most > 1:
        loops.append((whole, depth, 1))
    for start, stop, unrolled in loops:
        with code.loop(start, stop, unrolled) as first:
            weights.meanwhile(first, unrolled)
            if weights.depth_stride is not None:
                for n in range(unrolled):
                    yield first + n, offset.get()
                    offset.set((offset.get() + weights.depth_stride).in_register())
            else:
                shared = first.in_register()
                yield from ((first + n, shared + n) for n in range(unrolled))


def lane_totals(vectors: Sequence[N]) -> N:
    """A vector with the sum of each one's lanes."""
    count, step = len(vectors), 1
    while len(vectors) > 1:
        lanes = range(vectors[0].lanes)
        own = [n + len(lanes) if n & step else n for n in lanes]
        beside = [pick ^ step for pick in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, step = [a.shuffle(b, own) + a.shuffle(b, beside) for a, b in pairs], 2 * step
    total = vectors[0]
    while (half := total.lanes // 2) >= count:
        total = total.shuffle(total, range(half)) + total.shuffle(total, range(half, 2 * half))
    return total
