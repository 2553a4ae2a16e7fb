"""Infers the type and shape of every value from the inputs' types and the constants.

onnx's own inference is not used: it fails on sparse weights, trusts declared shapes, and can end
the process on a damaged model.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ortlite.framework.status import invalid_graph
from ortlite.graph.extensions import extension_facts
from ortlite.graph.facts import ITEM_TYPES, Facts, Items, Operands, Sizes, Symbol, Unknown
from ortlite.graph.ir import Graph, Node, ValueType
from ortlite.graph.item_rules import infer_items
from ortlite.graph.limits import MAX_RANK
from ortlite.graph.schemas import find_schema
from ortlite.graph.shape_rules import SHAPE_RULES
from ortlite.graph.type_rules import (
    UNKNOWN,
    bind_inputs,
    conflict,
    describe,
    extension_type,
    output_types,
    without_shapes,
)

_NOTHING = Facts(UNKNOWN)


def infer_types(graph: Graph) -> dict[str, Facts]:
    """Fills `types` in the graph and its subgraphs, and refuses types that do not fit together."""
    given = {name: Facts.of_type(graph.type_of(name)) for name in graph.inputs + graph.captures()}
    return _infer_graph(graph, given)


def _infer_graph(graph: Graph, given: Mapping[str, Facts]) -> dict[str, Facts]:
    facts = dict(given)
    facts.update({name: Facts.of_constant(value) for name, value in graph.constants.items()})
    for node in graph.nodes:
        results = infer_node(node, facts)
        for name, result in zip(node.outputs, results, strict=True):
            if name:
                facts[name] = result
                graph.types[name] = result.to_type()
    graph.output_types = [
        _complete(name, declared, facts[name].to_type())
        for name, declared in zip(graph.outputs, graph.output_types, strict=False)
    ]
    return facts


def _complete(name: str, declared: ValueType, inferred: ValueType) -> ValueType:
    if conflict(declared, inferred):
        raise invalid_graph(
            f"output {name!r} is declared {describe(declared)}, but is {describe(inferred)}"
        )
    if declared == UNKNOWN and not inferred.is_tensor:
        return inferred
    if not (declared.is_tensor and inferred.is_tensor):
        return declared
    dtype = inferred.dtype if declared.dtype is None else declared.dtype
    shape = inferred.shape if declared.shape is None else declared.shape
    return ValueType(declared.kind, dtype, shape)


def infer_node(node: Node, facts: Mapping[str, Facts]) -> list[Facts]:
    """The facts of each output, from those of the values that the node reads."""
    inputs = [facts[name] if name else None for name in node.inputs]
    input_types = [each.type if each else UNKNOWN for each in inputs]
    if (schema := find_schema(node.domain, node.op_type, node.version)) is None:
        known = extension_facts(Operands(node, inputs)) or [
            Facts(extension_type(node, input_types))
        ]
        return (known + [_NOTHING] * len(node.outputs))[: len(node.outputs)]
    if not node.domain and node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
        bind_inputs(node, schema, input_types)
        return _infer_control_flow(node, [each or _NOTHING for each in inputs], facts)

    results = [Facts(each) for each in output_types(node, schema, input_types)]
    if not node.domain and (rule := SHAPE_RULES.get(node.op_type)):
        operands = Operands(node, inputs)
        try:
            shapes = rule(operands)
            for index, shape in enumerate(shapes if isinstance(shapes, list) else [shapes]):
                if index < len(results) and _is_possible(shape):
                    results[index] = Facts(results[index].type, shape)
            results[0] = _with_items(results[0], operands)
        except Unknown:
            pass
    return results


def _is_possible(shape: Sizes) -> bool:
    for size in shape:
        if not isinstance(size, Symbol) and not 0 <= size < 2**63:
            return False
    return len(shape) <= MAX_RANK


def _with_items(result: Facts, operands: Operands) -> Facts:
    dtype, shape = result.type.dtype, result.shape
    if dtype is None or shape is None or len(shape) > 1 or dtype not in ITEM_TYPES:
        return result
    count = shape[0] if shape else 1
    if not isinstance(count, int) or count > 2 * MAX_RANK:
        return result
    items = infer_items(operands, count)
    if len(items) != count:
        return result
    # What does not fit the type would wrap around, or become true, in a run.
    bits = 8 * dtype.itemsize - 1
    fitting = range(2) if dtype.kind == "b" else range(-(2**bits), 2**bits)
    kept: Items = tuple(
        item if (item in fitting if isinstance(item, int) else dtype.kind == "i") else None
        for item in items
    )
    return Facts(result.type, shape, kept)


def _infer_control_flow(node: Node, inputs: list[Facts], outer: Mapping[str, Facts]) -> list[Facts]:
    count = len(node.outputs)
    if node.op_type == "If":
        branches = [_infer_body(node, body, [], count, outer) for body in node.subgraphs()]
        return [_either(node, a, b) for a, b in zip(*branches, strict=True)]

    body = node.attributes["body"]
    if node.op_type == "SequenceMap":
        items = [Facts(without_shapes(each.type.element or each.type)) for each in inputs]
        results = _infer_body(node, body, items, count, outer)
        return [Facts(ValueType("sequence", element=result.type)) for result in results]

    if node.op_type == "Loop":
        before, state, after = _counter_and_condition(body), inputs[2:], []
    else:
        inputs = inputs if node.version >= 9 else [Facts(each.type) for each in inputs[1:]]
        scanned = node.attributes["num_scan_inputs"]
        if not 0 < scanned <= len(inputs):
            raise invalid_graph(f"{node}: num_scan_inputs is {scanned}, of {len(inputs)} inputs")
        before, state = [], inputs[:-scanned]
        after = [_slice_of(node, each) for each in inputs[-scanned:]]
    if count < len(state):
        raise invalid_graph(f"{node} carries {len(state)} values, but has only {count} outputs")

    # A carried value keeps its rank only if the body gives that rank back. Finding out takes
    # another pass, which is not spent on a body that has bodies of its own.
    skipped = 1 if before else 0
    if any(any(inner.subgraphs()) for inner in body.nodes):
        state = [Facts(each.type) for each in state]
    state = [Facts(each.type, each.shape and tuple(Symbol() for _ in each.shape)) for each in state]
    while True:
        results = _infer_body(node, body, before + state + after, count + skipped, outer)[skipped:]
        carried = [_either(node, a, b) for a, b in zip(state, results, strict=False)]
        if all(b.shape is not None or a.shape is None for a, b in zip(state, carried, strict=True)):
            return carried + [Facts(result.type) for result in results[len(state) :]]
        state = [Facts(each.type) for each in state]


def _counter_and_condition(body: Graph) -> list[Facts]:
    """A Loop's body may declare either as a vector of one element, and is then given one."""
    counter, condition, *_ = [len(body.type_of(name).shape or ()) for name in body.inputs] + [0, 0]
    return [
        Facts(ValueType("tensor", np.dtype(np.int64)), (1,) * counter),
        Facts(ValueType("tensor", np.dtype(np.bool_)), (1,) if condition else None),
    ]


