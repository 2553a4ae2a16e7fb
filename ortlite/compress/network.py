"""A model's graph in the form that compression works on, and the layers that it may change."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ortlite.compress.layers import Layer, Use
from ortlite.compress.views import View, fold_views
from ortlite.framework.arrays import Array
from ortlite.graph.file import Source, read_proto
from ortlite.graph.inference import infer_types
from ortlite.graph.ir import Graph, Node
from ortlite.graph.load import load_model
from ortlite.optimizer.expand.composites import spell_composites
from ortlite.optimizer.expand.spelling import Speller, integers, respell
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.fold_branches import fold_branches
from ortlite.tools.decoder import SWITCH, Decoder
from ortlite.tools.rewriting import without_excluded
from ortlite.tools.stored import product_weights, stored_weights

# New values for some of a network's constants.
Weights: TypeAlias = dict[str, Array]

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_TIED = "it is also used in another way, as a tied embedding is"
MAX_FEATURES = 1 << 14  # The sums of a layer take the square of this, times four bytes.


@dataclass(frozen=True)
class Network:
    """Every product is a MatMul or a Conv, followed by the Add of its bias.

    `ends` are the float outputs, and for others, such as an ArgMax's, the floats that they come
    from. `left` says why a product's weight is not among the layers. The weights of `tied` are
    among those: they must stay as they are, but their products may get a copy.
    """

    graph: Graph
    layers: list[Layer]
    views: dict[str, View]
    ends: list[str]
    left: dict[str, str]
    tied: list[Layer]
    decoder: Decoder | None

    def with_weights(self, weights: Weights) -> Graph:
        return dataclasses.replace(self.graph, constants=self.graph.constants | weights)


def read_network(
    source: Source, exclude: Iterable[str] = (), decoder: Decoder | None = None
) -> Network:
    """Of a decoder, this is the part that gives a prompt's logits."""
    graph = load_model(source).graph
    proto, _ = read_proto(source, detach=True)
    products, stored = product_weights(proto), stored_weights(proto)
    allowed = without_excluded(stored, products, exclude)
    changeable = {weight.name for weight in allowed if weight.graph is proto.graph}
    changeable -= graph.defaults.keys()
    if decoder:
        changeable -= _unlike_in_branches(graph)
        _keep_prompt(graph, decoder)

    for number, node in enumerate(graph.nodes):
        if node.op_type.startswith(_RANDOM):
            node.attributes.setdefault("seed", float(number))
    spell_composites(graph)
    respell(graph, {("", "Gemm"): _gemm})
    _detach_biases(graph)
    views = fold_views(graph, changeable)
    remove_dead_code(graph)
    infer_types(graph)
    layers, left = _find_layers(graph, views)
    tied = [layer for layer in layers if left.get(layer.view.stored) == _TIED]
    layers = [layer for layer in layers if layer not in tied]

    found = {layer.view.stored for layer in layers}
    for weight in stored:
        if weight.name in products and weight.name not in found and len(weight.tensor.dims) > 1:
            reason = "no float32 MatMul, Gemm or Conv of the main graph takes it as a matrix"
            if weight not in allowed:
                reason = "it is excluded"
            elif weight.name in graph.defaults:
                reason = "it is also a graph input, which a feed may override"
            left.setdefault(weight.name, reason)
    return Network(graph, layers, views, _float_ends(graph, layers), left, tied, decoder)


def downstream(graph: Graph, names: Iterable[str]) -> set[str]:
    """Those values, and all whose elements depend on them. A shape does not."""
    reached = set(names)
    for node in graph.nodes:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(node.reads()):
            reached.update(filter(None, node.outputs))
    return reached


def _unlike_in_branches(graph: Graph) -> set[str]:
    """A merged decoder is fitted on one branch, which is right only for what both read alike."""
    names: set[str] = set()
    for node in graph.nodes:
        if node.op_type == "If" and node.inputs == [SWITCH]:
            first, second = (_value_reads(branch) for branch in node.subgraphs())
            names.update(first - second, second - first)
    return names


def _value_reads(graph: Graph) -> Counter[str]:
    readers = (node for node in graph.nodes if node.op_type != "Shape")
    return Counter(name for node in readers for name in node.reads())


def _keep_prompt(graph: Graph, decoder: Decoder) -> None:
    graph.output_types = [graph.output_types[graph.outputs.index(decoder.logits)]]
    graph.outputs = [decoder.logits]
    if SWITCH in decoder.inputs:
        graph.inputs.remove(SWITCH)
        graph.constants[SWITCH] = np.array([False])
        fold_branches(graph)
    remove_dead_code(graph)


