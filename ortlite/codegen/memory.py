"""Pointers of generated code. Offsets count elements, and nothing checks bounds."""

from __future__ import annotations

import functools
from typing import Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt

from ortlite.codegen.halves import from_half, to_half
from ortlite.codegen.ir import (
    F32,
    I1,
    I16,
    I32,
    I64,
    INTEGERS,
    POINTER,
    VOID,
    Builder,
    Operand,
    Type,
)
from ortlite.codegen.target import current_target
from ortlite.codegen.values import Float, Int, Mask, Value
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.element_types import HALF_FLOATS

N = TypeVar("N", Int, Float)


class Pointer(Value, Generic[N]):
    """The address of floats or integers. Narrow ones are widened as they are loaded.

    float16 and bfloat16 load as float32, and a store rounds to the nearest, ties to even. A float
    that is stored as an integer is cut toward zero.
    """

    def __init__(self, builder: Builder, raw: Operand, dtype: npt.DTypeLike, kind: type[N]):
        super().__init__(builder, raw)
        self.dtype = np.dtype(dtype)
        self._kind: type[N] = kind
        self._is_half = kind is Float and self.dtype in HALF_FLOATS
        is_single = kind is Float and not self._is_half
        if is_single and self.dtype != np.float32:
            raise TypeError(f"generated code has no arithmetic for {self.dtype}")
        self._element = F32 if is_single else INTEGERS[8 * self.dtype.itemsize]

    def like(self, raw: Operand) -> Self:
        return type(self)(self.builder, raw, self.dtype, self._kind)

    def address(self) -> Int:
        return Int(self.builder, self.cast("ptrtoint", I64))

    def as_floats(self, dtype: npt.DTypeLike = np.float32) -> Pointer[Float]:
        return Pointer(self.builder, self.raw, dtype, Float)

    def as_integers(self, dtype: npt.DTypeLike) -> Pointer[Int]:
        return Pointer(self.builder, self.raw, dtype, Int)

    def aligned(self, nbytes: int) -> Self:
        """The first address from here on that is a multiple of `nbytes`, a power of two."""
        return self.like(((self.address() + (nbytes - 1)) & -nbytes).cast("inttoptr", POINTER))

    def __add__(self, offset: Int | int) -> Self:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.raw if isinstance(offset, Int) else I64(offset)
        operation = f"getelementptr {self._element.text},"
        return self.like(self.builder.apply(POINTER, operation, self.raw, index))

    def __getitem__(self, offset: Int | int) -> N:
        return self._widened((self + offset)._read(self._element))

    def __setitem__(self, offset: Int | int, value: N | float) -> None:
        if isinstance(value, Value):
            raw = self._narrowed(value)
        elif self._is_half:
            raw = self._element(int(np.array(value, self.dtype).view(np.int16)))
        else:
            raw = self._element(value)
        (self + offset)._write(raw)

    def load(self, lanes: int, mask: Mask | None = None) -> N:
        """A vector from here. Lanes that `mask` turns off are 0, and their memory is untouched."""
        kind = self._element.times(lanes)
        if mask is None:
            return self._widened(self._read(kind))
        operands = [self.raw, I32(1), mask.raw, kind(0)]
        return self._widened(
            self.builder.intrinsic(f"masked.load.{kind.suffix}.p0", kind, operands)
        )

    def store(self, vector: N | Float, mask: Mask | None = None) -> None:
        raw = self._narrowed(vector)
        if mask is None:
            self._write(raw)
        else:
            name = f"masked.store.{raw.type.suffix}.p0"
            self.builder.intrinsic(name, VOID, [raw, self.raw, I32(1), mask.raw])

    def load_floats(self, lanes: int, mask: Mask | None = None) -> Float:
        """As `load`, with integers converted."""
        vector = self.load(lanes, mask)
        return vector.to_float() if isinstance(vector, Int) else vector

    def gather(self, offsets: Int, mask: Mask) -> N:
        """The elements at a vector of offsets, 0 where `mask` is off. Slow on most processors."""
        builder, lanes = self.builder, offsets.lanes
        wide, kind = Int(builder, offsets.cast("sext", I64)), self._element.times(lanes)
        addresses = self.address().broadcast(lanes) + wide * self.dtype.itemsize
        operands = [addresses.cast("inttoptr", POINTER), I32(1), mask.raw, kind(0)]
        name = f"masked.gather.{kind.suffix}.v{lanes}p0"
        return self._widened(builder.intrinsic(name, kind, operands))

    def expand(self: Pointer[Float], lanes: int, bits: Int) -> Float:
        """Consecutive values in the lanes whose bits are set, and 0 in the others.

        It may read a whole vector. No bit past the last lane may be set.
        """
        builder, target = self.builder, current_target()
        if lanes == 16 and target.has("avx512f"):
            packed = self.load(lanes)
            mask = builder.cast("bitcast", bits.cast("trunc", I16), I1.times(lanes))
            operands = [packed.raw, packed.coerce(0.0), mask]
            name = "x86.avx512.mask.expand.v16f32"
            return packed.like(builder.intrinsic(name, packed.raw.type, operands))
        table = builder.pointer_to(address_of(_expansions(lanes)))
        row = Pointer(builder, table, np.int32, Int) + bits * lanes
        picks, packed = row.load(lanes), self.load(lanes)
        if lanes == 8 and target.has("avx2"):
            spread = packed.opaque().as_bits().raw  # A shuffle that loads is slower on Zen.
            for name in ("x86.avx2.permd", "x86.avx2.psign.d"):
                spread = builder.intrinsic(name, spread.type, [spread, picks.raw])
            return Int(builder, spread).as_float()
        for lane in range(lanes):
            packed = packed.with_lane(lane, self[row[lane] & (lanes - 1)])
        return packed.where(picks > 0, 0.0)

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in cache level 1 or 2. Any address is harmless."""
        self.builder.intrinsic("prefetch.p0", VOID, [self.raw, I32(0), I32(4 - level), I32(1)])

    def atomic_load(self) -> Int:
        line = f"load atomic i64, {self.raw} acquire, align 8"
        return Int(self.builder, self.builder.compute(I64, line))

    def atomic_add(self, amount: Int | int) -> Int:
        """Returns the value from before."""
        raw = amount.raw if isinstance(amount, Int) else I64(amount)
        line = f"atomicrmw add {self.raw}, {raw} acq_rel"
        return Int(self.builder, self.builder.compute(I64, line))

    def compare_and_swap(self, expected: Int, new: Int) -> Mask:
        """Store `new` if `expected` is still there, and say whether it was."""
        line = f"cmpxchg {self.raw}, {expected.raw}, {new.raw} acq_rel acquire"
        outcome = self.builder.compute(Type("{i64, i1}"), line)
        return Mask(self.builder, self.builder.compute(I1, f"extractvalue {outcome}, 1"))

    def _read(self, kind: Type) -> Operand:
        return self.builder.compute(kind, f"load {kind.text}, ptr {self.raw.name}, align 1")

    def _write(self, raw: Operand) -> None:
        self.builder.write(f"store {raw}, ptr {self.raw.name}, align 1")

    def _widened(self, raw: Operand) -> N:
        if self._is_half:
            raw = from_half(Int(self.builder, raw), self.dtype).raw
        elif self._kind is Int and self._element is not I64:
            extend = "sext" if self.dtype.kind == "i" else "zext"
            raw = Int(self.builder, raw).cast(extend, I32 if raw.type.lanes else I64)
        return self._kind(self.builder, raw)

    def _narrowed(self, value: Value) -> Operand:
        if isinstance(value, Float) and self._kind is Int:
            value = value.to_int()
        if isinstance(value, Float):
            return to_half(value, self.dtype) if self._is_half else value.raw
        is_wider = value.raw.type.bits > self._element.bits
        return value.cast("trunc" if is_wider else "sext", self._element)


@functools.cache
def _expansions(lanes: int) -> Array:
    """For each pattern of bits, `lanes` plus the value that each lane takes, or else 0.

    Kernels hold its address.
    """
    bits = np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    table = aligned_empty(bits.shape, np.int32)
    table[...] = (np.cumsum(bits, axis=1) - 1 + lanes) * bits
    return table