def _slice_of(scan: Node, whole: Facts) -> Facts:
    if not whole.shape or any(scan.attributes.get("scan_input_axes", ())):
        return Facts(whole.type)
    return Facts(whole.type, whole.shape[1:])


def _infer_body(
    node: Node, body: Graph, inputs: list[Facts], output_count: int, outer: Mapping[str, Facts]
) -> list[Facts]:
    if (len(body.inputs), len(body.outputs)) != (len(inputs), output_count):
        raise invalid_graph(
            f"{node}: its graph {body.name!r} has {len(body.inputs)} inputs and "
            f"{len(body.outputs)} outputs, but needs {len(inputs)} and {output_count}"
        )
    given = {name: outer[name] for name in body.captures()}
    for name, actual in zip(body.inputs, inputs, strict=True):
        if conflict(declared := body.type_of(name), actual.type):
            raise invalid_graph(
                f"{node}: input {name!r} of its graph is declared {describe(declared)}, "
                f"but is given a value that is {describe(actual.type)}"
            )
        given[name] = actual
    body.types.update({name: each.to_type() for name, each in given.items()})
    facts = _infer_graph(body, given)
    return [facts[name] for name in body.outputs]


def _either(node: Node, a: Facts, b: Facts) -> Facts:
    """What holds of a value that is one of the two."""
    if conflict(a.type, b.type):
        raise invalid_graph(
            f"{node}: one value is {describe(a.type)} on one path and {describe(b.type)} on another"
        )
    if without_shapes(a.type) != without_shapes(b.type):
        return _NOTHING
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Facts(without_shapes(a.type))
    shape = tuple(x if x == y else Symbol() for x, y in zip(a.shape, b.shape, strict=True))
    return Facts(a.type, shape)
