"""Makes fused nodes of the products and embeddings whose weights are low-bit constants."""

from __future__ import annotations

import numpy as np

from ortlite.framework.rounding import divide_up
from ortlite.graph.fused import Work
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.kernels.numpy.low_bits import bytes_of, unsigned
from ortlite.kernels.numpy.microsoft import DOMAIN as MICROSOFT
from ortlite.optimizer.fuse.fusion import fused
from ortlite.optimizer.rewriting import is_dense, is_float32, replace

_OPERATORS = ("MatMulNBits", "GatherBlockQuantized")


def fuse_low_bits(graph: Graph) -> None:
    """The input or the indices come first; then the codes, the scales and any zero points."""
    replacements: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.domain != MICROSOFT or node.op_type not in _OPERATORS or not node.outputs:
            continue
        prepare(node)  # refuses bad attributes
        is_product = node.op_type == "MatMulNBits"
        operand = node.inputs[0 if is_product else 1]
        if not all(type(graph.constants.get(name)) is np.ndarray for name in stored_names(node)):
            node.refusal = "generated kernels take its weight only as dense constants"
        elif any(node.inputs[4:]):
            node.refusal = "generated kernels take no g_idx"
        elif not is_dense(operand, graph) or not is_float32(node.outputs, graph):
            node.refusal = "generated kernels take only dense operands, and compute in float32"
        elif not (_is_plain_product if is_product else _is_plain_lookup)(node, graph):
            node.refusal = "generated kernels take only a finite matrix, in blocks along its rows"
        else:
            work, inputs = Work.PRODUCT if is_product else Work.LOOKUP, stored_names(node)
            replacements[node] = [fused(work, node, [node], [operand, *inputs], graph)]
    replace(graph, replacements)


def stored_names(node: Node) -> list[str]:
    """Of the codes, the scales and any zero points."""
    codes = node.inputs[1 if node.op_type == "MatMulNBits" else 0]
    return [codes, *filter(None, node.inputs[2:4])]


def _is_plain_product(node: Node, graph: Graph) -> bool:
    get = node.attributes.__getitem__
    return _fits(node, graph, get("N"), get("K"), get("block_size"))


def _is_plain_lookup(node: Node, graph: Graph) -> bool:
    get, table = node.attributes.get, graph.constants[node.inputs[0]]
    if table.ndim != 2 or get("gather_axis", 0) not in (0, -2):
        return False
    if get("quantize_axis", 1) not in (1, -1):
        return False
    if graph.type_of(node.inputs[1]).dtype not in (np.int32, np.int64):
        return False
    if table.dtype.name in ("int4", "uint4"):
        _pack_in_bytes(node, graph)
    (rows, nbytes), size = graph.constants[node.inputs[0]].shape, get("block_size", 128)
    depth = nbytes * 8 // get("bits", 4)
    is_matrix = all(graph.constants[name].shape[:-1] == (rows,) for name in stored_names(node))
    has_bytes = all(graph.constants[name].dtype == np.uint8 for name in node.inputs[3:] if name)
    return is_matrix and has_bytes and _fits(node, graph, rows, depth, size)


def _pack_in_bytes(node: Node, graph: Graph) -> None:
    """The same table, as uint8 with unsigned codes, if it has an even width."""
    table, scales, *zero_points = (np.asarray(graph.constants[n]) for n in stored_names(node))
    zeros = zero_points[0] if zero_points else np.zeros(scales.shape, table.dtype)
    if table.shape[1] % 2 or (zeros.shape, zeros.dtype) != (scales.shape, table.dtype):
        return
    names = []
    for array in (table, zeros) if zero_points or table.dtype.name == "uint4" else (table,):
        names.append(graph.fresh_name(node.inputs[0]))
        graph.constants[names[-1]] = bytes_of(unsigned(array, 4), 4)
    node.inputs, node.attributes["bits"] = [names[0], *node.inputs[1:3], *names[1:]], 4


def _fits(node: Node, graph: Graph, rows: int, depth: int, size: int) -> bool:
    """Whether the constants have the sizes that the node says. If not, its kernel reports it."""
    names, bits = stored_names(node), node.attributes.get("bits", 4)
    if min(rows, depth) < 1 or size < 16 or size & (size - 1) or len(set(names)) < len(names):
        return False
    codes, scales, *zero_points = (np.asarray(graph.constants[name]) for name in names)
    blocks = divide_up(depth, size)
    row_bytes = (blocks * size if node.op_type == "MatMulNBits" else depth) * bits // 8
    sizes = {"uint8": rows * divide_up(blocks * bits, 8), "float32": rows * blocks}
    return (
        (codes.dtype.name, codes.size) == ("uint8", rows * row_bytes)
        and (scales.dtype.name, scales.size) == ("float32", rows * blocks)
        and all(each.size == sizes.get(each.dtype.name) for each in zero_points)
        and all(np.isfinite(each).all() for each in (scales, *zero_points))
    )
