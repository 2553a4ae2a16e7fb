"""Pointers of generated code. Offsets count elements, and nothing checks bounds."""

from __future__ import annotations

import functools
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from ortlite.codegen.halves import from_half, to_half
from ortlite.codegen.target import current_target
from ortlite.codegen.values import (
    F32,
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Float,
    Int,
    Mask,
    Value,
    intrinsic,
    splat,
    type_suffix,
)
from ortlite.framework.allocator import aligned_empty
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.element_types import HALF_FLOATS

N = TypeVar("N", Int, Float)


class Pointer(Value, Generic[N]):
    """The address of floats or integers. Narrow ones are widened as they are loaded.

    float16 and bfloat16 load as float32, and a store rounds to the nearest, ties to even. A float
    that is stored as an integer is cut toward zero.
    """

    def __init__(self, builder: ir.IRBuilder, raw: Any, dtype: npt.DTypeLike, kind: type[N]):
        super().__init__(builder, raw)
        self.dtype = np.dtype(dtype)
        self._kind: type[N] = kind
        self._is_half = kind is Float and self.dtype in HALF_FLOATS
        is_single = kind is Float and not self._is_half
        if is_single and self.dtype != np.float32:
            raise TypeError(f"generated code has no arithmetic for {self.dtype}")
        self._element = F32 if is_single else ir.IntType(8 * self.dtype.itemsize)

    def like(self, raw: Any) -> Self:
        return type(self)(self.builder, raw, self.dtype, self._kind)

    def address(self) -> Int:
        return Int(self.builder, self.builder.ptrtoint(self.raw, I64))

    def as_floats(self, dtype: npt.DTypeLike = np.float32) -> Pointer[Float]:
        return Pointer(self.builder, self.raw, dtype, Float)

    def as_integers(self, dtype: npt.DTypeLike) -> Pointer[Int]:
        return Pointer(self.builder, self.raw, dtype, Int)

    def aligned(self, nbytes: int) -> Self:
        """The first address from here on that is a multiple of `nbytes`, a power of two."""
        return self.like(
            self.builder.inttoptr(((self.address() + (nbytes - 1)) & -nbytes).raw, POINTER)
        )

    def __add__(self, offset: Int | int) -> Self:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.raw if isinstance(offset, Int) else I64(offset)
        return self.like(self.builder.gep(self.raw, [index], source_etype=self._element))

    def __getitem__(self, offset: Int | int) -> N:
        raw = self.builder.load((self + offset).raw, typ=self._element, align=1)
        return self._widened(raw, I64)

    def __setitem__(self, offset: Int | int, value: N | float) -> None:
        if isinstance(value, Value):
            raw = self._narrowed(value)
        elif self._is_half:
            raw = self._element(int(np.array(value, self.dtype).view(np.int16)))
        else:
            raw = self._element(value)
        self.builder.store(raw, (self + offset).raw, align=1)

    def load(self, lanes: int, mask: Mask | None = None) -> N:
        """A vector from here. Lanes that `mask` turns off are 0, and their memory is untouched."""
        kind = ir.VectorType(self._element, lanes)
        if mask is None:
            raw = self.builder.load(self.raw, typ=kind, align=1)
        else:
            operands = [self.raw, I32(1), mask.raw, ir.Constant(kind, None)]
            raw = intrinsic(self.builder, f"masked.load.{type_suffix(kind)}.p0", kind, operands)
        return self._widened(raw, ir.VectorType(I32, lanes))

    def store(self, vector: N | Float, mask: Mask | None = None) -> None:
        raw = self._narrowed(vector)
        if mask is None:
            self.builder.store(raw, self.raw, align=1)
        else:
            name = f"masked.store.{type_suffix(raw.type)}.p0"
            intrinsic(self.builder, name, VOID, [raw, self.raw, I32(1), mask.raw])

    def load_floats(self, lanes: int, mask: Mask | None = None) -> Float:
        """As `load`, with integers converted."""
        vector = self.load(lanes, mask)
        return vector.to_float() if isinstance(vector, Int) else vector

    def gather(self, offsets: Int, mask: Mask) -> N:
        """The elements at a vector of offsets, 0 where `mask` is off. Slow on most processors."""
        builder, lanes = self.builder, offsets.lanes
        wide = Int(builder, builder.sext(offsets.raw, ir.VectorType(I64, lanes)))
        base = splat(builder, self.address().raw, lanes)
        addresses = builder.add(base, (wide * self.dtype.itemsize).raw)
        pointers = builder.inttoptr(addresses, ir.VectorType(POINTER, lanes))
        kind = ir.VectorType(self._element, lanes)
        operands = [pointers, I32(1), mask.raw, ir.Constant(kind, None)]
        raw = intrinsic(builder, f"masked.gather.{type_suffix(kind)}.v{lanes}p0", kind, operands)
        return self._widened(raw, ir.VectorType(I32, lanes))

    def expand(self: Pointer[Float], lanes: int, bits: Int) -> Float:
        """Consecutive values in the lanes whose bits are set, and 0 in the others.

        It may read a whole vector. No bit past the last lane may be set.
        """
        builder, target = self.builder, current_target()
        if lanes == 16 and target.has("avx512f"):
            packed = self.load(lanes)
            mask = builder.bitcast(builder.trunc(bits.raw, ir.IntType(16)), packed.retyped(I1))
            operands = [packed.raw, packed.coerce(0.0), mask]
            name = "x86.avx512.mask.expand.v16f32"
            return packed.like(intrinsic(builder, name, packed.raw.type, operands))
        table = builder.module.pointer_to(address_of(_expansions(lanes)))
        row = Pointer(builder, table, np.int32, Int) + bits * lanes
        picks, packed = row.load(lanes), self.load(lanes)
        if lanes == 8 and target.has("avx2"):
            operands = [packed.raw, picks.raw]
            spread = packed.like(intrinsic(builder, "x86.avx2.permps", packed.raw.type, operands))
        else:
            spread = packed
            for lane in range(lanes):
                spread = spread.with_lane(lane, self[row[lane] & (lanes - 1)])
        return spread.filled(0.0).where(picks < 0, spread)

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in cache level 1 or 2. Any address is harmless."""
        intrinsic(self.builder, "prefetch.p0", VOID, [self.raw, I32(0), I32(4 - level), I32(1)])

    def atomic_load(self) -> Int:
        return Int(self.builder, self.builder.load_atomic(self.raw, "acquire", 8, typ=I64))

    def atomic_add(self, amount: Int | int) -> Int:
        """Returns the value from before."""
        raw = amount.raw if isinstance(amount, Int) else I64(amount)
        return Int(self.builder, self.builder.atomic_rmw("add", self.raw, raw, "acq_rel"))

    def compare_and_swap(self, expected: Int, new: Int) -> Mask:
        """Store `new` if `expected` is still there, and say whether it was."""
        outcome = self.builder.cmpxchg(self.raw, expected.raw, new.raw, "acq_rel", "acquire")
        return Mask(self.builder, self.builder.extract_value(outcome, 1))

    def _widened(self, raw: Any, wide: ir.Type) -> N:
        if self._is_half:
            raw = from_half(Int(self.builder, raw), self.dtype).raw
        elif self._kind is Int:
            extend = self.builder.sext if self.dtype.kind == "i" else self.builder.zext
            too_wide = isinstance(wide, ir.VectorType) and self.dtype.itemsize > 4
            raw = raw if too_wide else extend(raw, wide)
        return self._kind(self.builder, raw)

    def _narrowed(self, value: Value) -> Any:
        if isinstance(value, Float) and self._kind is Int:
            value = value.to_int()
        if isinstance(value, Float):
            return to_half(value, self.dtype) if self._is_half else value.raw
        kind = ir.VectorType(self._element, value.lanes) if value.lanes else self._element
        width = (value.raw.type.element if value.lanes else value.raw.type).width
        resize = self.builder.trunc if width > self._element.width else self.builder.sext
        return resize(value.raw, kind)


@functools.cache
def _expansions(lanes: int) -> Array:
    """For each pattern of bits, the value that each lane takes, or -1. Kernels hold its address."""
    bits = np.arange(1 << lanes)[:, None] >> np.arange(lanes) & 1
    table = aligned_empty(bits.shape, np.int32)
    table[...] = np.cumsum(bits, axis=1) * bits - 1
    return table
