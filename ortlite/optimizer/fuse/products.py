"""Gives float32 MatMul and Gemm to generated kernels, and packs their weights."""

from __future__ import annotations

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.products.matmul import DynamicProduct, WeightProduct, is_stored_transposed
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.packing import PackedWeight, pack, suits_blocks
from ortlite.optimizer.fuse.fusion import candidates, fused, is_dense, is_float32, replace, zeros_of
from ortlite.optimizer.settings import Settings


def fuse_products(graph: Graph, settings: Settings) -> None:
    """A weight is packed once for all that use it the same way, and freed after the last."""
    readers = graph.read_counts()
    packed: dict[tuple[str, bool, Zeros], PackedWeight] = {}
    replacements: dict[Node, list[Node]] = {}
    for node in candidates(graph):
        if node.op_type not in ("MatMul", "Gemm") or not is_float32(node.inputs, graph):
            continue
        a, b = node.inputs
        gemm = _transposes(node)
        on_left = not _is_weight(b, graph)
        name, other = (a, b) if on_left else (b, a)
        if _is_weight(name, graph) and is_dense(other, graph) and name != other:
            key = (name, is_stored_transposed(on_left, gemm), zeros_of(node))
            if key not in packed:
                packed[key] = pack(
                    graph.constants[name],
                    transposed=key[1],
                    sparse=settings.sparse_kernels,
                    zeros=key[2],
                )
            operation = WeightProduct(name, packed[key], on_left=on_left, gemm=gemm)
            replacements[node] = [fused(node, [node], [other], operation, graph)]
            readers[name] -= 1
            if not readers[name]:
                del graph.constants[name]
        elif is_dense(a, graph) and is_dense(b, graph):
            product = DynamicProduct(gemm)
            if a in graph.defaults or b in graph.defaults:
                product.reason = "its weight is also a graph input, which a feed may override"
            replacements[node] = [fused(node, [node], [a, b], product, graph)]
    replace(graph, replacements)


def _transposes(node: Node) -> tuple[bool, bool] | None:
    if node.op_type != "Gemm":
        return None
    return bool(node.attributes.get("transA")), bool(node.attributes.get("transB"))


def _is_weight(name: str, graph: Graph) -> bool:
    matrix = graph.constants.get(name)
    return (
        matrix is not None and matrix.ndim == 2 and 0 not in matrix.shape and suits_blocks(matrix)
    )
