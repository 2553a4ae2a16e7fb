"""Spells quantised operators in float32 and bare integer products, so that they fuse.

Each integer value gets a float32 twin that holds the same whole numbers. The integer itself is
cast from its twin, and is dead code unless something else reads it. A product that suits integer
kernels stays a MatMulInteger or ConvInteger. Any other is done in float32, with the zero points
taken off, and stays exact: float32 holds every whole number up to 2**24, and a product whose sums
could pass that is done in two halves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.element_types import code_of
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error
from ortlite.graph.extensions import INTERNAL
from ortlite.graph.ir import Constant, Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.quantized import (
    centered,
    integer_range,
    per_channel,
    per_column,
    rescaling,
)
from ortlite.kernels.sparse.reductions import sum_entries
from ortlite.optimizer.emitter import Emitter
from ortlite.optimizer.expand.integer_operands import CodesNode, suits_integers
from ortlite.optimizer.simplify.cleanup import clean_up

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_EXACT = 2**24
_SPAN = 255  # of an 8-bit operand's values, whatever its zero point
_RADIX = 16  # A value is cut into `_RADIX * high + low`; each part spans at most `_RADIX + 1`.
_MOVES_VALUES = ("Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class _UnsuitedError(Exception):
    """The node is left to its own kernel, which also reports what is wrong with it."""


def lower_quantization(graph: Graph) -> None:
    _lower(_Lowering(graph, keeps_integers=True))


def lower_to_float32(graph: Graph) -> None:
    """With every product in float32 that can be."""
    _lower(_Lowering(graph, keeps_integers=False))


@np.errstate(all="ignore")  # A scale of 0 gives inf, as in a run.
def _lower(lowering: _Lowering) -> None:
    graph = lowering.graph
    rules: dict[str, Callable[[Node], None]] = {
        "QuantizeLinear": lowering.quantize,
        "DequantizeLinear": lowering.dequantize,
        "DynamicQuantizeLinear": lowering.quantize_dynamically,
        "MatMulInteger": lowering.integer_product,
        "ConvInteger": lowering.integer_product,
        "QLinearMatMul": lowering.linear_product,
        "QLinearConv": lowering.linear_product,
    }
    if not any(node.op_type in rules for node in graph.nodes):
        return
    emit = lowering.emit
    for node in graph.nodes:
        emit.stem = node.name
        try:
            _require(not node.domain)
            rules.get(node.op_type, lowering.follow)(node)
        except _UnsuitedError:
            emit.nodes.append(node)
    graph.nodes = emit.nodes
    clean_up(graph)


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsuitedError


class _Lowering:
    """A rule may give up at any point before it replaces a weight or defines an output."""

    def __init__(self, graph: Graph, *, keeps_integers: bool) -> None:
        self.graph, self._keeps_integers = graph, keeps_integers
        self.emit = Emitter(graph)
        self.twins: dict[str, str] = {}

    def quantize(self, node: Node) -> None:
        x, scale, zero_point = (*node.inputs, "")[:3]
        _require(self._dtype(x) == self._dtype(scale) == _FLOAT32)
        _require(node.attributes.get("precision", 0) in (0, code_of(_FLOAT32)))
        steps = self.emit("Div", x, self._along_axis(node, scale))
        self._requantize(steps, self._along_axis(node, zero_point), node.outputs[0])

    def dequantize(self, node: Node) -> None:
        x, scale, zero_point = (*node.inputs, "")[:3]
        if all(name in self.graph.constants for name in node.inputs if name):
            try:
                (value,) = prepare(node)(*map(self.graph.constants.get, node.inputs))
            except Error:
                raise _UnsuitedError from None
            self.emit.copy(self.emit.weight(x, value), node.outputs[0])
            return
        _require(self._dtype(scale) == self._dtype(node.outputs[0]) == _FLOAT32)
        self._limits(x)
        steps = self._minus(x, self._along_axis(node, zero_point))
        self.emit.copy(self.emit("Mul", steps, self._along_axis(node, scale)), node.outputs[0])

    def quantize_dynamically(self, node: Node) -> None:
        emit, (x,), (y, y_scale, y_zero_point) = self.emit, node.inputs, node.outputs
        spell = self._scale_in_one_node if self._keeps_integers else self._scale_in_basic_nodes
        scale, zero_point = spell(x)
        emit.copy(scale, y_scale)
        self._define(y_zero_point, zero_point)
        codes = emit("Add", emit("Round", emit("Div", x, scale)), zero_point)
        self._saturate(codes, y)

    def _scale_in_one_node(self, x: str) -> tuple[str, str]:
        _require(self._dtype(x) == _FLOAT32)
        pair = self.emit.node(INTERNAL, "DynamicScale", [x], {}, "DynamicQuantizeLinear")
        scale, zero_point = (self.emit("Gather", pair, np.array(n, np.int64)) for n in (0, 1))
        return scale, zero_point

    def _scale_in_basic_nodes(self, x: str) -> tuple[str, str]:
        emit, low, high = self.emit, x, x
        for axis in reversed(range(self._rank(x))):  # One axis at a time is what fuses.
            low, high = emit("ReduceMin", low, axes=[axis]), emit("ReduceMax", high, axes=[axis])
        scalar = np.empty(0, np.int64)
        low = emit("Min", emit("Reshape", low, scalar), 0)
        span = emit("Sub", emit("Max", emit("Reshape", high, scalar), 0), low)
        scale = emit("Where", emit("LessOrEqual", span, 0), 1, emit("Div", span, _SPAN))
        steps = emit("Round", emit("Div", emit("Sub", 0, low), scale))
        return scale, emit("Clip", steps, 0, _SPAN)

    def integer_product(self, node: Node) -> None:
        a, b, a_zero_point, b_zero_point = (*node.inputs, "", "")[:4]
        sums, is_float = self._sums(node, (a, b), (a_zero_point, b_zero_point), None)
        if is_float:
            self._define(node.outputs[0], sums)
        else:
            self.emit.copy(sums, node.outputs[0])

    def linear_product(self, node: Node) -> None:
        a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, bias = (*node.inputs, "")[:9]
        factors = rescaling(
            self._scalar(a_scale), self._of_outputs(node, b, b_scale), self._scalar(y_scale)
        )
        offset = self._scalar(y_zero).astype(_FLOAT32)
        self._limits(node.outputs[0])
        addend = self._of_outputs(node, b, bias, broadcasts=False) if bias else None
        sums, is_float = self._sums(node, (a, b), (a_zero, b_zero), addend)
        sums = sums if is_float else self.emit("Cast", sums, to=code_of(_FLOAT32))
        self._requantize(self.emit("Mul", sums, factors), offset, node.outputs[0])

    def follow(self, node: Node) -> None:
        """Let other operators read a twin, so that its integer need not be made."""
        _require(bool(node.inputs) and node.inputs[0] in self.twins and len(node.outputs) == 1)
        twin, output = self.twins[node.inputs[0]], node.outputs[0]
        if node.op_type == "Shape" or (node.op_type == "Cast" and self._dtype(output) == _FLOAT32):
            node.inputs = [twin]
            self.emit.nodes.append(node)
            return
        _require(node.op_type in _MOVES_VALUES and self.graph.type_of(output).dtype is not None)
        node.inputs[0], node.outputs = twin, [self.graph.fresh_name(output)]
        self.emit.nodes.append(node)
        self._define(output, node.outputs[0])

    def _sums(
        self,
        node: Node,
        operands: tuple[str, str],
        zero_points: tuple[str, str],
        bias: Array | None,
    ) -> tuple[str, bool]:
        """The exact product of the centred operands, and whether it is float32 or else int32."""
        emit, is_conv = self.emit, "Conv" in node.op_type
        _require(all(self._dtype(name) in (np.int8, np.uint8) for name in operands))
        kind, inputs = "ConvInteger" if is_conv else "MatMulInteger", [*operands, *zero_points]
        if self._keeps_integers and suits_integers(kind, inputs, node.attributes, self.graph):
            _require(node.op_type != kind)  # It is as it should be.
            sums = emit(kind, *inputs, **node.attributes)
            return (sums if bias is None else emit("Add", sums, bias)), False
        fixed = 1 if is_conv or operands[0] not in self.graph.constants else 0
        x = self._minus(operands[1 - fixed], self._single(zero_points[1 - fixed]))
        if operands[fixed] in self.graph.constants:
            weight, reach = self._centered_weight(node, fixed, operands[fixed], zero_points[fixed])
            _require((_RADIX + 1) * reach <= _EXACT)
            other = emit.weight(operands[fixed], weight)
        else:
            depth = (self.graph.type_of(operands[0]).shape or (None,))[-1]
            reach = _SPAN * depth if isinstance(depth, int) and not is_conv else _EXACT
            _require((_RADIX + 1) * reach <= _EXACT)
            other = self._minus(operands[1], self._single(zero_points[1]))

        def multiply(part: str, *addend: Array) -> str:
            pair = (part, other) if fixed else (other, part)
            return emit("Conv" if is_conv else "MatMul", *pair, *addend, **node.attributes)

        if bias is None and _SPAN * reach <= _EXACT:
            return multiply(x), True
        if bias is not None and _SPAN * reach + np.abs(bias.astype(float)).max() <= _EXACT:
            return multiply(x, bias.astype(_FLOAT32).reshape(-1)), True
        high = emit("Round", emit("Div", x, _RADIX))
        low = emit("Sub", x, emit("Mul", high, _RADIX))
        high, low = (emit("Cast", multiply(part), to=code_of(_INT32)) for part in (high, low))
        sums = emit("Add", emit("Mul", high, np.array(_RADIX, _INT32)), low)
        return (sums if bias is None else emit("Add", sums, bias)), False

    def _centered_weight(
        self, node: Node, position: int, name: str, zero_point: str
    ) -> tuple[Constant, float]:
        """The weight, and the largest sum of its terms of one sign that any output has."""
        stored, offset = self.graph.constants[name], None
        _require(stored.ndim >= 2 and stored.size > 0)
        if zero_point and position == 0:
            offset = self._scalar(zero_point)
        elif zero_point:
            offset = self._of_outputs(node, name, zero_point)
        if "Conv" in node.op_type:
            summed = list(range(1, stored.ndim))
            offset = None if offset is None else per_channel(offset, stored.ndim)
        else:
            summed = [stored.ndim - 1 - position]
        weight = centered(stored, offset, _FLOAT32)
        total, magnitude = (
            sum_entries(weight, summed, term)
            if isinstance(weight, SparseTensor)
            else term(weight).sum(tuple(summed), np.float64)
            for term in (np.asarray, np.abs)
        )
        return weight, float((magnitude + np.abs(total)).max()) / 2

    def _requantize(self, steps: str, zero_point: str | Array | None, output: str) -> None:
        codes = self.emit("Round", steps)
        self._saturate(self.emit("Add", codes, 0 if zero_point is None else zero_point), output)

    def _saturate(self, codes: str, output: str) -> None:
        if output:
            twin = self.emit("Clip", codes, *self._limits(output))
            clip = vars(self.emit.nodes.pop())
            self.emit.add(CodesNode(**clip, dtype=self._dtype(output)))
            self._define(output, twin)

    def _define(self, integer: str, twin: str) -> None:
        if integer:
            self.twins[integer] = twin
            self.emit.copy(self.emit("Cast", twin, to=code_of(self._dtype(integer))), integer)

    def _as_float(self, name: str) -> str:
        return self.twins.get(name) or self.emit("Cast", name, to=code_of(_FLOAT32))

    def _minus(self, x: str, zero_point: str | Array | None) -> str:
        twin = self._as_float(x)
        return twin if zero_point is None else self.emit("Sub", twin, zero_point)

    def _single(self, name: str) -> str | Array | None:
        """A parameter with one value for the whole tensor, in float32; it need not be constant."""
        if name in self.graph.constants:
            return self._scalar(name).astype(_FLOAT32)
        _require(not name or self.graph.type_of(name).shape == ())
        return self._as_float(name) if name else None

    def _along_axis(self, node: Node, name: str) -> Any:
        """A per-tensor or per-axis parameter of QuantizeLinear or DequantizeLinear."""
        if name not in self.graph.constants or self.graph.constants[name].size == 1:
            return self._single(name)
        values, rank = self._array(name), self._rank(node.inputs[0])
        axis, shape = node.attributes.get("axis", 1), self.graph.type_of(node.inputs[0]).shape or ()
        _require(not node.attributes.get("block_size") and -rank <= axis < rank)
        _require(values.shape == (shape[axis],))
        return per_channel(values.astype(_FLOAT32), rank - axis % rank)

    def _of_outputs(self, node: Node, weight: str, name: str, broadcasts: bool = True) -> Array:
        """A parameter for each column or channel of a product, to broadcast against its result."""
        values, shape = self._array(name), self.graph.type_of(weight).shape or ()
        is_conv = "Conv" in node.op_type
        fits = len(shape) >= 2 and values.shape == (shape[0 if is_conv else -1],)
        _require(fits or (broadcasts and values.size == 1))
        return per_channel(values, len(shape) - 1) if is_conv else per_column(values)

    def _array(self, name: str) -> Array:
        value = self.graph.constants.get(name)
        if not isinstance(value, np.ndarray):
            raise _UnsuitedError
        return value

    def _scalar(self, name: str) -> Array:
        _require(self._array(name).size == 1)
        return self._array(name).reshape(())

    def _dtype(self, name: str) -> np.dtype[Any]:
        if (dtype := self.graph.type_of(name).dtype) is None:
            raise _UnsuitedError
        return dtype

    def _rank(self, name: str) -> int:
        if (shape := self.graph.type_of(name).shape) is None:
            raise _UnsuitedError
        return len(shape)

    def _limits(self, name: str) -> tuple[int, int]:
        """The range of an integer type of at most 16 bits."""
        dtype = self._dtype(name)
        _require("int" in dtype.name and dtype.itemsize <= 2)
        return integer_range(dtype)
