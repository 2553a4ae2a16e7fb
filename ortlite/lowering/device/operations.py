"""What a device does for a node. Most nodes are fused ones; the rest, fusion has left alone."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortlite.framework.element_types import HALF_FLOATS
from ortlite.framework.status import invalid_argument
from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.device import convolution, formulas, layout
from ortlite.kernels.device.attention import attend
from ortlite.kernels.device.columns import SPACE
from ortlite.kernels.device.elementwise import Epilogue, Formula, evaluate, evaluate_along
from ortlite.kernels.device.products import matmul
from ortlite.kernels.device.script import Script
from ortlite.kernels.device.sparse_matrix import SparseMatrix
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.common import normalize_axis
from ortlite.kernels.onnx_convolution import check_bias, lower_conv
from ortlite.kernels.windows import UNCOUNTED_OVERHANG_OPSET, onnx_axes, pooling_axes
from ortlite.lowering.device.views import PARTIAL_VIEWS, WHOLE_VIEWS, views_of
from ortlite.lowering.device.weights import Weights
from ortlite.optimizer.fuse import translation
from ortlite.optimizer.rewriting import is_dense, is_float32
from ortlite.plan.expression import Expression, Term
from ortlite.plan.pending import items_of
from ortlite.plan.views import View

_PRODUCTS, _POOLS = ("MatMul", "Gemm"), ("MaxPool", "AveragePool")
_GLOBAL = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_REDUCERS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
_SOFTMAXES, _NORMS = ("Softmax", "LogSoftmax"), ("LayerNormalization", "RMSNormalization")
_FUNCTIONS = {name for name in (*formulas.FORMULAS, *formulas.FOLDS) if name[0].isupper()}

OPERATORS = frozenset(
    {*_PRODUCTS, "Conv", *_POOLS, *_GLOBAL, "InstanceNormalization", "Concat", *_FUNCTIONS}
    | {*WHOLE_VIEWS, *PARTIAL_VIEWS, *translation.OPERATORS}
)

_OLDEST_OPSET = 7  # before it, broadcasting had other rules
# OpenCL promises 1,024 bytes of arguments, and a kernel's own take up to 450.
_MOST_FORMULA_BYTES, _OPERAND_BYTES = 560, 52
_MOST_OPERANDS = _MOST_FORMULA_BYTES // _OPERAND_BYTES - 1


class Cost(enum.Enum):
    """When a node goes to the device. All but the last also go if only the device reads them."""

    HEAVY = enum.auto()  # always
    LIGHT = enum.auto()  # if an operand is computed there, or is a graph input
    SLIGHT = enum.auto()  # if an operand is computed there
    PARTIAL = enum.auto()  # likewise


# Takes the script, the weights, and a value for each name in `data` and then in `parameters`.
Bind = Callable[[Script, Weights, Sequence[Any]], View | list[View]]


@dataclass(frozen=True)
class Operation:
    """`data` is read on the device, and `parameters` on the host."""

    cost: Cost
    bind: Bind
    data: list[str]
    parameters: list[str] = field(default_factory=list)
    is_view: bool = False


class _UnsuitedError(Exception):
    """The node stays on the CPU."""


def head_of(node: Node) -> Node:
    return node.head if isinstance(node, FusedNode) else node


def is_lookup(node: Node) -> bool:
    return isinstance(node, FusedNode) and node.work is Work.LOOKUP


def find_operation(node: Node, graph: Graph) -> Operation | None:
    """None for any node, fused work, element type or formula that a device does not know."""
    origin = node.origin if isinstance(node, FusedNode) else [node]
    if any(each.domain or each.op_type not in OPERATORS for each in origin):
        return None
    try:
        return _fused(node, graph) if isinstance(node, FusedNode) else _lone(node, graph)
    except _UnsuitedError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _UnsuitedError


def _formula(expression: Expression | None, operands: Sequence[str]) -> Formula:
    _require(expression is None or formulas.knows(expression))
    formula = Formula() if expression is None else Formula(expression)
    code = formula.code
    _require(code.operands == len(operands))
    _require(code.operands * _OPERAND_BYTES + 4 * len(code.numbers) <= _MOST_FORMULA_BYTES)
    return formula


def _fused(node: FusedNode, graph: Graph) -> Operation:
    head, inputs = node.head, node.inputs
    if node.work is Work.CONVERSION:
        source, result = (np.dtype(graph.type_of(n).dtype) for n in (*inputs, *node.outputs))
        _require(head.op_type == "Cast" and (source, result) in layout.CONVERSIONS)
        return Operation(
            Cost.SLIGHT, lambda script, _, x: layout.copied(script, x[0], result), inputs
        )
    _require(is_float32(node.outputs, graph))
    narrow = {n for n in inputs if n in graph.constants and graph.constants[n].dtype in HALF_FLOATS}
    floats = inputs[:1] if node.work is Work.LOOKUP else inputs
    _require(is_float32(set(floats) - narrow, graph))
    match node.work:
        case Work.LOOKUP if len(inputs) == 2 and node.epilogue is None:
            return Operation(Cost.SLIGHT, lambda script, _, x: layout.look_up(script, *x), inputs)
        case Work.ELEMENTWISE if node.expression is not None:
            return _elementwise(node.expression, inputs)
        case Work.PRODUCT if head.op_type in _PRODUCTS:
            return _product(head, inputs, node.epilogue)
        case Work.CONVOLUTION if head.op_type == "Conv":
            return _convolution(head, inputs, node.epilogue, graph)
        case Work.WINDOW if head.op_type in _POOLS:
            return _pooling(head, inputs, node.epilogue)
        case Work.PLANES if node.epilogue is None:
            is_norm = head.op_type == "InstanceNormalization"
            return _normalization(head, inputs) if is_norm else _reduction(head, is_planar=True)
        case Work.ATTENTION if head.op_type == "MatMul":
            return _attention(inputs, node.epilogue, node.expression)
    raise _UnsuitedError


def _lone(node: Node, graph: Graph) -> Operation:
    op_type, names = node.op_type, [name for name in node.inputs if name]
    _require(node.version >= _OLDEST_OPSET and node.inputs and node.inputs[0] and node.outputs)
    _require(op_type != "Cast" and is_float32([node.inputs[0], node.outputs[0]], graph))
    _require(all(graph.type_of(name).is_tensor for name in names))
    prepared = prepare(node)  # which refuses attributes that do not fit
    if op_type in _PRODUCTS:
        _require(len(names) == 2 and is_float32(names, graph))
        _require(node.attributes.keys() <= {"transA", "transB"})
        return _product(node, names, None)
    _require(op_type == "Split" or not any(node.outputs[1:]))
    if op_type == "Conv":
        _require(is_float32(names, graph))
        return _convolution(node, names, _BIAS if names[2:] else None, graph, has_bias=True)
    _require(all(is_dense(name, graph) for name in names))
    if op_type in WHOLE_VIEWS + PARTIAL_VIEWS:
        _require(op_type != "Gather" or graph.type_of(names[1]).shape == ())
        _require(all(node.outputs))
        return Operation(
            Cost.SLIGHT if op_type in WHOLE_VIEWS else Cost.PARTIAL,
            lambda script, _, given: views_of(prepared, script, given[0], given[1:]),
            names[:1],
            node.inputs[1:],
            is_view=True,
        )
    if op_type in _REDUCERS or op_type in _GLOBAL:
        return _reduction(node, is_planar=op_type in _GLOBAL)
    is_long = op_type in formulas.FOLDS and len(names) > _MOST_OPERANDS
    if is_long and is_float32(names, graph):
        return _fold(op_type, names)
    if op_type in translation.OPERATORS and not translation.why_inexpressible(node, graph):
        return _elementwise(*translation.translate([node], graph))
    _require(is_float32(names, graph))
    if op_type == "Concat":
        axis = node.attributes["axis"]
        return Operation(
            Cost.SLIGHT, lambda script, _, x: layout.concatenate(script, x, axis), names
        )
    if op_type in _POOLS:
        return _pooling(node, names, None)
    if op_type in (*_SOFTMAXES, *_NORMS, "InstanceNormalization"):
        return _normalization(node, names)
    _require(op_type in _FUNCTIONS)
    return _elementwise(_function(op_type, len(names), **node.attributes), names)


def _expression(*terms: Term, axis: int | None = None) -> Expression:
    return Expression(terms, np.zeros(0, np.float32), 0, axis)


def _function(op_type: str, count: int, /, **attributes: Any) -> Expression:
    operands = [Term("operand", number=number) for number in range(count)]
    return _expression(
        *operands, Term(op_type, tuple(range(count)), (*sorted(attributes.items()),))
    )


_BIAS = _function("Add", 2)


def _fold(op_type: str, names: list[str]) -> Operation:
    """A Sum, Max or Min of more operands than a kernel takes."""
    pair = Formula(_function(op_type, 2))

    def bind(script: Script, _: Weights, given: Sequence[View]) -> View:
        return functools.reduce(lambda *two: evaluate(script, pair, two), given)

    return Operation(Cost.LIGHT, bind, names)


def _elementwise(expression: Expression, names: list[str]) -> Operation:
    _require(names)
    formula = _formula(expression, names)
    return Operation(Cost.LIGHT, lambda script, _, x: evaluate(script, formula, x), names)


def _product(head: Node, names: list[str], epilogue: Expression | None) -> Operation:
    formula, get = _formula(epilogue, names[1:]), head.attributes.get

    def bind(script: Script, _: Weights, given: Sequence[Any]) -> View:
        a, b, *others = given
        if head.op_type == "Gemm":
            if len(b.shape) != 2:
                raise invalid_argument("B must be a matrix")
            if not a.shape or (len(a.shape) != 2 and head.version < 29):
                raise invalid_argument("A must be a matrix")
            # A sparse operand was turned as it was packed.
            if get("transA") and isinstance(a, View) and a.ndim > 1:
                a = a.matrix_transpose()
            if get("transB") and isinstance(b, View):
                b = b.matrix_transpose()
        return matmul(script, a, b, Epilogue(formula, others))

    return Operation(Cost.HEAVY, bind, names)


def _attention(
    names: list[str], epilogue: Expression | None, expression: Expression | None
) -> Operation:
    scaling, rows = _formula(epilogue, names[1:-1]), _formula(expression, names[:1])
    _require(rows.reduces)

    def bind(script: Script, _: Weights, given: Sequence[Any]) -> View:
        q, k, *others, v = given
        return attend(script, q, k, v, Epilogue(scaling, others), rows)

    return Operation(Cost.HEAVY, bind, names)


def _convolution(
    head: Node,
    names: list[str],
    epilogue: Expression | None,
    graph: Graph,
    *,
    has_bias: bool = False,
) -> Operation:
    """If it `has_bias`, that is the node's own vector."""
    formula = _formula(epilogue, names[1:])
    _require(all(len(graph.type_of(name).shape or ()) <= 2 + SPACE for name in names[:2]))

    def bind(script: Script, weights: Weights, given: Sequence[Any]) -> View:
        x, weight, *others = given
        filters = tuple(map(int, weight.shape))  # Those of a fed weight may be variables.
        counts = lower_conv(x.shape, filters, **head.attributes)
        if has_bias and others:
            check_bias(others[0].shape, counts.output_channels)
            others = [layout.reshape(script, others[0], others[0].shape + (1,) * (x.ndim - 2))]
        is_pointwise = all(a.filter == 1 and a.padded == a.input for a in counts.axes)
        taps = None
        if not is_pointwise or isinstance(weight, SparseMatrix):
            taps = weights.taps(filters[1:], tuple(axis.dilation for axis in counts.axes))
        return convolution.convolve(script, counts, x, weight, taps, Epilogue(formula, others))

    return Operation(Cost.HEAVY, bind, names)


