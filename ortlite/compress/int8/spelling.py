"""Rewrites a model file's products in standard ONNX operators on int8.

Both operands are signed and have no zero point. With unsigned activations, ONNX Runtime's sums
saturate on processors that lack VNNI.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortlite.compress.int8.products import Product, attributes_of, find_products, opset_of
from ortlite.compress.int8.rounding import LEAST_SCALE, STEPS, Integers
from ortlite.framework.arrays import Array
from ortlite.tools.model_file import allow_sparse_initializers, graphs, nodes
from ortlite.tools.rewriting import smaller_if_sparse
from ortlite.tools.stored import stored_weights

_AXES_AS_INPUT = 18  # the opset from which ReduceMax takes them so


def spell_in_int8(model: ModelProto, integers: Mapping[str, Integers]) -> None:
    """`integers` is by stored weight. The float weight stays only if something else reads it."""
    allow_sparse_initializers(model)
    products = [each for each in find_products(model) if each.stored in integers]
    speller = _Speller(model)
    replacements = {id(each.node): speller(each, integers[each.stored]) for each in products}
    spare = {*integers, *(move.output[0] for each in products for move in each.moves)}
    for graph in {id(each.graph): each.graph for each in products}.values():
        for index in reversed(range(len(graph.node))):
            if first := replacements.get(id(graph.node[index])):
                graph.node[index].CopyFrom(first.pop())
                for node in reversed(first):
                    graph.node.insert(index, node)
    _remove_unread(model, spare)


class _Speller:
    """Gives a product's new nodes, and adds their constants to the main graph."""

    def __init__(self, model: ModelProto) -> None:
        self._graph, self._opset = model.graph, opset_of(model)
        self._names = {name for node in nodes(model) for name in (node.name, *node.output)}
        self._names |= {info.name for graph in graphs(model) for info in graph.input}
        self._names |= {weight.name for weight in stored_weights(model)}
        self._constants: dict[object, str] = {}
        self._rounded: dict[object, tuple[str, str]] = {}
        self._nodes: list[NodeProto] = []

    def __call__(self, product: Product, integers: Integers) -> list[NodeProto]:
        node, stored, self._nodes = product.node, product.stored, []
        attributes = attributes_of(node)
        stem = node.name or node.output[0]
        codes, scale = self._round(
            product.graph, node.input[0], bool(attributes.get("transA")), integers.damping
        )
        weight = self._constant(f"{stored}_int8", integers.codes)
        scales = integers.scales * np.float32(alpha := attributes.get("alpha", 1))
        y = self._emit(stem, "MatMulInteger", codes, weight)
        y = self._emit(stem, "Mul", self._emit(stem, "Cast", y, to=TensorProto.FLOAT), scale)
        y = self._emit(stem, "Mul", y, self._constant(f"{stored}_scale", scales, alpha))
        if (beta := attributes.get("beta", 1)) and (bias := "".join(node.input[2:])):
            if beta != 1:
                bias = self._emit(stem, "Mul", bias, self._number("beta", beta))
            self._emit(stem, "Add", y, bias)
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes

    def _round(
        self, graph: GraphProto, x: str, transposed: bool, damping: Array | None
    ) -> tuple[str, str]:
        """The codes and the tokens' scales, which serve every product that reads `x`."""
        key = id(graph), x, transposed, id(damping)
        if key not in self._rounded:
            stem = x
            if transposed:
                x = self._emit(stem, "Transpose", x, perm=[1, 0])
            if damping is not None:
                x = self._emit(stem, "Mul", x, self._constant("damping", damping, id(damping)))
            sizes = self._emit(stem, "Abs", x)
            if self._opset < _AXES_AS_INPUT:
                peak = self._emit(stem, "ReduceMax", sizes, axes=[-1], keepdims=1)
            else:
                last = self._constant("last_axis", np.array([-1], np.int64))
                peak = self._emit(stem, "ReduceMax", sizes, last, keepdims=1)
            scale = self._emit(stem, "Div", peak, self._number("steps", STEPS))
            scale = self._emit(stem, "Max", scale, self._number("least_scale", LEAST_SCALE))
            steps = self._emit(stem, "Round", self._emit(stem, "Div", x, scale))
            self._rounded[key] = self._emit(stem, "Cast", steps, to=TensorProto.INT8), scale
        return self._rounded[key]

    def _emit(self, stem: str, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(f"{stem}/{op_type}")
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _number(self, stem: str, value: float) -> str:
        return self._constant(stem, np.array(value, np.float32), value)

    def _constant(self, stem: str, value: Array, variant: object = None) -> str:
        """Each is stored once. `variant` tells those of one stem apart."""
        if (stem, variant) not in self._constants:
            name = self._constants[stem, variant] = self._fresh(stem)
            if value.ndim > 1 and (sparse := smaller_if_sparse(value, narrow=False)) is not None:
                sparse.values.name = name
                self._graph.sparse_initializer.append(sparse)
            else:
                self._graph.initializer.append(numpy_helper.from_array(value, name))
        return self._constants[stem, variant]

    def _fresh(self, stem: str) -> str:
        choices = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(each for each in choices if each not in self._names)
        self._names.add(name)
        return name


def _remove_unread(model: ModelProto, spare: set[str]) -> None:
    """Remove those of the `spare` values that nothing reads any more, and what defines them."""
    while True:
        reads = Counter(name for node in nodes(model) for name in node.input)
        reads.update(info.name for graph in graphs(model) for info in graph.output)
        if not (unread := spare - reads.keys()):
            return
        spare = spare - unread
        for graph in graphs(model):
            lists: list[tuple[Any, list[str]]] = [
                (graph.node, ["".join(node.output[:1]) for node in graph.node]),
                (graph.initializer, [tensor.name for tensor in graph.initializer]),
                (graph.sparse_initializer, [x.values.name for x in graph.sparse_initializer]),
                (graph.value_info, [info.name for info in graph.value_info]),
            ]
            for messages, names in lists:
                for index in reversed(range(len(names))):
                    if names[index] in unread:
                        del messages[index]