def _gemm(
    emit: Speller,
    a: str,
    b: str,
    c: str = "",
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    **flags: int,
) -> str:
    emit.require_float32(a, b, c)
    a, b = (
        emit("Transpose", x) if flags.get(flag) else x for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = emit("MatMul", a, b)
    product = product if alpha == 1 else emit("Mul", product, alpha)
    return emit.sum(product, emit("Mul", c, beta) if c and beta != 1 else c)


def _detach_biases(graph: Graph) -> None:
    emit = Speller(graph)
    for node in graph.nodes:
        is_biased = node.op_type == "Conv" and not node.domain and any(node.inputs[2:])
        if not is_biased or (shape := graph.type_of(node.inputs[1]).shape) is None:
            emit.add(node)
            continue
        emit.stem = node.name
        product = emit("Conv", *node.inputs[:2], **node.attributes)
        bias = emit("Reshape", node.inputs[2], integers(-1, *[1] * (len(shape) - 2)))
        emit.copy(emit("Add", product, bias), node.outputs[0])
    graph.nodes = emit.nodes


def _find_layers(graph: Graph, views: Mapping[str, View]) -> tuple[list[Layer], dict[str, str]]:
    """The layers in running order, and why some stored weights cannot be pruned."""
    products: defaultdict[str, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.nodes:
        if (position := _weight_position(node, graph, views)) is not None:
            products[views[node.inputs[position]].stored].append((node, position))
    reads: Counter[str] = Counter()
    for name, count in graph.read_counts().items():
        if name in views:
            reads[views[name].stored] += count

    shared: list[list[tuple[Node, int]]] = []
    left = {}
    for stored, readers in products.items():
        groups = _same_uses(readers, views)
        if reads[stored] > len(readers) or groups is None:
            left[stored] = _TIED
        shared += groups or []
    order = {node: index for index, node in enumerate(graph.nodes)}
    shared.sort(key=lambda group: order[group[0][0]])

    follow = _Follower(graph, {name for name in views if reads[views[name].stored] == 1})
    layers = []
    for group in shared:
        first, position = group[0]
        name = first.inputs[position]
        for node, _ in group:
            node.inputs[position] = name
        weight = np.asarray(graph.constants[name])
        uses = tuple(Use(node, node.inputs[1 - position]) for node, _ in group)
        layer = Layer(name, weight, views[name], uses)
        if reason := _why_not(layer):
            left.setdefault(layer.view.stored, reason)
        else:
            layers.append(dataclasses.replace(layer, uses=tuple(follow(layer, u) for u in uses)))
    return layers, left


def _weight_position(node: Node, graph: Graph, views: Collection[str]) -> int | None:
    if node.domain or node.op_type not in ("MatMul", "Conv"):
        return None
    for position in (1, 0) if node.op_type == "MatMul" else (1,):
        name = node.inputs[position]
        if name in views and node.inputs[1 - position] not in graph.constants:
            weight = graph.constants[name]
            is_matrix = weight.ndim >= 2 and set(weight.shape[:-2]) <= {1}
            if weight.dtype == np.float32 and weight.size and (is_matrix or node.op_type == "Conv"):
                return position
    return None


def _same_uses(
    readers: list[tuple[Node, int]], views: Mapping[str, View]
) -> list[list[tuple[Node, int]]] | None:
    """The products that read the same elements in the same way. None if two groups overlap."""
    if len(readers) == 1:
        return [readers]
    groups: defaultdict[object, list[tuple[Node, int]]] = defaultdict(list)
    elements = {}
    for node, position in readers:
        positions = views[node.inputs[position]].positions()
        way = node.op_type, position, node.attributes.get("group", 1)
        key = way, positions.shape, positions.tobytes()
        groups[key].append((node, position))
        elements[key] = positions.ravel()
    return list(groups.values()) if np.bincount(np.concat([*elements.values()])).max() < 2 else None


def _why_not(layer: Layer) -> str:
    groups = layer.uses[0].node.attributes.get("group", 1)
    if groups < 1 or len(layer.weight) % groups:
        return "its groups do not divide its channels"
    if groups > 1 and layer.weight.shape[1] == 1:
        return "it is depthwise, and no sparse kernel would win"
    if groups * layer.features**2 > MAX_FEATURES**2:
        return f"it has more than {MAX_FEATURES:,} input features"
    return "" if np.isfinite(layer.weight).all() else "it holds NaN or an infinity"


class _Follower:
    """Finds the bias and the residual that are added to a product."""

    def __init__(self, graph: Graph, private: Collection[str]) -> None:
        self._graph, self._private = graph, private
        self._consumers = graph.consumers()
        # A value may mend a product only if no later product, nor that one, went into it.
        self._latest_product: dict[str, int] = {}
        for index, node in enumerate(graph.nodes):
            before = (self._latest_product.get(name, -1) for name in node.reads())
            latest = index if node.op_type in ("MatMul", "Conv") else max(before, default=-1)
            self._latest_product |= dict.fromkeys(node.outputs, latest)

    def __call__(self, layer: Layer, use: Use) -> Use:
        bias = residual = ""
        value = use.product
        other, total = self._added_to(value)
        if (constant := self._graph.constants.get(other)) is not None:
            groups, results, _ = layer.matrices(layer.weight).shape
            fits = constant.shape[layer.axis :] == (groups * results, *[1] * (-layer.axis - 1))
            if fits and constant.size == groups * results and other in self._private:
                bias = other
            value = total
            other, total = self._added_to(value)
        is_earlier = self._latest_product.get(other, -1) < self._latest_product[use.product]
        if other and other not in self._graph.constants and is_earlier:
            residual, value = other, total
        return Use(use.node, use.input, bias, residual, value)

    def _added_to(self, name: str) -> tuple[str, str]:
        """The other operand and the result of the Add that alone reads `name`, if one does."""
        readers = [node for node in self._consumers[name] if node.op_type != "Shape"]
        if len(readers) != 1 or name in self._graph.outputs or readers[0].domain:
            return "", ""
        (node,) = readers
        if node.op_type == "Identity":
            return self._added_to(node.outputs[0])
        if node.op_type != "Add" or node.inputs[0] == node.inputs[1]:
            return "", ""
        return node.inputs[1 - node.inputs.index(name)], node.outputs[0]


def _float_ends(graph: Graph, layers: list[Layer]) -> list[str]:
    affected = downstream(graph, (layer.name for layer in layers))
    producers = graph.producers()
    ends, names = [], list(graph.outputs)
    for name in names:
        declared = graph.type_of(name)
        if name not in affected or name not in producers:
            continue
        if declared.kind == "tensor" and declared.dtype == np.float32:
            ends.append(name)
        else:
            names += [each for each in producers[name].reads() if each not in names]
    return ends
