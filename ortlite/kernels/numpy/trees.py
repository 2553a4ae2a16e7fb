"""The tree ensembles of ai.onnx.ml. All rows descend all trees together, a level at a time."""

import math
from typing import Any, Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.common import result_shape
from ortlite.kernels.numpy.ml import DOMAIN, PostTransform, class_labels, transform_scores
from ortlite.kernels.registry import kernel

Aggregate = Literal["SUM", "AVERAGE", "MIN", "MAX"]

# Whether each test holds for a feature that is below, at or above its threshold, or is NaN.
_TESTS = {
    "LEAF": (False, False, False, False),
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
}
_VISITS = 1 << 16  # rows times trees in one piece, which bounds the temporaries


class _Forest:
    """The nodes of every tree, and what each leaf adds to each target."""

    def __init__(self, attributes: dict[str, Any], prefix: str, targets: int) -> None:
        def column(name: str, dtype: type) -> Array:
            return np.asarray(_values(attributes, name), dtype)

        trees, ids = column("nodes_treeids", np.int64), column("nodes_nodeids", np.int64)
        keys = (trees << 32) + ids
        order = keys.argsort()

        def find(tree: Array, node: Array) -> Array:
            wanted = (tree << 32) + node
            found: Array = order.take(keys.searchsorted(wanted, sorter=order), mode="clip")
            if (keys[found] != wanted).any():
                raise ValueError("a tree refers to a node that it does not have")
            return found

        modes = _values(attributes, "nodes_modes")
        if unknown := set(modes) - _TESTS.keys():
            raise ValueError(f"the node mode {min(unknown)!r} is none of {', '.join(_TESTS)}")
        outcomes = np.array([_TESTS[mode] for mode in modes])
        self.is_branch = np.asarray(outcomes.any(1))
        if (missing := column("nodes_missing_value_tracks_true", bool)).size:
            outcomes[:, 3] |= missing
        children = np.where(
            outcomes,
            column("nodes_truenodeids", np.int64)[:, None],
            column("nodes_falsenodeids", np.int64)[:, None],
        )
        self.children = find(
            trees[:, None], np.where(self.is_branch[:, None], children, ids[:, None])
        )
        self.roots = np.unique(trees, return_index=True)[1]
        self.features = column("nodes_featureids", np.int64)
        self.thresholds = column("nodes_values", np.float64)

        leaves = find(column(f"{prefix}_treeids", np.int64), column(f"{prefix}_nodeids", np.int64))
        votes = (leaves, column(f"{prefix}_ids", np.int64))
        self.weights = np.zeros(result_shape((len(keys), targets), self.thresholds.dtype))
        np.add.at(self.weights, votes, column(f"{prefix}_weights", np.float64))
        self.votes = np.zeros(self.weights.shape, bool)
        self.votes[votes] = True

    def scores(self, x: Array, aggregate: Aggregate = "SUM") -> Array:
        if x.ndim not in (1, 2):
            raise ValueError("the input must be [rows, features], or a single row")
        rows = np.atleast_2d(x)
        pieces = np.array_split(rows, math.ceil(len(rows) * len(self.roots) / _VISITS) or 1)
        return np.concatenate([self._aggregate(self._descend(each), aggregate) for each in pieces])

    def _descend(self, rows: Array) -> Array:
        """The leaf at which each row ends in each tree."""
        nodes = np.tile(self.roots, len(rows))
        moving = np.arange(len(nodes))
        for _ in range(len(self.is_branch)):
            moving = moving[self.is_branch[nodes[moving]]]
            if not moving.size:
                return nodes.reshape(len(rows), len(self.roots))
            here = nodes[moving]
            value = rows[moving // len(self.roots), self.features[here]]
            threshold = self.thresholds[here]
            outcome = 3 * np.isnan(value) + (value >= threshold) + (value > threshold)
            nodes[moving] = self.children[here, outcome]
        raise ValueError("a tree has a cycle")

    def _aggregate(self, leaves: Array, aggregate: Aggregate) -> Array:
        weights = self.weights[leaves]
        if aggregate in ("SUM", "AVERAGE"):
            return np.asarray(weights.sum(1) / (len(self.roots) if aggregate == "AVERAGE" else 1))
        extreme = np.fmin if aggregate == "MIN" else np.fmax
        return np.asarray(
            np.nan_to_num(extreme.reduce(np.where(self.votes[leaves], weights, np.nan), 1))
        )


def _values(attributes: dict[str, Any], name: str) -> Any:
    """A list, or its twin that holds float64 in a tensor."""
    return attributes.get(f"{name}_as_tensor", attributes.get(name, ()))


def _with_base(scores: Array, attributes: dict[str, Any]) -> Array:
    base = _values(attributes, "base_values")[: scores.shape[1]]
    return scores + base if len(base) else scores


@kernel("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int,
    aggregate_function: Aggregate = "SUM",
    post_transform: PostTransform = "NONE",
    **attributes: Any,
) -> Array:
    scores = _Forest(attributes, "target", n_targets).scores(x, aggregate_function)
    scores = _with_base(scores, attributes)
    if n_targets > 1 or post_transform == "PROBIT":  # as in ONNX Runtime
        scores = transform_scores(scores, post_transform)
    return scores.astype(np.float32)


@kernel("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    x: Array, *, post_transform: PostTransform = "NONE", **attributes: Any
) -> tuple[Array, Array]:
    labels = class_labels(
        *(_values(attributes, f"classlabels_{kind}") for kind in ("int64s", "strings"))
    )
    forest = _Forest(attributes, "class", len(labels))
    scores = forest.scores(x)
    if len(labels) != 2 or forest.votes.any(0).all():
        scores = _with_base(scores, attributes)
        return labels[scores.argmax(1)], transform_scores(scores, post_transform).astype(np.float32)

    # One score decides between two classes. ONNX leaves the rest open; this is ONNX Runtime's way.
    score = _with_base(scores.sum(1, keepdims=True), attributes).astype(np.float32)
    is_probability = forest.weights.min() >= 0
    both = np.hstack(
        [1 - score if is_probability and post_transform != "LOGISTIC" else -score, score]
    )
    if post_transform in ("LOGISTIC", "PROBIT"):
        both = transform_scores(both, post_transform)
    return labels[(score[:, 0] > (0.5 if is_probability else 0)).astype(np.intp)], both
