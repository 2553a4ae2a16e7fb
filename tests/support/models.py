"""Small models for tests, the ONNX Runtime oracle, and the one comparison."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

OPSET = 21
IR_VERSION = 10
PUBLIC_MODELS = Path(__file__).resolve().parents[3] / "shared" / "public"


def node(op_type, inputs, outputs="y", **attributes):
    """`node("Add", "a b", "c")`. Names are a list, or one string that spaces divide."""
    inputs, outputs = (x.split() if isinstance(x, str) else x for x in (inputs, outputs))
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[name] = numpy_helper.from_array(value)
    return helper.make_node(op_type, inputs, outputs, **attributes)


def value_info(name, spec):
    """`spec` is an example array, `(dtype, shape)`, a TypeProto, or None for an unknown type."""
    if spec is None:
        return onnx.ValueInfoProto(name=name)
    if isinstance(spec, onnx.TypeProto):
        return helper.make_value_info(name, spec)
    dtype, shape = spec if isinstance(spec, tuple) else (spec.dtype, spec.shape)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, code, shape)


def sparse_type(dtype, shape):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_sparse_tensor_type_proto(code, shape)


def make_graph(nodes, inputs=(), outputs=("y",), weights=(), name="graph"):
    """`inputs` and `outputs` are names, or map names to what `value_info` takes.

    `weights` maps names to arrays or to what `sparse_initializer` returns.
    """
    inputs, outputs = (x if isinstance(x, dict) else dict.fromkeys(x) for x in (inputs, outputs))
    graph = helper.make_graph(
        nodes,
        name,
        [value_info(*item) for item in inputs.items()],
        [value_info(*item) for item in outputs.items()],
    )
    _add_weights(graph, weights)
    return graph


def make_model(nodes, inputs=(), outputs=("y",), weights=(), *, opset=OPSET, functions=()):
    """A model of `make_graph`'s graph. Every other domain that a node uses is at version 1."""
    domains = {each.domain: 1 for each in nodes} | {"": opset}
    return helper.make_model(
        make_graph(nodes, inputs, outputs, weights),
        opset_imports=[helper.make_opsetid(*item) for item in domains.items()],
        ir_version=IR_VERSION,
        functions=functions,
    )


def parse_model(text, weights=(), *, opset=OPSET):
    """A model from ONNX's text syntax, such as `g (float[n] x) => (float[n] y) { y = Abs(x) }`."""
    if not text.lstrip().startswith("<"):
        text = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}]>\n{text}'
    model = onnx.parser.parse_model(text)
    _add_weights(model.graph, weights)
    return model


def _add_weights(graph, weights):
    for name, weight in dict(weights).items():
        if isinstance(weight, onnx.SparseTensorProto):
            graph.sparse_initializer.append(weight)
            graph.sparse_initializer[-1].values.name = name
        else:
            graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))


def sparse_proto(values, indices, shape, name="w"):
    """A SparseTensorProto of exactly these arrays, valid or not."""
    values = numpy_helper.from_array(np.asarray(values), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.asarray(indices)), shape)


def sparse_initializer(dense, name="w", *, linear=True, index_dtype=np.int64):
    """The non-zeros of `dense`, with indices `[nnz]` or, if not `linear`, `[nnz, rank]`."""
    present = np.asarray(dense != ("" if dense.dtype == object else 0))
    indices = np.flatnonzero(present) if linear else np.argwhere(present)
    return sparse_proto(dense[present], indices.astype(index_dtype), dense.shape, name)


def prune(array, sparsity):
    """A copy in which that fraction of the elements, the smallest in magnitude, is zero."""
    pruned = array.copy()
    smallest = np.argsort(np.abs(array), axis=None, kind="stable")[: round(sparsity * array.size)]
    pruned.flat[smallest] = 0
    return pruned


def public_model(name):
    """The path of one of ONNX Runtime's sparse test models. Skips the test where it is absent."""
    if not (PUBLIC_MODELS / name).exists():
        pytest.skip(f"{name} is not in {PUBLIC_MODELS}")
    return PUBLIC_MODELS / name


def run_ort(model, feeds=None):
    """The outputs of ONNX Runtime, on one thread and with no rewrites, for a model or a path."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False  # which assumes that dimensions of one name are equal
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds or {})


def assert_same(actual, expected, *, rtol=0.0, atol=0.0):
    """Shape, element type and values agree: exactly, unless a tolerance is given. NaN equals NaN.

    Lists and dicts are compared item by item.
    """
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple), f"a {type(actual).__name__}, not a list"
        assert len(actual) == len(expected), f"{len(actual)} items, not {len(expected)}"
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol=rtol, atol=atol)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
    assert actual.dtype == expected.dtype, f"element type {actual.dtype}, not {expected.dtype}"
    if expected.dtype.kind in "biuOUS":
        np.testing.assert_array_equal(actual, expected)
        return
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), rtol=rtol, atol=atol)
