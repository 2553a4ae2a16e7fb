"""Single operators that run outside the fused regions, at the sizes that real models give them."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from benchmarks.cache import cached
from benchmarks.figures import Figure, beside_ort

NODES, EDGES, FEATURES = 100_000, 1_000_000, 64

Arrays = dict[str, np.ndarray]
Graph = tuple[list, Arrays, Arrays]  # nodes, feeds and constants


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32) - 0.5


def _edges() -> np.ndarray:
    return np.random.default_rng(0).integers(NODES, size=(EDGES, 1))


def _single(op_type: str, feeds: Arrays, constants: Arrays, outputs=("y",), **attributes) -> Graph:
    node = helper.make_node(op_type, [*feeds, *constants], outputs, **attributes)
    return [node], feeds, constants


def _expanded(build: Callable[[], Graph]) -> Graph:
    """With the edges repeated along the features, as PyTorch Geometric exports them."""
    (node,), feeds, _ = build()
    node.input[1] = "expanded"
    expand = helper.make_node("Expand", ["edges", "shape"], ["expanded"])
    return [expand, node], feeds, {"shape": np.array([EDGES, FEATURES])}


def _scatter(op_type: str, reduction: str) -> Graph:
    feeds = {"x": _floats(NODES, FEATURES), "edges": _edges(), "updates": _floats(EDGES, FEATURES)}
    return _single(op_type, feeds, {}, reduction=reduction)


def _gather(op_type: str) -> Graph:
    return _single(op_type, {"x": _floats(NODES, FEATURES), "edges": _edges()}, {})


def _top_k(rows: int, length: int, count: int) -> Graph:
    return _single("TopK", {"x": _floats(rows, length)}, {"k": np.array([count])}, ("y", "places"))


def _running_sum(axis: int) -> Graph:
    return _single("CumSum", {"x": _floats(512, 4096)}, {"axis": np.array(axis)})


def _best_class() -> Graph:
    """Of each pixel, as a segmentation ends."""
    return _single("ArgMax", {"x": _floats(1, 21, 512, 512)}, {}, axis=1)


def _suppression(classes: int, boxes: int, least_score: float) -> Graph:
    feeds = {"boxes": _floats(1, boxes, 4) + 0.5, "scores": _floats(1, classes, boxes) + 0.5}
    feeds["boxes"][..., 2:] /= 3
    limits = {"most": np.array([100]), "iou": np.float32([0.5]), "least": np.float32([least_score])}
    return _single("NonMaxSuppression", feeds, limits, center_point_box=1)


def _lstm(steps: int, batch: int, hidden: int) -> Graph:
    weights = {name: _floats(1, 4 * hidden, hidden) / 10 for name in "wr"}
    return _single("LSTM", {"x": _floats(steps, batch, hidden)}, weights, hidden_size=hidden)


def _measure(name: str, build: Callable[[], Graph], at_least: float | None) -> Figure:
    nodes, feeds, constants = build()
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(key) for key in nodes[-1].output]
    initializers = [numpy_helper.from_array(x, key) for key, x in constants.items()]
    graph = helper.make_graph(nodes, name, inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return beside_ort(cached(f"operator-{name}", lambda: model), feeds, at_least=at_least)


_GRAPHS: dict[str, tuple[Callable[[], Graph], float | None]] = {
    "scatter-elements-add": (partial(_expanded, partial(_scatter, "ScatterElements", "add")), 10),
    "scatter-elements-max": (partial(_expanded, partial(_scatter, "ScatterElements", "max")), 10),
    "scatter-nd-add": (partial(_scatter, "ScatterND", "add"), 1),
    "scatter-nd-none": (partial(_scatter, "ScatterND", "none"), None),
    "gather": (partial(_gather, "Gather"), None),
    "gather-elements": (partial(_expanded, partial(_gather, "GatherElements")), 2),
    "gather-nd": (partial(_gather, "GatherND"), None),
    "top-50-of-a-vocabulary": (partial(_top_k, 8, 50_000, 50), 1),
    "top-20-neighbours": (partial(_top_k, 1024, 1024, 20), 1),
    "running-sum-down-columns": (partial(_running_sum, 0), None),
    "best-class-of-each-pixel": (_best_class, None),
    "suppression-80-classes": (partial(_suppression, 80, 8400, 0.99), None),
    "suppression-of-proposals": (partial(_suppression, 1, 6000, 0.0), None),
    "lstm-1x200": (partial(_lstm, 200, 1, 128), None),
    "lstm-32x50": (partial(_lstm, 50, 32, 256), None),
}

CASES = {name: partial(_measure, name, *row) for name, row in _GRAPHS.items()}
