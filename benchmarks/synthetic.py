"""Models of one product, with seeded weights."""

from pathlib import Path

import numpy as np
import onnx
import scipy.sparse
from onnx import helper, numpy_helper

from benchmarks.cache import cached
from ortlite.tools.pruning import prune_by_magnitude

BERT_WEIGHT_SHAPES = [(768, 768), (768, 3072), (3072, 768)]


def product(
    shape: tuple[int, int], sparsity: float, block: tuple[int, int] = (1, 1), dtype: str = "float32"
) -> onnx.ModelProto:
    """`y = x @ weight`, where the weight is a dense initializer pruned in blocks."""
    weight = np.random.default_rng(shape).standard_normal(shape, np.float32)
    model = _product_without_weight(shape, dtype)
    pruned = prune_by_magnitude(weight, sparsity, block).astype(dtype)
    model.graph.initializer.append(numpy_helper.from_array(pruned, "weight"))
    return model


def huge_product(size: int, entries: int) -> tuple[Path, scipy.sparse.coo_array]:
    """The file of a product with a square sparse initializer, and that weight."""
    random = np.random.default_rng(0)
    positions = np.sort(random.choice(size * size, entries, replace=False))
    values = random.standard_normal(entries, np.float32)

    def build() -> onnx.ModelProto:
        model = _product_without_weight((size, size))
        parts = numpy_helper.from_array(values, "weight"), numpy_helper.from_array(positions)
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (size, size)))
        return model

    weight = scipy.sparse.coo_array((values, np.divmod(positions, size)), (size, size))
    return cached(f"product-{size}-{entries}", build), weight


def product_feeds(rows: int, features: int, dtype: str = "float32") -> dict[str, np.ndarray]:
    x = np.random.default_rng(rows).standard_normal((rows, features), np.float32)
    return {"x": x.astype(dtype)}


def _product_without_weight(shape: tuple[int, int], dtype: str = "float32") -> onnx.ModelProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (
        helper.make_tensor_value_info(name, element_type, ["rows", size])
        for name, size in zip("xy", shape, strict=True)
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weight"], ["y"])], "product", [x], [y]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
