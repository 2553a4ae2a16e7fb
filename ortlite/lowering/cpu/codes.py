"""Stores as bytes the float32 values that stand for 8-bit codes, while they stay in a region."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortlite.graph.ir import Graph, Node
from ortlite.kernels.cpu.elementwise.operation import Elementwise
from ortlite.kernels.cpu.operation import KernelNode
from ortlite.kernels.cpu.products.integer_matmul import IntegerProduct
from ortlite.optimizer.expand.integer_operands import CodesNode
from ortlite.optimizer.shape_arithmetic import SHAPE_READERS


def store_codes_as_bytes(graph: Graph) -> None:
    consumers = graph.consumers()
    for node in graph.nodes:
        if not isinstance(node, KernelNode) or (last := _last_work(node)) is None:
            continue
        name, maker = node.outputs[0], node.origin[-1]
        readers = [each for each in consumers[name] if each.op_type not in SHAPE_READERS]
        casts = {_cast_by(reader, name) for reader in readers}
        if isinstance(maker, CodesNode) and all(map(_reads_bytes, readers)):
            casts = {maker.dtype if maker.dtype in (np.int8, np.uint8) else None}
        if len(casts) == 1 and (dtype := casts.pop()) is not None:
            last.stored_as = dtype


def _last_work(node: KernelNode) -> Elementwise | None:
    """That which writes the node's result, if it can write bytes."""
    operation = node.operation
    if isinstance(operation, IntegerProduct):
        return operation.epilogue
    return operation if type(operation) is Elementwise else None


def _reads_bytes(node: Node) -> bool:
    return isinstance(node, KernelNode) and (
        type(node.operation) is Elementwise or isinstance(node.operation, IntegerProduct)
    )


def _cast_by(node: Node, name: str) -> np.dtype[Any] | None:
    """The type that the node casts the value to, if it reads it in no other way."""
    if not isinstance(node, KernelNode) or not isinstance(node.operation, IntegerProduct):
        return None
    return None if name in node.inputs[1:] else node.operation.types.codes