def _pooling(head: Node, names: list[str], epilogue: Expression | None) -> Operation:
    formula, get = _formula(epilogue, names), head.attributes.get
    _require(len(get("kernel_shape", ())) <= SPACE)
    window = get("kernel_shape", ()), get("strides"), get("dilations"), get("pads")
    counts_overhang = head.version < UNCOUNTED_OVERHANG_OPSET and not get("ceil_mode")

    def bind(script: Script, _: Weights, given: Sequence[Any]) -> View:
        x, *others = given
        stated = onnx_axes(x.shape[2:], *window, get("auto_pad", "NOTSET"))
        axes = pooling_axes(stated, get("ceil_mode", 0))
        counted = None
        if head.op_type == "AveragePool" and get("count_include_pad"):
            padded = axes if counts_overhang else stated
            counted = [(-axis.pad_start, axis.input + axis.pad_end) for axis in padded]
        elif head.op_type == "AveragePool":
            counted = [(0, axis.input) for axis in axes]
        return convolution.pool(script, x, axes, counted, Epilogue(formula, others))

    return Operation(Cost.LIGHT, bind, names)


def _planes(x: View) -> range:
    if x.ndim < 3:
        raise invalid_argument("the input needs a batch, a channel and a spatial dimension")
    return range(2, x.ndim)


