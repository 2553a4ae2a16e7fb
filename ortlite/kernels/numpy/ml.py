"""The linear models of ai.onnx.ml and the steps around them. Each takes sparse features too."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.kernels.numpy.activations import sigmoid
from ortlite.kernels.registry import dense_or_sparse, kernel
from ortlite.kernels.sparse.entries import Operand, combine, dense, map_entries
from ortlite.kernels.sparse.gather import gather
from ortlite.kernels.sparse.products import product
from ortlite.kernels.sparse.reductions import sum_entries
from ortlite.sparse.host import linear_entries, reshaped

DOMAIN = "ai.onnx.ml"

PostTransform = Literal["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]


@dense_or_sparse("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    x: Operand,
    *,
    coefficients: Array,
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: PostTransform = "NONE",
) -> tuple[Array, Array]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    scores = linear_scores(x, coefficients, intercepts)
    if scores.shape[1] == 1 and labels.size == 2:
        # One score decides between two classes. ONNX leaves the other open; this is ORT's choice.
        chosen = labels[(scores[:, 0] > 0).astype(np.intp)]
        if post_transform == "LOGISTIC":
            return chosen, transform_scores(np.hstack([-scores, scores]), post_transform)
        both = np.hstack([1 - scores, scores])
        return chosen, transform_scores(both, "PROBIT") if post_transform == "PROBIT" else both
    if scores.shape[1] != labels.size:
        raise ValueError(
            f"it has coefficients for {scores.shape[1]} classes, but {labels.size} labels"
        )
    return labels[scores.argmax(axis=1)], transform_scores(scores, post_transform)


@dense_or_sparse("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    x: Operand,
    *,
    coefficients: Array,
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: PostTransform = "NONE",
) -> Array:
    scores = linear_scores(x, coefficients, intercepts)
    if scores.shape[1] != targets:
        raise ValueError(f"it has coefficients for {scores.shape[1]} targets, not {targets}")
    if targets == 1 and post_transform != "PROBIT":  # as in ORT
        return scores
    return transform_scores(scores, post_transform)


@dense_or_sparse("Scaler", domain=DOMAIN)
def scaler(x: Operand, *, offset: Array | None = None, scale: Array | None = None) -> Operand:
    x = x if x.dtype == np.float64 else _as_float32(x)
    for function, terms in ((np.subtract, offset), (np.multiply, scale)):
        if terms is not None:
            if len(terms) != 1 and (len(terms),) != x.shape[-1:]:
                raise ValueError(
                    f"offset and scale need one value, or one for each feature, not {len(terms)}"
                )
            x = combine(function, x, np.asarray(terms, np.float32))
    return _as_float32(x)


@dense_or_sparse("Normalizer", domain=DOMAIN)
def normalizer(x: Operand, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Operand:
    rows = _as_rows(x)
    if norm == "MAX":
        norms = _row_maxima(rows)
    else:
        term = np.abs if norm == "L1" else np.square
        if isinstance(rows, SparseTensor):
            sums = sum_entries(rows, [1], term)
        else:
            sums = term(rows, dtype=np.float64).sum(axis=1, keepdims=True)
        norms = (sums if norm == "L1" else np.sqrt(sums)).astype(np.float32)
    return reshaped(combine(np.divide, rows, np.where(norms == 0, np.float32(1), norms)), x.shape)


@dense_or_sparse("Binarizer", domain=DOMAIN)
def binarizer(x: Operand, *, threshold: float = 0.0) -> Operand:
    return map_entries(lambda values: (values > threshold).astype(x.dtype), x)


@dense_or_sparse("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Operand, indices: Operand) -> Operand:
    chosen = dense(indices).reshape(-1)
    x = reshaped(x, (1, *x.shape)) if x.ndim == 1 else x
    return gather(x, chosen, -1) if isinstance(x, SparseTensor) else x.take(chosen, -1)


@kernel("ZipMap", domain=DOMAIN)
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = class_labels(classlabels_int64s, classlabels_strings).tolist()
    rows = dense(_as_rows(x))
    if rows.shape[1] != len(labels):
        raise ValueError(f"it has {len(labels)} labels, but each row has {rows.shape[1]} scores")
    return [dict(zip(labels, row.tolist(), strict=True)) for row in rows]


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if bool(integers) == bool(strings):
        raise ValueError("it needs class labels, either as integers or as strings")
    return np.array(integers, np.int64) if integers else np.array(strings, object)


def _as_float32(x: Operand) -> Operand:
    return x if x.dtype == np.float32 else map_entries(lambda v: v.astype(np.float32), x)


def _as_rows(x: Operand) -> Operand:
    if x.ndim not in (1, 2):
        raise ValueError("the input must be [rows, features], or a single row")
    return _as_float32(reshaped(x, (1, *x.shape)) if x.ndim == 1 else x)


def linear_scores(x: Operand, coefficients: Array, intercepts: Sequence[float]) -> Array:
    rows, weights = _as_rows(x), np.asarray(coefficients, np.float32)
    features = rows.shape[1]
    outputs = len(intercepts) or weights.size // max(features, 1)
    if outputs * features != weights.size:
        raise ValueError(
            f"its {weights.size} coefficients do not fit {features} features and {outputs} outputs"
        )
    scores = dense(product(rows, weights.reshape(outputs, features), transpose_b=True))
    if intercepts:
        scores += np.asarray(intercepts, np.float32)
    return scores


def _row_maxima(rows: Operand) -> Array:
    if not isinstance(rows, SparseTensor):
        return np.asarray(rows.max(axis=1, keepdims=True, initial=-np.inf))
    positions, values = linear_entries(rows)
    owners = positions // rows.shape[1]
    is_full = np.bincount(owners, minlength=rows.shape[0]) == rows.shape[1]
    maxima = np.where(is_full, np.float32(-np.inf), np.float32(0))
    np.maximum.at(maxima, owners, values)
    return maxima[:, None]


def transform_scores(scores: Array, post_transform: PostTransform) -> Array:
    if post_transform == "NONE":
        return scores
    if post_transform == "LOGISTIC":
        return sigmoid(scores)
    if post_transform == "PROBIT":
        from scipy import special

        return np.asarray(special.ndtri(scores))
    powers: Array = np.exp(scores - scores.max(axis=1, keepdims=True))
    if post_transform == "SOFTMAX_ZERO":
        powers[np.abs(scores) <= 1e-7] = 0
    powers /= powers.sum(axis=1, keepdims=True)
    return powers
