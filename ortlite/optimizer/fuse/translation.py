"""Writes elementwise nodes, and reductions along one axis, as one Expression."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.broadcasting import broadcasts_one_way
from ortlite.optimizer.rewriting import is_half
from ortlite.plan.expression import FUNCTIONS, POWERS, REDUCTIONS, Expression, Extent, Term

_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_REDUCERS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")
_STEPS = ("Floor", "Ceil", "Round", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_FIRST_OPSET = 7  # before it, broadcasting was an attribute
_CLIP_INPUTS_OPSET = 11  # before it, the bounds were attributes
_LARGEST = float(np.finfo(np.float32).max)
_SOFTMAXES = ("Softmax", "LogSoftmax")

OPERATORS = frozenset(
    [name for name in FUNCTIONS if name[0].isupper()]
    + ["Cast", "Clip", "Pow", *_NORMALIZATIONS, *_SOFTMAXES, *_REDUCERS]
)


def why_inexpressible(node: Node, graph: Graph) -> str:
    """Empty if `translate` takes the node, which is one of OPERATORS."""
    if node.version < _FIRST_OPSET:
        return f"generated kernels take it from opset {_FIRST_OPSET}"
    if not node.outputs[0] or any(node.outputs[1:]):
        return "generated kernels give only its first output"
    if not _has_fitting_types(node, graph):
        if node.op_type == "Cast":
            return "generated kernels cast masks to float32, and float32 to and from 16 bits"
        return "generated kernels take it for float32 operands, and boolean conditions"
    if node.op_type == "Pow" and _exponent(node, graph) not in POWERS:
        return f"generated kernels take the constant exponents {', '.join(map(str, POWERS))}"
    if node.op_type == "Clip":
        bounds = ((), (1,)) if graph.type_of(node.inputs[0]).shape else ((),)  # It keeps its rank.
        if any(graph.type_of(name).shape not in bounds for name in node.inputs[1:] if name):
            return "its bounds are not known to be scalars"
    if reduces(node) and reduced_axis(node, graph) is None:
        return "generated kernels reduce along one axis, which is known at load and is kept"
    if node.op_type in FUNCTIONS and node.attributes.keys() - FUNCTIONS[node.op_type]:
        return "generated kernels do not take its attributes"
    return ""


def _has_fitting_types(node: Node, graph: Graph) -> bool:
    *inputs, result = (graph.type_of(name).dtype for name in [*data_inputs(node), node.outputs[0]])
    if result not in (np.float32, np.bool_) or not inputs:
        return False
    if node.op_type == "Cast":
        return inputs[0] in (np.float32, np.bool_) and inputs[0] != result
    logical = {"Where": 1, "Not": 1, "And": 2, "Or": 2}.get(node.op_type, 0)
    return inputs == [np.bool_] * logical + [np.float32] * (len(inputs) - logical)


def data_inputs(node: Node) -> list[str]:
    """The inputs that are computed with, as opposed to an exponent or a list of axes."""
    first_only = node.op_type == "Pow" or node.op_type in _REDUCERS
    return [name for name in node.inputs[: 1 if first_only else None] if name]


def reduces(node: Node) -> bool:
    return node.op_type in (*_NORMALIZATIONS, *_SOFTMAXES, *_REDUCERS)


def reduced_axis(node: Node, graph: Graph) -> int | None:
    """The one axis that a reducing node works along, from the end; None if there is no such."""
    attributes, shape = node.attributes, graph.type_of(node.inputs[0]).shape
    flattens = node.op_type in _NORMALIZATIONS or (node.op_type in _SOFTMAXES and node.version < 13)
    if node.op_type in _REDUCERS:
        listed = graph.constants.get(node.inputs[-1]) if node.inputs[1:] else attributes.get("axes")
        if not isinstance(listed, list | np.ndarray) or np.shape(listed) != (1,):
            return None
        axis = int(listed[0]) if attributes.get("keepdims", 1) else None
    else:
        axis = attributes.get("axis", 1 if flattens and node.op_type in _SOFTMAXES else -1)
    if axis == -1 and shape is None:  # Of any rank, it is the last.
        return -1
    if axis is None or shape is None or not -len(shape) <= axis < len(shape):
        return None
    axis = axis % len(shape) - len(shape)
    return None if flattens and axis != -1 else int(axis)


def translate(
    nodes: Sequence[Node], graph: Graph, first: str | None = None, *, smooth: bool = False
) -> tuple[Expression, list[str]]:
    """The expression for the last node's output, and the names of its operands, `first` first.

    A boolean operand is to be given as 0 and 1. If the result is only used in a `smooth` way, such
    as by a Softmax, a division by a constant may be a product with the reciprocal.
    """
    writer = _Writer(graph, smooth, has_steps=any(node.op_type in _STEPS for node in nodes))
    if first is not None:
        writer.value(first)
    for node in nodes:
        result = writer.terms_by_name[node.outputs[0]] = writer.node(node)
    axes = (reduced_axis(node, graph) for node in nodes if reduces(node))
    literals = np.array(writer.literals, np.float32)
    expression = Expression(
        tuple(writer.terms[: result + 1]),
        literals,
        writer.rank,
        next(axes, None),
        tuple(writer.bounds),
    )
    return expression, writer.operands


class _Writer:
    def __init__(self, graph: Graph, smooth: bool, *, has_steps: bool) -> None:
        self.graph, self.smooth, self.has_steps = graph, smooth, has_steps
        self.terms: list[Term] = []
        self.terms_by_name: dict[str, int] = {}
        self.operands: list[str] = []
        self.literals: list[float] = []
        self.rank = 0
        self.extents: list[Extent] = []  # one for each term
        self.bounds: list[tuple[Extent, Extent]] = []

    def add(self, name: str, *arguments: int, number: int = 0, **attributes: Any) -> int:
        self.terms.append(Term(name, arguments, tuple(sorted(attributes.items())), number))
        sources = [self.extents[argument] for argument in arguments]
        whole = frozenset([number] if name == "operand" else ())
        whole = whole.union(*(source.operands for source in sources))
        reduced = frozenset[int]().union(*(source.reduced for source in sources))
        if name in REDUCTIONS:
            whole, reduced = frozenset(), reduced | whole
        self.extents.append(Extent(whole, reduced, max((s.rank for s in sources), default=0)))
        return len(self.terms) - 1

    def literal(self, value: float) -> int:
        self.literals.append(value)
        return self.add("literal", number=len(self.literals) - 1)

    def value(self, name: str) -> int:
        if name not in self.terms_by_name:
            constant = self.graph.constants.get(name)
            if isinstance(constant, np.ndarray) and constant.size == 1:
                term, self.rank = self.literal(constant.item()), max(self.rank, constant.ndim)
                self.extents[term] = Extent(rank=constant.ndim)
            else:
                term = self.add("operand", number=len(self.operands))
                self.operands.append(name)
            is_boolean = self.graph.type_of(name).dtype == np.bool_
            self.terms_by_name[name] = self.add("is_nonzero", term) if is_boolean else term
        return self.terms_by_name[name]

    def scaled_down(self, dividend: int, divisor: int) -> int:
        """A quotient as a product with the reciprocal, which loops can often work out once."""
        return self.add("product", dividend, self.add("Reciprocal", divisor))

    def relaxed(self, term: int) -> int:
        """A division by a literal is `scaled_down`, unless the reciprocal would overflow."""
        name, arguments, _, _ = self.terms[term]
        if name != "Div" or (divisor := self.terms[arguments[1]]).name != "literal":
            return term
        is_ordinary = 1 / _LARGEST < abs(self.literals[divisor.number]) < _LARGEST
        return self.scaled_down(*arguments) if is_ordinary else term

    def is_deviation(self, term: int) -> bool:
        """Whether it is the root of a sum, as in a normalization. That is inexact anyway."""
        follows_reduction = any(earlier.name in REDUCTIONS for earlier in self.terms[:term])
        return self.terms[term].name == "Sqrt" and follows_reduction

    def node(self, node: Node) -> int:
        x, *others = map(self.value, data_inputs(node))
        if broadcasts_one_way(node):
            self.bounds += [(self.extents[other], self.extents[x]) for other in others]
        match node.op_type:
            case "Cast" if self.graph.type_of(node.outputs[0]).dtype == np.bool_:
                return self.add("is_nonzero", x)
            case "Cast" if is_half(node.outputs[0], self.graph):
                return self.add("rounded", x, to=self.graph.type_of(node.outputs[0]).dtype)
            case "Cast" if is_half(node.inputs[0], self.graph):
                return x
            case "Cast":
                return self.add("to_float", x, self.literal(1.0))
            case "Clip":
                return self._clip(node, x)
            case "Pow":
                return self.add("power", x, exponent=_exponent(node, self.graph))
            case "Div" if not self.has_steps and self.is_deviation(*others):
                return self.scaled_down(x, *others)
            case "Div" if not self.has_steps and self.smooth:
                return self.relaxed(self.add("Div", x, *others))
            case "Erf" | "Tanh" | "Sigmoid":
                return self.add(node.op_type, self.relaxed(x))
            case "Softmax":
                weight = self.add("Exp", self.add("Sub", x, self.add("peak", x)))
                return self.scaled_down(weight, self.add("ReduceSum", weight))
            case "LogSoftmax":
                return self._log_softmax(x)
            case "LayerNormalization" | "RMSNormalization":
                return self._normalization(node, x, *others)
            case "ReduceL2":
                return self.add("Sqrt", self.add("ReduceSum", self.add("product", x, x)))
            case name if name in REDUCTIONS:
                return self.add(name, x)
        return self.add(node.op_type, x, *others, **node.attributes)

    def _log_softmax(self, x: int) -> int:
        """The peak's own 1 stays out of the sum, so that a tiny result is not rounded to 0."""
        shifted, one = self.add("Sub", x, self.add("peak", x)), self.literal(1.0)
        is_peak = self.add("Equal", shifted, self.literal(0.0))
        lower = self.add("Exp", self.add("Where", is_peak, self.literal(-np.inf), shifted))
        ties = self.add("Sub", self.add("ReduceSum", self.add("to_float", is_peak, one)), one)
        rest = self.add("Add", self.add("ReduceSum", lower), ties)
        total = self.add("Add", rest, one)
        rounded_off = self.add("Div", self.add("Sub", rest, self.add("Sub", total, one)), total)
        return self.add("Sub", shifted, self.add("Add", self.add("Log", total), rounded_off))

    def _clip(self, node: Node, x: int) -> int:
        if node.version < _CLIP_INPUTS_OPSET:
            x = self.add("at_least", x, self.literal(node.attributes.get("min", -_LARGEST)))
            return self.add("at_most", x, self.literal(node.attributes.get("max", _LARGEST)))
        _, low, high, *_ = (*node.inputs, "", "")
        x = self.add("at_least", x, self.value(low) if low else self.literal(-_LARGEST))
        return self.add("at_most", x, self.value(high) if high else self.literal(_LARGEST))

    def _normalization(self, node: Node, x: int, scale: int, bias: int | None = None) -> int:
        if node.op_type == "LayerNormalization":
            x = self.add("Sub", x, self.add("ReduceMean", x))
        variance = self.add("ReduceMean", self.add("product", x, x))
        epsilon = self.literal(node.attributes.get("epsilon", 1e-5))
        inverse = self.add("power", self.add("Add", variance, epsilon), exponent=-0.5)
        scaled = self.add("product", self.add("product", x, inverse), scale)
        return scaled if bias is None else self.add("Add", scaled, bias)


def _exponent(node: Node, graph: Graph) -> float | None:
    constant = graph.constants.get(node.inputs[1])
    if not isinstance(constant, np.ndarray) or constant.size != 1 or constant.dtype == object:
        return None
    base_rank = len(graph.type_of(node.inputs[0]).shape or ())
    return float(constant.item()) if constant.ndim <= base_rank else None