def _reduction(node: Node, *, is_planar: bool) -> Operation:
    reduction = Term(_GLOBAL.get(node.op_type, node.op_type), (0,))
    formula, get = Formula(_expression(Term("operand"), reduction, axis=-1)), node.attributes.get

    def bind(script: Script, _: Weights, given: Sequence[Any]) -> View:
        x, listed, *_others = *given, None
        named = _planes(x) if is_planar else get("axes", ()) if listed is None else items_of(listed)
        axes = sorted({normalize_axis(int(axis), x.ndim) for axis in named})
        if not axes and not get("noop_with_empty_axes"):
            axes = list(range(x.ndim))
        y = evaluate_along(script, formula, [x], axes)
        return y if get("keepdims", 1) else y.transpose([n for n in range(x.ndim) if n not in axes])

    return Operation(Cost.LIGHT, bind, node.inputs[:1], [] if is_planar else node.inputs[1:])


def _normalization(node: Node, names: list[str]) -> Operation:
    """One that works along several axes, or along one that is not known at load."""
    is_planar = node.op_type == "InstanceNormalization"
    flattens = node.op_type not in _SOFTMAXES or node.version < 13
    stated = node.attributes.get("axis", 1 if flattens and node.op_type in _SOFTMAXES else -1)
    op_type = "LayerNormalization" if is_planar else node.op_type
    twin = Node(op_type, list("xwb"[: len(names)]), ["y"], node.attributes | {"axis": -1})
    formula = Formula(translation.translate([twin], Graph([twin], twin.inputs, twin.outputs))[0])

    def bind(script: Script, _: Weights, given: Sequence[Any]) -> View:
        x, *others = given
        if is_planar:
            axes = _planes(x)
            for other in others:
                check_bias(other.shape, x.shape[1])
            others = [layout.reshape(script, n, n.shape + (1,) * len(axes)) for n in others]
        else:
            first = normalize_axis(stated, x.ndim)
            axes = range(first, x.ndim if flattens else first + 1)
        return evaluate_along(script, formula, [x, *others], axes)

    return Operation(Cost.LIGHT, bind, names)
