"""The one way to run a node on the host."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args, get_origin

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import Error, StatusCode, invalid_graph
from ortlite.framework.tensor import Tensor
from ortlite.graph.ir import Node
from ortlite.graph.schemas import find_schema
from ortlite.kernels.broadcasting import broadcasts_one_way, check_broadcast
from ortlite.kernels.reference import reference_kernel
from ortlite.kernels.registry import Kernel, find_kernel
from ortlite.kernels.sparse.weights import StoredWeight, as_sparse_by_type, as_weight, skips_absent
from ortlite.sparse.host import densify

# What NumPy, or a kernel, raises when operands do not fit the operator or one another.
_COMPLAINTS = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)

_ATTRIBUTE_TYPES: tuple[tuple[Any, type, str], ...] = (
    (int, Integral, "an integer"),
    (float, Real, "a number"),
    (str, str, "a string"),
    (Sequence[int], Sequence, "a list of integers"),
)

_signature = functools.cache(inspect.signature)


class PreparedNode:
    """A node bound to its kernel: `outputs = prepared(*inputs)`, with None for an omitted input.

    There is one output for each of the node's, omitted ones included. An output may be an input, or
    a view of one, and may be read-only.
    """

    __slots__ = ("_dense", "_one_way", "_output_count", "_sparse", "kept_sparse", "kind", "node")

    def __init__(
        self, node: Node, kind: Literal["numpy", "reference"], dense: Callable[..., Any]
    ) -> None:
        self.node = node
        self.kind = kind
        self.kept_sparse: bool | None = None  # what became of the latest sparse operands
        self._dense = dense
        self._sparse: Callable[..., Any] | None = None  # found when first needed
        self._output_count = len(node.outputs)
        self._one_way = broadcasts_one_way(node)

    @np.errstate(all="ignore")  # ONNX arithmetic gives inf and NaN silently
    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        try:
            if self._one_way:
                self._check_one_way(*inputs)
            for value in inputs:
                if isinstance(value, SparseTensor):
                    result = self._run_sparse(inputs)
                    break
            else:
                result = self._dense(*inputs)
        except Error as error:
            raise self._failure(error.status.code, error, inputs) from error
        except MemoryError as error:
            raise self._failure(StatusCode.OUT_OF_MEMORY, error, inputs) from error
        except _COMPLAINTS as error:
            raise self._failure(StatusCode.INVALID_ARGUMENT, error, inputs) from error
        if type(result) is np.ndarray and self._output_count == 1:
            return (result,)
        return self._as_outputs(result if isinstance(result, tuple) else (result,))

    def _check_one_way(self, first: Any, *others: Any) -> None:
        for name, other in zip(self.node.inputs[1:], others, strict=False):
            if other is not None:
                check_broadcast(repr(name), other.shape, first.shape)

    def _run_sparse(self, inputs: tuple[Any, ...]) -> Any:
        if self._sparse is None and (kernel := find_kernel(self.node, "sparse")) is not None:
            self._sparse = _bind(kernel, self.node)
        if skips_absent(self.node):
            inputs = tuple(map(as_sparse_by_type, inputs))
        result = NotImplemented if self._sparse is None else self._sparse(*inputs)
        self.kept_sparse = result is not NotImplemented
        if result is NotImplemented:
            return self._dense(*map(_dense_copy, inputs, self.node.inputs))
        if all(isinstance(x, StoredWeight) for x in inputs if isinstance(x, SparseTensor)):
            return tuple(map(as_weight, result)) if isinstance(result, tuple) else as_weight(result)
        return result

    def _as_outputs(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        if any(self.node.outputs[len(results) :]):
            raise invalid_graph(
                f"{self.node} has {self._output_count} outputs, but the operator gives "
                f"{len(results)}"
            )
        padding = (None,) * (self._output_count - len(results))
        return (*map(_unscalar, results[: self._output_count]), *padding)

    def _failure(self, code: StatusCode, error: Exception, inputs: tuple[Any, ...]) -> Error:
        fault = str(error).strip().rstrip(".") or type(error).__name__
        operands = ", ".join(
            f"{name!r} {_describe(value)}"
            for name, value in zip(self.node.inputs, inputs, strict=False)
            if name
        )
        return Error(code, f"{self.node}: {fault}" + (f"; given {operands}" if operands else ""))


def prepare(node: Node) -> PreparedNode:
    """Choose the node's kernel, and refuse an unknown operator or attributes that do not fit it."""
    kernel = find_kernel(node)
    if kernel is None:
        return PreparedNode(node, "reference", reference_kernel(node))
    _check_fit(node, _schema(kernel.function))
    return PreparedNode(node, "numpy", _bind(kernel, node))


