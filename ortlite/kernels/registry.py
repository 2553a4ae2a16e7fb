"""Which function runs an operator at an opset.

A kernel takes the node's inputs by position (None for an omitted one) and its attributes by
keyword. It returns one value, or a tuple for several outputs, and never changes an input.

Its signature is its schema: nodes are held against it at load. An attribute annotated `Literal` may
take only those values, and a list attribute annotated `Array` is converted once.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from ortlite.graph.ir import Node

Family = Literal["numpy", "sparse"]
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


@dataclass(frozen=True)
class Kernel:
    """Serves from opset `since` until the operator's next kernel of the same family."""

    function: Function
    since: int


_kernels: defaultdict[tuple[Family, str, str], list[Kernel]] = defaultdict(list)


def _register(
    family: Family, op_type: str, *, since: int = 1, domain: str = ""
) -> Callable[[F], F]:
    def register(function: F) -> F:
        _kernels[family, domain, op_type].append(Kernel(function, since))
        return function

    return register


def kernel(op_type: str, *, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register a NumPy kernel.

    Two keywords, if it has them, are filled in for it: `output_count`, and the node's own
    `random_state`, which starts from its `seed` attribute.
    """
    return _register("numpy", op_type, since=since, domain=domain)


def sparse_kernel(op_type: str, *, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register a kernel for nodes with a SparseTensor operand.

    It returns NotImplemented for operands that it cannot keep sparse; the NumPy kernel then gets
    dense copies.
    """
    return _register("sparse", op_type, since=since, domain=domain)


def dense_or_sparse(op_type: str, *, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Register one function as both the NumPy and the sparse kernel of an operator."""

    def register(function: F) -> F:
        kernel(op_type, since=since, domain=domain)(function)
        return sparse_kernel(op_type, since=since, domain=domain)(function)

    return register


def extends(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `rule(dense_kernel, *inputs, **attributes)` as the operators' sparse kernel.

    The rule gets the NumPy kernel of the node's opset, so that no meaning is written twice.
    """

    def register(rule: Function) -> Function:
        for op_type in op_types:
            for dense in numpy_kernels(op_type, domain):
                bound = functools.wraps(dense.function)(functools.partial(rule, dense.function))
                sparse_kernel(op_type, since=dense.since, domain=domain)(bound)
        return rule

    return register


@functools.cache
def _import_family(family: Family) -> None:
    package = importlib.import_module(f"ortlite.kernels.{family}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def operators(family: Family) -> set[tuple[str, str]]:
    """The domain and type of every operator that has a kernel in `family`."""
    _import_family(family)
    return {(domain, op_type) for owner, domain, op_type in _kernels if owner == family}


def numpy_kernels(op_type: str, domain: str = "") -> list[Kernel]:
    """One kernel for each meaning that the operator has had."""
    _import_family("numpy")
    return list(_kernels.get(("numpy", domain, op_type), []))


def find_kernel(node: Node, family: Family = "numpy") -> Kernel | None:
    _import_family(family)
    candidates = _kernels.get((family, node.domain, node.op_type), [])
    fitting = (candidate for candidate in candidates if candidate.since <= node.version)
    return max(fitting, key=lambda candidate: candidate.since, default=None)
