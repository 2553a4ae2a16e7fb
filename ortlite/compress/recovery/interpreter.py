"""Runs an ONNX graph so that PyTorch can follow the gradients back to some of its constants."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ortlite.compress.recovery.operators import OPERATORS
from ortlite.framework.status import not_implemented
from ortlite.graph.ir import Graph, Node
from ortlite.kernels.dispatch import prepare
from ortlite.optimizer.simplify.dead_code import remove_dead_code

_PRODUCTS = ("MatMul", "Conv")


class Interpreter:
    """What no gradient passes through, such as shapes, masks and embeddings, stays in NumPy.

    With `narrow`, products with a trained weight are computed in bfloat16.
    """

    def __init__(
        self,
        graph: Graph,
        trained: Collection[str],
        outputs: Sequence[str],
        device: torch.device,
        *,
        narrow: bool = False,
    ) -> None:
        needed = Graph(list(graph.nodes), [], list(outputs))
        remove_dead_code(needed)
        self._outputs, self._device = outputs, device
        self._constants = graph.constants | graph.defaults
        self._fixed = graph.constants.keys() - trained
        self._on_device: dict[str, torch.Tensor] = {}
        self._steps: list[tuple[Node, Callable[..., Any], list[str]]] = []
        live, read = set(trained), needed.read_counts()
        last_readers = {name: node for node in needed.nodes for name in node.inputs}
        for node in needed.nodes:
            step: Callable[..., Any]
            if any(node.subgraphs()):
                raise _unsupported(node)
            if live.isdisjoint(node.inputs) or _is_discrete(node, graph):
                step = functools.partial(self._in_numpy, node, prepare(node))
            else:
                live.update(filter(None, node.outputs))
                step = self._in_torch(node, read)
                if narrow and node.op_type in _PRODUCTS and any(x in trained for x in node.inputs):
                    step = functools.partial(_in_bfloat16, step)
            finished = {name for name in node.inputs if last_readers[name] is node}
            self._steps.append((node, step, list(finished.difference(outputs))))

    def __call__(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        """`given` has the feeds, and a tensor for each constant that is trained."""
        values = {**self._constants, **given}
        for node, step, finished in self._steps:
            try:
                results = step(*(values[name] if name else None for name in node.inputs))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
                raise not_implemented(f"recovery cannot run the {node}: {error}") from error
            results = results if isinstance(results, tuple) else (results,)
            values.update(zip(node.outputs, results, strict=False))
            for name in finished:
                values.pop(name, None)
        return [self._tensor(name, values[name]) for name in self._outputs]

    def _in_numpy(self, node: Node, kernel: Callable[..., Any], *inputs: Any) -> Any:
        if node.op_type in ("Shape", "Size") and isinstance(inputs[0], torch.Tensor):
            return kernel(np.broadcast_to(np.float32(0), inputs[0].shape))
        return kernel(*map(_array, inputs))

    def _in_torch(self, node: Node, read: Mapping[str, int]) -> Callable[..., Any]:
        function = None if node.domain else OPERATORS.get(node.op_type)
        has_more_results = node.op_type != "Split" and any(read[x] for x in node.outputs[1:])
        if function is None or has_more_results or _interpolates(node) or node.version < 7:
            raise _unsupported(node)
        parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
        implicit = {
            "opset": node.version,
            "output_count": len(node.outputs),
            "numpy_kernel": prepare(node),
        }
        attributes = node.attributes | {key: implicit[key] for key in implicit if key in parameters}
        forms = [p.annotation for p in parameters.values() if p.kind < p.KEYWORD_ONLY] or [""]
        forms += forms[-1:] * len(node.inputs)

        def convert(value: Any, name: str, form: str) -> Any:
            if value is None or form == "Host":
                return _array(value)
            return _array(value).ravel().tolist() if form == "Ints" else self._tensor(name, value)

        return lambda *inputs: function(*map(convert, inputs, node.inputs, forms), **attributes)

    def _tensor(self, name: str, value: Any) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        if name in self._on_device:
            return self._on_device[name]
        tensor = torch.from_numpy(np.array(value, order="C")).to(self._device)
        if name in self._fixed:
            self._on_device[name] = tensor
        return tensor


def _array(value: Any) -> Any:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value


def _in_bfloat16(product: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        return product(*inputs).float()


def _is_discrete(node: Node, graph: Graph) -> bool:
    dtypes = (graph.type_of(name).dtype for name in node.outputs if name)
    return all(dtype is not None and dtype.kind in "biu" for dtype in dtypes)


def _interpolates(node: Node) -> bool:
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return node.op_type == "Resize" and (
        crops or node.attributes.get("mode", "nearest") != "nearest"
    )


def _unsupported(node: Node) -> Exception:
    return not_implemented(
        f"recovery cannot differentiate the {node}; go without it, or exclude the weights before it"
    )
