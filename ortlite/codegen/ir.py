"""LLVM's text, written a line at a time.

llvmlite's own builder makes a tree of objects and then prints it, which takes four times as long.
Every process pays that for every kernel, even one that is on disk.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Type:
    """A scalar, or a vector of so many `lanes`. There is one object for each."""

    def __init__(self, text: str, bits: int = 0, element: Type | None = None, lanes: int = 0):
        self.text, self.bits, self.element, self.lanes = text, bits, element or self, lanes
        self._vectors = {0: self}

    def times(self, lanes: int) -> Type:
        """The vector of this scalar; with no lanes, the scalar."""
        if (known := self._vectors.get(lanes)) is not None:
            return known
        return self._vectors.setdefault(
            lanes, Type(f"<{lanes} x {self.text}>", self.bits, self, lanes)
        )

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32, F64)

    @property
    def suffix(self) -> str:
        """How it is spelled in the name of an overloaded intrinsic."""
        scalar = f"{'f' if self.is_float else 'i'}{self.bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def __call__(self, number: float) -> Operand:
        """A constant, the same in every lane."""
        if self.element is F32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}" if self.is_float else f"{number:d}"
        return self.filled(text)

    def filled(self, scalar: str) -> Operand:
        return Operand(self, f"splat ({self.element.text} {scalar})" if self.lanes else scalar)


INTEGERS = {bits: Type(f"i{bits}", bits) for bits in (1, 2, 4, 8, 16, 32, 64)}
I1, I8, I16, I32, I64 = (INTEGERS[bits] for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half", 16), Type("float", 32), Type("double", 64)
POINTER, VOID = Type("ptr"), Type("void")


class Operand(NamedTuple):
    """A constant, or the result of an instruction."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"


@functools.cache
def integers(values: tuple[int, ...]) -> Operand:
    """A constant vector of 32-bit integers."""
    return Operand(I32.times(len(values)), f"<{_listed(map(I32, values))}>")


class Block(NamedTuple):
    label: str
    lines: list[str]


class Builder:
    """One function of one pointer. Instructions go to the end of `block`.

    The text has a name for each of the `addresses`, so that it is the same in every process.
    """

    argument = Operand(POINTER, "%arguments")

    def __init__(self, name: str) -> None:
        self.name, self.attributes = name, ""
        self.addresses: dict[str, int] = {}
        self._blocks: list[Block] = []
        self._declarations: dict[str, str] = {}
        self._count = 0
        self._stack, self.block = self.new_block(), self.new_block()

    def text(self) -> str:
        """It returns from the end of `block`."""
        lines = [f'define void @"{self.name}"({self.argument}){self.attributes} {{']
        for block in self._blocks:
            lines += (f"{block.label}:", *block.lines)
            if block is self._stack:
                lines.append(f"br label %{self._blocks[1].label}")
            elif block is self.block:
                lines.append("ret void")
        symbols = [f"@{name} = external global [0 x i1]" for name in self.addresses]
        return "\n".join([*lines, "}", *self._declarations.values(), *symbols])

    def new_block(self) -> Block:
        self._blocks.append(block := Block(f"b{len(self._blocks)}", []))
        return block

    def write(self, line: str) -> None:
        """An instruction that has no result."""
        self.block.lines.append(line)

    def compute(self, result: Type, line: str, block: Block | None = None) -> Operand:
        self._count += 1
        name = f"%v{self._count}"
        (block or self.block).lines.append(f"{name} = {line}")
        return Operand(result, name)

    def apply(self, result: Type, operation: str, *operands: Operand) -> Operand:
        """An instruction that spells the type of each operand."""
        return self.compute(result, f"{operation} {_listed(operands)}")

    def binary(self, operation: str, a: Operand, b: Operand) -> Operand:
        assert a.type is b.type, (operation, a, b)
        return self.compute(a.type, f"{operation} {a.type.text} {a.name}, {b.name}")

    def compare(self, relation: str, a: Operand, b: Operand) -> Operand:
        return Operand(I1.times(a.type.lanes), self.binary(relation, a, b).name)

    def select(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        return self.apply(chosen.type, "select", condition, chosen, otherwise)

    def cast(self, operation: str, value: Operand, result: Type) -> Operand:
        if value.type is result:
            return value
        return self.compute(result, f"{operation} {value} to {result.text}")

    def shuffle(self, a: Operand, b: Operand, picks: Iterable[int]) -> Operand:
        order = integers(tuple(picks))
        return self.apply(a.type.element.times(order.type.lanes), "shufflevector", a, b, order)

    def splat(self, scalar: Operand, lanes: int) -> Operand:
        kind = scalar.type.times(lanes)
        if not scalar.name.startswith("%"):
            return kind.filled(scalar.name)
        single = self.apply(kind, "insertelement", Operand(kind, "undef"), scalar, I32(0))
        return self.shuffle(single, single, (0,) * lanes)

    def allocate(self, kind: Type, count: int) -> Operand:
        """Room on the stack, for as long as the function runs."""
        return self.compute(POINTER, f"alloca {kind.text}, i32 {count}", self._stack)

    def pointer_to(self, address: int) -> Operand:
        """The same name for the same address, or each use would take a register."""
        names = {known: name for name, known in self.addresses.items()}
        name = names.get(address, f"ortlite.address.{len(names)}")
        self.addresses[name] = address
        return Operand(POINTER, f"@{name}")

    def intrinsic(self, name: str, result: Type, operands: Sequence[Operand]) -> Operand:
        head = f"{result.text} @llvm.{name}"
        if name not in self._declarations:
            types = ", ".join(operand.type.text for operand in operands)
            self._declarations[name] = f"declare {head}({types})"
        if result is not VOID:
            return self.compute(result, f"call {head}({_listed(operands)})")
        self.write(f"call {head}({_listed(operands)})")
        return Operand(VOID, "")

    def jump(self, target: Block, then: Block) -> None:
        """End this block, and go on writing in `then`."""
        self.write(f"br label %{target.label}")
        self.block = then

    def branch(self, condition: Operand, if_true: Block, if_false: Block, then: Block) -> None:
        self.write(f"br {condition}, label %{if_true.label}, label %{if_false.label}")
        self.block = then


def _listed(operands: Iterable[Operand]) -> str:
    return ", ".join([f"{kind.text} {name}" for kind, name in operands])
