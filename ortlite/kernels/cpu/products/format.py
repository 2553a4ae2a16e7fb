"""What a weight format is. The formats themselves are in formats/."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from ortlite.codegen.jit import Kernel
from ortlite.codegen.quads import Dot
from ortlite.codegen.target import current_target, host_processor
from ortlite.framework.allocator import HOST
from ortlite.framework.arrays import Array, Shape
from ortlite.framework.element_types import HALF_FLOATS
from ortlite.framework.rounding import divide_up
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.layout.copying import copy_arrays
from ortlite.kernels.cpu.products.non_finite import Zeros, give_up
from ortlite.kernels.cpu.tiling import PANEL
from ortlite.sparse.host import densify

FLOATS = (np.dtype(np.float32), *HALF_FLOATS)
INTEGERS = (np.dtype(np.int8), np.dtype(np.int16))  # see integer_tiles.py

# A single token reads each weight once, so it waits for memory unless its arithmetic is slower.
# This lies between a core's rates from main memory and from the last cache level.
_BYTES_PER_CYCLE = 12
_CACHED_BYTES_PER_CYCLE = 24
CACHED_MODEL_BYTES = 16 << 20  # of weights, which stay in the last cache level between runs


class Traits(NamedTuple):
    """What a format may know of a matrix before it packs it."""

    rows: int  # outputs
    depth: int  # inputs
    dtype: np.dtype[Any]
    density: float
    zeros: Zeros
    chunk: int = 0  # If not 0, tasks for many tokens must be able to start at any multiple of it.
    cached: bool = False  # whether the whole model is within CACHED_MODEL_BYTES


class Packing(ABC):
    """A subclass is a format, and an instance is one matrix in it. It never changes.

    A tile multiplies some rows with one slice, a block of the inputs. It asks for its arguments by
    name: those of a TileTask, and any of `arrays` and `numbers`.

    Attributes:
        block: The inputs in a slice: as many as fit in SLICE_ROWS with a row of zeros, or
            LONG_BLOCK with only a one-token tile. For integers, at most BYTE_BLOCK.
        chunk: A task starts at a multiple of this many rows.
    """

    name: ClassVar[str]  # for explain()
    kind: ClassVar[Literal["sparse", "dense"]]

    def __init__(self, matrix: Constant, transposed: bool, traits: Traits) -> None:
        """Pack a matrix that is rows by depth, or depth by rows if `transposed`."""
        self.traits = traits
        self.block, self.chunk = self.cut(traits)
        self.block_count = divide_up(traits.depth, self.block)
        self.arrays: dict[str, Array] = {}
        self.numbers: dict[str, int] = {}
        self.pack(matrix, transposed)

    @classmethod
    @abstractmethod
    def takes(cls, traits: Traits, *, one_token: bool) -> bool:
        """Whether it has a tile for this, which gives the right result for such zeros."""

    @classmethod
    @abstractmethod
    def cost(cls, traits: Traits, *, one_token: bool) -> float:
        """An estimate for one element of the matrix: `streaming_cost` for one token, and for many,
        a share of the dense tile's time. No clock is read, so choices repeat."""

    @classmethod
    @abstractmethod
    def cut(cls, traits: Traits) -> tuple[int, int]:
        """The block and the chunk."""

    @abstractmethod
    def pack(self, matrix: Constant, transposed: bool) -> None:
        """Fill `arrays` and `numbers`."""

    @abstractmethod
    def unpack(self) -> Constant:
        """The matrix again, rows by depth, in its own element type."""

    @classmethod
    def few_tokens(cls, traits: Traits) -> int:
        """If it is the format for one token, `tile` is the quickest up to this many."""
        return 1

    @classmethod
    def feature_type(cls) -> np.dtype[Any]:
        """For integers, that of the bytes in its slices."""
        return Dot.current().feature_type

    @classmethod
    def panel(cls) -> int:
        """The lanes in a row of the slice, and of the sums. For floats it may be HALF_PANEL."""
        return PANEL

    def tile(self) -> Kernel:
        """For a slice with tokens along its lanes. The first block writes the sums; others add."""
        raise NotImplementedError

    def one_token_tile(self) -> Kernel:
        """For a slice and sums that are plain vectors. Every block adds."""
        raise NotImplementedError

    def multiply_pruned(self, *, one_token: bool) -> Kernel | None:
        """If the tile skips zeros, a kernel that makes NaN of the sums where one met inf or NaN."""
        return None

    def remedy(self, *, one_token: bool) -> Kernel | None:
        """What must follow the tile on a slice that holds inf or NaN."""
        if self.traits.zeros is Zeros.MIXED:
            return give_up()
        is_pruned = self.traits.zeros is Zeros.PRUNED
        return self.multiply_pruned(one_token=one_token) if is_pruned else None

    @staticmethod
    def allocate(shape: Shape, dtype: npt.DTypeLike) -> Array:
        """Uninitialised memory for one of `arrays`, which goes back to the system with it."""
        return HOST.allocate(math.prod(shape) * np.dtype(dtype).itemsize).as_array(dtype, shape)

    def fill_blocks(self, blocks: Array, matrix: Constant, transposed: bool) -> None:
        """Every value, as [block][row][input within the block]. The last is padded with zeros."""
        array = densify(matrix) if isinstance(matrix, SparseTensor) else matrix
        array = np.require(array.T if transposed else array, requirements="A")
        blocks[-1, :, (self.traits.depth - 1) % self.block + 1 :] = 0
        parts = [array[:, at : at + self.block] for at in range(0, self.traits.depth, self.block)]
        copy_arrays([(part, blocks[n, :, : part.shape[1]]) for n, part in enumerate(parts)])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def form(self) -> Hashable:
        """Packings of one form take the same tiles and tasks, whatever their arrays hold."""
        alike = self.traits._replace(density=0)
        return type(self), alike, self.block, self.chunk, *self.numbers.items()


def streaming_cost(nbytes: float, cycles: float, cached: bool = False) -> float:
    """The cycles that it takes to read so many bytes while computing for so long."""
    # With AVX-512 the sparse tiles keep up with that cache too, but Zen 4 runs it at half width.
    tiles_keep_up = current_target().has("avx512f") and host_processor() != "znver4"
    rate = _CACHED_BYTES_PER_CYCLE if cached and not tiles_keep_up else _BYTES_PER_CYCLE
    return math.hypot(nbytes / rate, cycles)
