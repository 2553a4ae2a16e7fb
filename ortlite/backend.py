"""The standard `onnx.backend` interface: pass this module to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from ortlite.framework.element_types import as_element_array, code_of
from ortlite.framework.status import invalid_argument
from ortlite.graph.schemas import newest_opsets
from ortlite.runtime.options import SessionOptions
from ortlite.runtime.session import InferenceSession

__all__ = ["BackendRep", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model that is ready to run. `session` is its InferenceSession."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = [each.name for each in session.get_inputs()]
        self._outputs = base.namedtupledict(
            "Outputs", [each.name for each in session.get_outputs()]
        )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict by name, a list in the model's order, or the only input.

        The outputs can be indexed by position or by name.
        """
        return self._outputs(*self.session.run(None, _by_name(self._input_names, inputs)))


def supports_device(device: str) -> bool:
    """Only "CPU". For other devices, choose the providers of an InferenceSession."""
    return device.partition(":")[0] == "CPU"


def prepare(
    model: onnx.ModelProto,
    device: str = "CPU",
    *,
    sess_options: SessionOptions | None = None,
    **kwargs: Any,
) -> BackendRep:
    """Load a model. Other keywords, such as the tolerances that onnx's tests pass, are ignored."""
    if not supports_device(device):
        raise invalid_argument(f"ortlite.backend runs on 'CPU', not on {device!r}")
    return BackendRep(InferenceSession(model, sess_options))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors, by default at the newest opset. `outputs_info` is not needed."""
    given = _by_name([name for name in node.input if name], inputs)
    feeds = {name: as_element_array(value, f"input {name!r}") for name, value in given.items()}
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [
            onnx.helper.make_tensor_value_info(name, code_of(feed.dtype), feed.shape)
            for name, feed in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    version = opset_version or newest_opsets().get(node.domain, 1)
    opsets = {"": newest_opsets()[""], node.domain: version}
    imports = [onnx.helper.make_opsetid(*opset) for opset in opsets.items()]
    return run_model(onnx.helper.make_model(graph, opset_imports=imports), feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise invalid_argument(f"{len(values)} inputs are given, but {list(names)} are needed")
    return dict(zip(names, values, strict=True))
