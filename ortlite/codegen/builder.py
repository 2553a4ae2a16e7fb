"""Writing a kernel: its arguments, variables, loops and branches.

Every kernel is the C function `void kernel(int64_t *arguments)`. It names its arguments, in order,
by calling `integer`, `floats` and `integers`. Callers need not know the order of those with names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from ortlite.codegen.ir import F32, I32, I64, POINTER, VOID, Block, Builder, Operand, integers
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE, Target
from ortlite.codegen.values import Float, Int, Mask, Value

V = TypeVar("V", bound=Value)


class Callee(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def parameters(self) -> Sequence[str]: ...


class Variable(Generic[V]):
    """A value that loops and branches can change. It ends up in a register.

    Hold a wide value as a list of native vectors: LLVM scalarises other lengths.
    """

    def __init__(self, slot: Operand, initial: V) -> None:
        self._slot, self._builder, self._latest = slot, initial.builder, initial
        self.set(initial)

    def get(self) -> V:
        # Within a block it needs no load, and every instruction costs time at start-up.
        if self._block is not self._builder.block:
            kind = self._latest.raw.type
            self._remember(self._builder.apply(kind, f"load {kind.text},", self._slot))
        return self._latest

    def set(self, value: V | float) -> None:
        self._remember(self._latest.coerce(value))
        self._builder.write(f"store {self._latest.raw}, {self._slot}")

    def _remember(self, raw: Operand) -> None:
        self._latest, self._block = self._latest.like(raw), self._builder.block


class Code:
    """One kernel, as it is being written."""

    def __init__(self, name: str, target: Target, triple: str) -> None:
        self.target, self.lanes, self._triple = target, target.lanes, triple
        self.builder = Builder(name)
        self.callees: list[Callee] = []
        self.parameters: list[str] = []  # the name of each argument, or ""
        self._arguments = Pointer(self.builder, Builder.argument, np.int64, Int)

    def finish(self) -> str:
        """The kernel as LLVM's text."""
        return f'target triple = "{self._triple}"\n{self.builder.text()}'

    def integer(self, name: str = "") -> Int:
        """The next argument, an integer; or the earlier one of that name."""
        if name and name in self.parameters:
            return self._arguments[self.parameters.index(name)]
        self.parameters.append(name)
        return self._arguments[len(self.parameters) - 1]

    def floats(self, dtype: npt.DTypeLike = np.float32, name: str = "") -> Pointer[Float]:
        """The same for the address of float32, float16 or bfloat16 values."""
        return self.pointer_at(self.integer(name)).as_floats(dtype)

    def integers(self, dtype: npt.DTypeLike = np.int64, name: str = "") -> Pointer[Int]:
        """The same for the address of integers."""
        return self.pointer_at(self.integer(name)).as_integers(dtype)

    def elements(self, dtype: np.dtype[Any]) -> Pointer[Any]:
        """The next argument, the address of floats or of integers."""
        return self.integers(dtype) if dtype.kind in "iu" else self.floats(dtype)

    def pointer_at(self, address: Int) -> Pointer[Int]:
        return Pointer(self.builder, address.cast("inttoptr", POINTER), np.int64, Int)

    def constant(self, value: Int | int) -> Int:
        return value if isinstance(value, Int) else Int(self.builder, I64(value))

    def vector(self, value: Float | float, lanes: int | None = None) -> Float:
        """`value` in every lane."""
        return Float(self.builder, F32.times(lanes or self.lanes)(0)).filled(value)

    def integer_vector(self, value: Int | int, lanes: int | None = None) -> Int:
        """The low 32 bits of `value` in every lane."""
        return Int(self.builder, I32.times(lanes or self.lanes)(0)).filled(value)

    def lane_numbers(self) -> Int:
        """The vector 0, 1, 2..."""
        return Int(self.builder, integers(tuple(range(self.lanes))))

    def first_lanes(self, count: Int) -> Mask:
        """On in the first `count` lanes; `count` may be negative, or over the vector's length."""
        return self.lane_numbers() < count.at_most(self.lanes)

    def variable(self, initial: V) -> Variable[V]:
        return Variable(self.builder.allocate(initial.raw.type, 1), initial)

    def local(self, count: int) -> Pointer[Int]:
        """Room on the stack for `count` 64-bit words."""
        return Pointer(self.builder, self.builder.allocate(I64, count), np.int64, Int)

    def align_stack(self) -> None:
        """For a loop that spills vectors: one that lay across two pages would halve its speed.

        It takes an integer register, which costs a tile about 1%.
        """
        self.builder.attributes = f" alignstack({CACHE_LINE})"

    @contextlib.contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """`for index in range(start, stop, step)`, with a positive step."""
        if isinstance(stop, int) and start == 0 and step == stop:
            yield self.constant(0)
            return
        counter = self.variable(self.constant(start))
        with self.when(counter.get() < stop):
            body = self._begin_block()
            index = counter.get()
            yield index
            counter.set(index + step)
            after = self.builder.new_block()
            self.builder.branch((counter.get() < stop).raw, body, after, then=after)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Exit]:
        """`while True`. Leave it by calling what this yields."""
        body = self._begin_block()
        after = self.builder.new_block()
        yield Exit(self.builder, after)
        self.builder.jump(body, then=after)

    @contextlib.contextmanager
    def when(self, condition: Mask) -> Iterator[None]:
        body, after = self.builder.new_block(), self.builder.new_block()
        self.builder.branch(condition.raw, body, after, then=body)
        yield
        self.builder.jump(after, then=after)

    def vectors(self, count: Int) -> Iterator[tuple[Int, Mask | None]]:
        """Cover `count` elements: `for offset, mask in code.vectors(count)`.

        The body is written twice, as a loop over whole vectors and for a masked tail.
        """
        whole = count & -self.lanes
        with self.loop(0, whole, self.lanes) as offset:
            yield offset, None
        with self.when(whole < count):
            yield whole, self.first_lanes(count - whole)

    def cases(self, value: Int, choices: range) -> Iterator[int]:
        """Write the body of a `for` once for each choice, to run when `value` equals it."""
        for choice in choices:
            with self.when(value.equals(choice)):
                yield choice

    def vector_counts(self, count: Int, most: int) -> Iterator[tuple[int, Mask]]:
        """Write a body for each number of vectors up to `most`; the one that covers `count` runs.

        The mask is for the last of them.
        """
        for vectors in self.cases((count + (self.lanes - 1)) // self.lanes, range(1, most + 1)):
            yield vectors, self.first_lanes(count - (vectors - 1) * self.lanes)

    def call(self, kernel: Callee, *arguments: Int | Pointer[Any] | int) -> None:
        self.callees.append(kernel)
        words = self.local(len(arguments))
        for position, argument in enumerate(arguments):
            words[position] = argument.address() if isinstance(argument, Pointer) else argument
        self.call_address(kernel.address, words)

    def call_by_name(self, kernel: Callee, given: Mapping[str, Int | Pointer[Any] | int]) -> None:
        """What `kernel` asks for and is not given, this kernel asks for in turn."""
        self.call(kernel, *[given[n] if n in given else self.integer(n) for n in kernel.parameters])

    def call_address(self, address: Int | int, arguments: Pointer[Int]) -> None:
        if isinstance(address, int):
            symbol = self.builder.pointer_to(address)
            address = Int(self.builder, self.builder.cast("ptrtoint", symbol, I64))
        self.builder.write(f"call void {self.pointer_at(address).raw.name}({arguments.raw})")

    def pause(self) -> None:
        """Tell the processor that this is a wait loop."""
        architecture = self._triple.partition("-")[0]
        if architecture == "x86_64":
            self.builder.intrinsic("x86.sse2.pause", VOID, [])
        elif architecture in ("aarch64", "arm64"):
            self.builder.intrinsic("aarch64.hint", VOID, [I32(1)])

    def _begin_block(self) -> Block:
        block = self.builder.new_block()
        self.builder.jump(block, then=block)
        return block


class Exit:
    """The way out of `Code.repeat`."""

    def __init__(self, builder: Builder, after: Block) -> None:
        self._builder = builder
        self._after = after

    def __call__(self, condition: Mask) -> None:
        rest = self._builder.new_block()
        self._builder.branch(condition.raw, self._after, rest, then=rest)
