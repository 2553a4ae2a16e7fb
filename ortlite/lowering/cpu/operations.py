"""Gives each fused node its generated operation, and packs its weight."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, TypeVar

import numpy as np

from ortlite.graph.fused import FusedNode, Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.elementwise.dynamic_scale import DynamicScale
from ortlite.kernels.cpu.elementwise.operation import Elementwise
from ortlite.kernels.cpu.layout.conversions import Conversion, Lookup
from ortlite.kernels.cpu.operation import KernelNode, Operation
from ortlite.kernels.cpu.products.attention import Attention
from ortlite.kernels.cpu.products.format import CACHED_MODEL_BYTES
from ortlite.kernels.cpu.products.integer_matmul import IntegerMatMul, IntegerWeight, Types
from ortlite.kernels.cpu.products.matmul import DynamicProduct, WeightProduct, is_stored_transposed
from ortlite.kernels.cpu.products.multiply import Product
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.packing import PackedWeight, pack, suits_blocks
from ortlite.kernels.cpu.spatial.convolution import Convolution, DynamicConvolution, suits_patches
from ortlite.kernels.cpu.spatial.integer_convolution import IntegerConvolution
from ortlite.kernels.cpu.spatial.normalization import InstanceNormalization
from ortlite.kernels.cpu.spatial.pooling import GlobalPooling, Pooling
from ortlite.kernels.cpu.spatial.resize import NearestResize
from ortlite.kernels.cpu.spatial.transposed import TransposedConvolution, phases_of
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.onnx_convolution import lower_conv, lower_conv_transpose
from ortlite.kernels.sparse.weights import is_finite, skips_absent
from ortlite.lowering.cpu.codes import store_codes_as_bytes
from ortlite.lowering.cpu.low_bits import LowBitProduct, low_bit_lookup
from ortlite.lowering.cpu.narrow_results import narrow_in_products
from ortlite.lowering.cpu.sparse_rows import store_weights_by_rows
from ortlite.lowering.cpu.tied_tables import share_tied_tables
from ortlite.optimizer.fuse.fusion import fused, weight_position
from ortlite.optimizer.fuse.integer_products import integer_parameters
from ortlite.optimizer.narrow_weights import widen_weights
from ortlite.optimizer.settings import Settings
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.plan.views import UnbindableError
from ortlite.sparse.host import reshaped

P = TypeVar("P", bound=Product)


def lower_to_cpu(graph: Graph, settings: Settings) -> None:
    """Every fused node becomes a KernelNode, or goes back to NumPy with the reason."""
    lowering = _Lowering(graph, settings)
    graph.nodes = [new for node in graph.nodes for new in lowering.lower(node)]
    store_codes_as_bytes(graph)
    narrow_in_products(graph)
    widen_weights(graph)
    store_weights_by_rows(graph)
    share_tied_tables(graph)
    remove_dead_code(graph)


class _Lowering:
    """A weight is packed once for all that use it the same way, and freed after the last."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._sparse = graph, settings.sparse_kernels
        self._readers = graph.read_counts()
        dense_bytes = (math.prod(x.shape) * x.dtype.itemsize for x in graph.constants.values())
        self._cached = sum(dense_bytes) <= CACHED_MODEL_BYTES
        self._packed: dict[tuple[str, bool, Zeros], PackedWeight] = {}
        self._integers: dict[tuple[str, bytes], IntegerWeight] = {}

    def lower(self, node: Node) -> list[Node]:
        if not isinstance(node, FusedNode):
            return [node]
        try:
            operation = self._operation(node)
        except UnbindableError as refusal:
            node.head.refusal = str(refusal)
            return [new for part in self._taken_apart(node) for new in self.lower(part)]
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        lowered = KernelNode(**fields, operation=operation)
        for name in operation.weights():
            lowered.inputs.remove(name)
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._graph.constants[name]
        return [lowered]

    def _taken_apart(self, node: FusedNode) -> list[Node]:
        """A product or a convolution as it was. Its epilogue can still be a kernel."""
        self._graph.constants.update(node.literals)
        if node.epilogue is None:
            return node.origin
        end = node.origin.index(node.head) + 1
        inputs, rest = [node.head.outputs[0], *node.inputs[2:]], node.origin[end:]
        group = fused(Work.ELEMENTWISE, rest[-1], rest, inputs, self._graph)
        group.expression = node.epilogue
        return [*node.origin[:end], group]

    def _operation(self, node: FusedNode) -> Operation:
        match node.work, node.expression:
            case Work.PRODUCT, None if node.op_type == "MatMulNBits":
                return _with_epilogue(LowBitProduct(node, self._graph), node)
            case Work.LOOKUP, None if node.op_type == "GatherBlockQuantized":
                return low_bit_lookup(node, self._graph)
            case Work.PRODUCT, None:
                return _with_epilogue(self._product(node), node)
            case Work.CONVOLUTION, None:
                return _with_epilogue(self._convolution(node), node)
            case Work.INTEGER_PRODUCT, None:
                return _with_epilogue(self._integer_product(node), node)
            case Work.WINDOW, None:
                return _with_epilogue(_window(node), node)
            case Work.LOOKUP, None:
                return Lookup(*map(self._dtype, node.inputs))
            case Work.DYNAMIC_SCALE, None:
                return DynamicScale()
            case Work.CONVERSION, None:
                return Conversion(*map(self._dtype, node.inputs + node.outputs))
        assert node.expression is not None
        if node.work is Work.ELEMENTWISE:
            return Elementwise(node.expression)
        if node.work is Work.ATTENTION:
            scores = _with_epilogue(DynamicProduct(None), node)
            return Attention(scores, Elementwise(node.expression))
        if node.op_type == "InstanceNormalization":
            return InstanceNormalization(node.expression)
        keep_axes = bool(node.head.attributes.get("keepdims", 1))
        return GlobalPooling(node.expression.terms[-1].name, keep_axes=keep_axes)

    def _dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(self._graph.type_of(name).dtype)

    def _product(self, node: FusedNode) -> Product:
        graph, get = self._graph, node.head.attributes.get
        gemm = (bool(get("transA")), bool(get("transB"))) if node.op_type == "Gemm" else None
        if (position := weight_position(node.inputs, graph)) is None:
            product = DynamicProduct(gemm)
            if not graph.defaults.keys().isdisjoint(node.inputs[:2]):
                product.reason = "its weight is also a graph input, which a feed may override"
            return product
        name, on_left = node.inputs[position], position == 0
        if not suits_blocks(graph.constants[name]):
            raise UnbindableError("its weight is so nearly empty that packing would enlarge it")
        key = (name, is_stored_transposed(on_left, gemm), _zeros(node.head))
        if key not in self._packed:
            self._packed[key] = pack(
                graph.constants[name],
                transposed=key[1],
                sparse=self._sparse,
                zeros=key[2],
                cached=self._cached,
            )
        return WeightProduct(name, self._packed[key], on_left=on_left, gemm=gemm)

    def _integer_product(self, node: FusedNode) -> Product:
        (x, name, zero_point, *_), head = node.inputs, node.head
        codes, is_matmul = self._graph.constants[name], head.op_type == "MatMulInteger"
        zero_points, biases = integer_parameters(node, self._graph)
        if (weight := self._integers.get(key := (name, zero_points.tobytes()))) is None:
            matrix = reshaped(codes, (codes.shape[0], math.prod(codes.shape[1:])))
            weight = self._integers[key] = IntegerWeight(
                matrix, zero_points, transposed=is_matmul, sparse=self._sparse
            )
        types = Types(*map(self._dtype, (head.inputs[0], x, zero_point, node.outputs[0])))
        if is_matmul:
            return IntegerMatMul(name, weight, types, biases)
        lower = functools.partial(lower_conv, **head.attributes)
        return IntegerConvolution(name, weight, types, biases, codes.shape, lower)

    def _convolution(self, node: FusedNode) -> Product:
        name, attributes, sparse = node.inputs[1], node.head.attributes, self._sparse
        is_forward, groups = node.op_type == "Conv", attributes.get("group", 1)
        lower = functools.partial(lower_conv if is_forward else lower_conv_transpose, **attributes)
        if (weight := self._graph.constants.get(name)) is None:
            if not is_forward:
                raise UnbindableError("generated kernels take its weight only as a constant")
            return DynamicConvolution(lower)
        if name == node.inputs[0] or not suits_patches(weight, groups):
            raise UnbindableError("its weight has too many axes or taps, or too few entries")
        if is_forward:
            return Convolution(name, weight, groups, lower, sparse=sparse, zeros=_zeros(node.head))
        phases = phases_of(weight.shape[2:], attributes.get("strides"), attributes.get("dilations"))
        if phases is None:
            raise UnbindableError("its strides leave most outputs without a tap")
        if not is_finite(weight):
            raise UnbindableError("its weight holds inf or NaN")
        return TransposedConvolution(name, weight, groups, phases, lower, sparse=sparse)


def _window(node: FusedNode) -> Product:
    head = node.head
    if head.op_type.endswith("Pool"):
        return Pooling(head.attributes, average=head.op_type == "AveragePool", opset=head.version)
    prepared, parameters = prepare(head), [node.literals.get(name) for name in head.inputs[1:]]
    return NearestResize(lambda x: prepared(x, *parameters)[0])


def _with_epilogue(product: P, node: FusedNode) -> P:
    if node.epilogue is not None:
        product.epilogue = Elementwise(node.epilogue)
    return product


def _zeros(head: Node) -> Zeros:
    return Zeros.ABSENT if skips_absent(head) else Zeros.PRUNED
