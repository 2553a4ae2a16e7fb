"""The support vector machines of ai.onnx.ml. ONNX says little; the rest is ONNX Runtime's way."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy.activations import sigmoid
from ortlite.kernels.numpy.common import result_shape
from ortlite.kernels.numpy.ml import (
    DOMAIN,
    PostTransform,
    class_labels,
    linear_scores,
    transform_scores,
)
from ortlite.kernels.registry import kernel

KernelType = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_PIECE = 1 << 20  # rows times support vectors, which bounds the temporaries
# These three are libsvm's, so that the probabilities are scikit-learn's.
_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100
_TOLERANCE = 0.005


@kernel("SVMRegressor", domain=DOMAIN)
def svm_regressor(
    x: Array,
    *,
    coefficients: Array,
    rho: Array,
    n_supports: int = 0,
    support_vectors: Array | None = None,
    kernel_type: KernelType = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    one_class: int = 0,
    post_transform: PostTransform = "NONE",  # which ONNX Runtime ignores too
) -> Array:
    if n_supports:
        pieces = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
        scores = np.concatenate([each @ coefficients[:, None] for each in pieces]) + rho[0]
    else:
        scores = linear_scores(x, coefficients, [rho[0]])
    return np.asarray(np.where(scores > 0, 1, -1) if one_class else scores, np.float32)


@kernel("SVMClassifier", domain=DOMAIN)
def svm_classifier(
    x: Array,
    *,
    coefficients: Array,
    rho: Array,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    vectors_per_class: Sequence[int] = (),
    support_vectors: Array | None = None,
    kernel_type: KernelType = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: PostTransform = "NONE",
) -> tuple[Array, Array]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = linear_scores(x, coefficients, [rho[0]] * classes)
        chosen = scores.argmax(1)
        if classes == 2:
            best = scores.max(1)
            chosen[best >= 0.5 if coefficients.min() >= 0 else best > 0] = 1
        return labels[chosen], transform_scores(scores, post_transform)

    pairs = math.comb(classes, 2)
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ValueError(f"vectors_per_class needs a count for each of {classes} classes")
    if not len(prob_a) == len(prob_b) in (0, pairs) or not 0 < pairs <= len(rho):
        raise ValueError(
            f"rho, prob_a and prob_b need a value for each of {pairs} pairs of classes"
        )
    if coefficients.size != (classes - 1) * count:
        raise ValueError(f"it needs {classes - 1} coefficients for each of {count} support vectors")
    result_shape((len(np.atleast_2d(x)), classes, classes), np.dtype(np.float64))
    pieces = _similarities(x, support_vectors, count, kernel_type, kernel_params)
    weights = coefficients.reshape(classes - 1, count)
    scores = np.concatenate([_duels(each, weights, vectors_per_class) for each in pieces])
    scores += rho[:pairs]
    chosen = _against_each(scores > 0, classes).sum(2).argmax(1)
    if prob_a:
        wins = sigmoid(-(scores * prob_a + prob_b)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = _coupled(_against_each(wins, classes))
    elif classes == 2 and post_transform == "LOGISTIC":
        scores = np.hstack([-scores, scores])
    elif classes == 2:
        other = -scores if post_transform == "NONE" else 1 - scores
        return labels[chosen], np.hstack([other, scores]).astype(np.float32)
    return labels[chosen], transform_scores(scores, post_transform).astype(np.float32)


def _similarities(
    x: Array, flat: Array | None, count: int, kind: KernelType, parameters: Sequence[float]
) -> Iterator[Array]:
    """The kernel function of some rows at a time, with each support vector."""
    rows = np.atleast_2d(x)
    if rows.ndim != 2 or flat is None or flat.size != count * rows.shape[1]:
        raise ValueError(f"its {count} support vectors do not fit rows of shape {rows.shape[1:]}")
    gamma, offset, degree = parameters
    vectors = flat.reshape(count, -1)
    for piece in np.array_split(rows, math.ceil(len(rows) * count / _PIECE) or 1):
        match kind:
            case "LINEAR":
                yield piece @ vectors.T
            case "POLY":
                yield (gamma * (piece @ vectors.T) + offset) ** degree
            case "SIGMOID":
                yield np.tanh(gamma * (piece @ vectors.T) + offset)
            case "RBF":
                from scipy.spatial.distance import cdist

                yield np.exp(-gamma * cdist(piece, vectors, "sqeuclidean"))


def _duels(similarities: Array, weights: Array, vectors_per_class: Sequence[int]) -> Array:
    """A score for each pair of classes. A vector has a weight against each class but its own."""
    cuts = np.cumsum(vectors_per_class[:-1])
    owned = zip(np.split(similarities, cuts, 1), np.split(weights, cuts, 1), strict=True)
    sums = np.stack([values @ factors.T for values, factors in owned], 1)
    first, second = np.triu_indices(len(vectors_per_class), 1)
    return np.asarray(sums[:, first, second - 1] + sums[:, second, first])


def _against_each(wins: Array, classes: int) -> Array:
    """[rows, class, opponent], from how far the first class of each pair beats the second."""
    first, second = np.triu_indices(classes, 1)
    table = np.zeros((len(wins), classes, classes))
    table[:, first, second], table[:, second, first] = wins, 1 - wins
    return table


def _coupled(wins: Array) -> Array:
    """Each class's probability: the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp, a class at a time, over the p that add up to 1.
    """
    rows, classes, _ = wins.shape
    q = -wins * wins.swapaxes(1, 2)
    q[:, range(classes), range(classes)] = np.square(wins).sum(1)
    result = np.full((rows, classes), 1 / classes)
    moving = np.arange(rows)
    for _ in range(_MOST_SWEEPS):
        p = result[moving]
        slope = np.einsum("rij,rj->ri", q, p)
        error = np.abs(slope - (p * slope).sum(1, keepdims=True)).max(1)
        unsettled = ~(error < _TOLERANCE / classes)
        moving, p, q, slope = (each[unsettled] for each in (moving, p, q, slope))
        if not moving.size:
            break
        for n in range(classes):
            step = ((p * slope).sum(1) - slope[:, n]) / q[:, n, n]
            p[:, n] += step
            p /= 1 + step[:, None]
            slope = (slope + step[:, None] * q[:, n]) / (1 + step[:, None])
        result[moving] = p
    return result
