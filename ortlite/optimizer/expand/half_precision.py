"""Computes float16 and bfloat16 nodes in float32, between Casts.

As in ONNX Runtime, a value is not rounded on its way from one such node to the next. It is rounded
where it leaves the graph, where a node needs its own type, and at each of the model's own Casts.
"""

from __future__ import annotations

import copy

import numpy as np

from ortlite.framework.element_types import HALF_FLOATS
from ortlite.framework.status import Error
from ortlite.graph.facts import Facts
from ortlite.graph.inference import infer_node
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.registry import find_kernel
from ortlite.optimizer.rewriting import cast, is_dense, is_half
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS
from ortlite.optimizer.simplify.cleanup import clean_up
from ortlite.plan.views import FLOAT32

# These do no arithmetic, so they take whichever type is at hand. The first keep every element.
_REARRANGE = (
    "Concat",
    "Expand",
    "Flatten",
    "Reshape",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_SELECT = ("Compress", "Gather", "GatherElements", "GatherND", "Identity", "Slice", *SHAPE_READERS)
# What these give depends on the type itself.
_TYPED = ("BitCast", "CastLike", "DequantizeLinear", "IsInf", "QuantizeLinear", "Range")
_CLIP_INPUTS_OPSET = 11
_DOMAINS = ("", "com.microsoft")


def compute_in_float32(graph: Graph) -> None:
    dtypes = {each.dtype for each in graph.types.values()}
    dtypes.update(constant.dtype for constant in graph.constants.values())
    if dtypes.isdisjoint(HALF_FLOATS):
        return
    clean_up(graph)  # so that a weight is transposed or masked while it is narrow
    able = {node for node in graph.nodes if _takes_float32(node, graph)}
    wanted: set[str] = set()  # by arithmetic, as they are or rearranged
    for node in reversed(graph.nodes):
        if node in able and _seeks_float32(node, wanted):
            wanted.update(node.inputs)
    widener = _Widener(graph)
    for node in graph.nodes:
        if node.op_type == "Cast" and not node.domain:
            widener.add_cast(node, is_wanted=node.outputs[0] in wanted)
        elif node in able and (_seeks_float32(node, wanted) or widener.has_computed(node.inputs)):
            widener.add_widened(node)
        else:
            widener.nodes.append(node)
    graph.nodes = widener.nodes


def _seeks_float32(node: Node, wanted: set[str]) -> bool:
    if node.op_type in _REARRANGE:
        return not wanted.isdisjoint(node.outputs)
    return node.op_type not in ("Cast", *_SELECT)


def _takes_float32(node: Node, graph: Graph) -> bool:
    """Whether it has 16-bit inputs, and with float32 for them would give float32 for its own."""
    inputs = [name for name in node.inputs if name]
    if not any(is_half(name, graph) for name in inputs) or any(node.subgraphs()):
        return False
    if node.domain not in _DOMAINS or node.op_type in _TYPED or node.is_random:
        return False
    if any(graph.type_of(name).dtype is None for name in node.outputs if name):
        return False
    if not find_kernel(node) or not all(n in graph.constants or is_dense(n, graph) for n in inputs):
        return False
    try:
        results = infer_node(node, {name: _as_float32(name, graph) for name in inputs})
    except Error:
        return False
    return all(
        result.type.is_tensor and result.type.dtype == _as_float32(name, graph).type.dtype
        for name, result in zip(node.outputs, results, strict=True)
        if name
    )


def _as_float32(name: str, graph: Graph) -> Facts:
    described = graph.type_of(name)
    dtype = FLOAT32 if is_half(name, graph) else described.dtype
    return Facts.of_type(described._replace(dtype=dtype))


class _Widener:
    """Every value keeps its name and type. The Casts that nothing reads go at the next clean-up."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self._graph = graph
        self._wide: dict[str, str] = {}
        self._computed: set[str] = set()  # those whose float32 form comes first

    def has_computed(self, names: list[str]) -> bool:
        return not self._computed.isdisjoint(names)

    def add_widened(self, node: Node) -> None:
        graph, wide = self._graph, copy.copy(node)
        wide.inputs = [self._read(name) if is_half(name, graph) else name for name in node.inputs]
        if node.op_type == "Clip" and node.version >= _CLIP_INPUTS_OPSET:
            wide.inputs = self._with_limits(wide.inputs, node.inputs[0])
        narrow = [name for name in node.outputs if is_half(name, graph)]
        self._wide.update({name: self._new_value(name) for name in narrow})
        self._computed.update(narrow)
        wide.outputs = [self._wide.get(name, name) for name in node.outputs]
        self.nodes += [wide, *(cast(self._wide[name], name, graph) for name in narrow)]

    def add_cast(self, node: Node, *, is_wanted: bool) -> None:
        graph, source, result = self._graph, node.inputs[0], node.outputs[0]
        dtype = graph.type_of(source).dtype
        if source in self._computed and graph.type_of(result).dtype != object:
            node.inputs = [self._wide[source]]
        elif is_wanted and is_half(result, graph) and dtype is not None and dtype.kind in "bi":
            node.inputs = [self._new_value(source)]  # as a mask is read in a float32 model
            self.nodes.append(cast(source, node.inputs[0], graph))
            if dtype == np.bool_:
                self._wide[result] = node.inputs[0]
        self.nodes.append(node)

    def _with_limits(self, inputs: list[str], narrow: str) -> list[str]:
        """A bound that a Clip leaves out is the limit of its own type."""
        graph, (x, low, high, *_) = self._graph, (*inputs, "", "")
        infinity = np.array(np.inf, graph.type_of(narrow).dtype)
        largest = float(np.nextafter(infinity, np.zeros_like(infinity)))

        def limit(value: float) -> str:
            graph.constants[name := graph.fresh_name(f"{narrow}/limit")] = np.array(value, FLOAT32)
            return name

        return [x, low or limit(-largest), high or limit(largest)]

    def _read(self, name: str) -> str:
        if name not in self._wide:
            self._wide[name] = self._new_value(name)
            self.nodes.append(cast(name, self._wide[name], self._graph))
        return self._wide[name]

    def _new_value(self, like: str) -> str:
        name = self._graph.fresh_name(f"{like}/float32")
        self._graph.types[name] = self._graph.type_of(like)._replace(dtype=FLOAT32)
        return name
