"""The long tail: operators that run, one node at a time, on onnx's reference evaluator."""

from collections.abc import Callable
from typing import Any

from ortlite.framework.status import not_implemented
from ortlite.graph.ir import Node


def reference_kernel(node: Node) -> Callable[..., Any]:
    raise not_implemented(
        f"{node}: ortlite has no kernel for {node.domain or 'ai.onnx'}.{node.op_type} "
        f"at opset {node.version}; docs/operators.md lists what it runs"
    )