def _bind(kernel: Kernel, node: Node) -> Callable[..., Any]:
    keywords = dict(node.attributes)
    for name, parameter in _signature(kernel.function).parameters.items():
        if name == "output_count":
            keywords[name] = len(node.outputs)
        elif name == "random_state":
            seed = keywords.pop("seed", None)
            keywords[name] = np.random.RandomState(None if seed is None else hash(seed) % 2**32)
        elif isinstance(keywords.get(name), list) and parameter.annotation in (Array, Array | None):
            values = np.array(keywords[name])
            keywords[name] = values.astype(object) if values.dtype.kind == "U" else values
    return functools.partial(kernel.function, **keywords) if keywords else kernel.function


class _Schema(NamedTuple):
    """What a kernel's signature says of its operator."""

    positional: list[inspect.Parameter]
    fewest: int
    attributes: dict[str, inspect.Parameter]
    kinds: set[object]  # of all its parameters


@functools.cache
def _schema(function: Callable[..., Any]) -> _Schema:
    parameters = _signature(function).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    attributes.pop("output_count", None)
    if random_state := attributes.pop("random_state", None):
        attributes["seed"] = random_state.replace(default=None)
    fewest = sum(each.default is each.empty for each in positional)
    return _Schema(positional, fewest, attributes, {each.kind for each in parameters})


def _check_fit(node: Node, schema: _Schema) -> None:
    where = f"{node} at opset {node.version}"
    positional, fewest, attributes, kinds = schema
    if len(node.inputs) < fewest:
        raise invalid_graph(f"{where} has {len(node.inputs)} inputs, but needs {fewest}")
    if not find_schema(node.domain, node.op_type, node.version):
        for name, parameter in zip(node.inputs, positional[:fewest], strict=False):
            if not name and type(None) not in get_args(parameter.annotation):
                raise invalid_graph(f"{where} leaves out its required input {parameter.name!r}")
    if len(node.inputs) > len(positional) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise invalid_graph(
            f"{where} has {len(node.inputs)} inputs, but takes at most {len(positional)}"
        )

    for name, parameter in attributes.items():
        if name not in node.attributes:
            if parameter.default is parameter.empty:
                raise invalid_graph(f"{where} lacks its attribute {name!r}")
        elif wanted := _misfit(node.attributes[name], parameter.annotation):
            raise invalid_graph(
                f"{where} has {name}={reprlib.repr(node.attributes[name])}; use {wanted}"
            )
    unknown = sorted(node.attributes.keys() - attributes.keys())
    if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
        raise invalid_graph(
            f"{where} has the unknown attribute {unknown[0]!r}; "
            f"it takes {', '.join(attributes) or 'none'}"
        )


def _misfit(value: object, annotation: Any) -> str | None:
    """What an attribute should be, if it is not."""
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        fits = isinstance(value, str | Integral) and value in choices
        return None if fits else f"one of {', '.join(map(repr, choices))}"
    for declared, accepted, words in _ATTRIBUTE_TYPES:
        if annotation in (declared, declared | None) and not isinstance(value, accepted):
            return words
    return None


def _dense_copy(value: Any, name: str) -> Any:
    if not isinstance(value, SparseTensor):
        return value
    return densify(value, f"the dense copy that it needs of sparse {name!r}")


def _unscalar(value: Any) -> Any:
    """NumPy turns results of rank 0 into scalars; the rest of the runtime wants arrays."""
    if isinstance(value, str):
        return np.array(value, dtype=object)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | Tensor | SparseTensor):
        prefix = "sparse " if isinstance(value, SparseTensor) else ""
        return f"{prefix}{'string' if value.dtype == object else value.dtype} {value.shape}"
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    return "empty optional" if value is None else type(value).__name__
