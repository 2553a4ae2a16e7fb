"""Each operator that is left to onnx's evaluator, against ONNX Runtime at every version offered."""

import itertools

import numpy as np
import pytest

import ortlite
from ortlite.kernels.reference import REFERENCE_OPERATORS
from tests.support.operator_cases import (
    case,
    check_against_ort,
    f32,
    floats,
    ints,
    strings,
)

IMAGE = floats(2, 4, 5, 7)
WORDS = strings(["a b  c", "Monday", "", "x-y"])
ML = {"domain": "ai.onnx.ml"}


def signals():
    for op_type, periodic in itertools.product(("Blackman", "Hamming", "Hann"), (0, 1)):
        yield case(f"{op_type}Window", ints(9), periodic=periodic, until=28)
    for parts, inverse, onesided in ((1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 0, 1)):
        options = {"inverse": inverse, "onesided": onesided, "tolerance": 1e-4}
        yield case("DFT", floats(2, 6, 5, parts), until=19, **options)
        yield case("DFT", floats(2, 6, 5, parts), since=20, **options)
        yield case("DFT", floats(2, 6, 5, parts), ints(8), axis=2, until=19, **options)
        yield case("DFT", floats(2, 6, 5, parts), ints(4), ints(1), since=20, **options)
    yield case("MelWeightMatrix", ints(6), ints(64), ints(8000), f32(100), f32(3800))


def images():
    for corners in (0, 1):
        yield case("AffineGrid", floats(2, 2, 3), ints([2, 1, 3, 4]), align_corners=corners)
    yield case("CenterCropPad", IMAGE, ints([8, 2]), axes=[-2, 3])
    yield case("Col2Im", floats(2, 12, 15), ints([4, 5]), ints([2, 3]), pads=[0, 1, 0, 1])
    offsets, mask = floats(2, 8, 4, 6), floats(2, 4, 4, 6)
    yield case("DeformConv", IMAGE, floats(3, 4, 2, 2), offsets, floats(3), mask, tolerance=1e-4)


def losses():
    operands = (floats(3, 4, 2), ints([[0, 3], [1, 1], [2, 0]]), floats(4, low=0.1))
    for op_type in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        yield case(op_type, *operands[:2])
        for reduction in ("none", "sum", "mean"):
            yield case(op_type, *operands, reduction=reduction, ignore_index=1)


def text():
    yield case("StringConcat", WORDS, strings([["é"], [""]]))
    yield case("RegexFullMatch", WORDS, pattern="[a-z -]+")
    grams = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    grams |= {"ngram_counts": [0, 2], "ngram_indexes": [0, 1, 2, 3]}
    tokens = ints([[1, 2, 3, 1, 2], [3, 3, 1, 0, 2]])
    for mode in ("TF", "IDF", "TFIDF"):
        options = {"mode": mode, "weights": [0.5, 2.0, 3.0, 4.0], **grams}
        yield case("TfIdfVectorizer", tokens, pool_int64s=[1, 3, 1, 2, 3, 1], **options)
        words = strings(list("oabc"))[tokens]
        yield case("TfIdfVectorizer", words, pool_strings=list("acabca"), **options)


def features():
    gaps = f32([[1, np.nan, 3], [np.nan, 0, 2]])
    yield case("Imputer", gaps, imputed_value_floats=[7.0, 8, 9], replaced_value_float=np.nan, **ML)
    yield case("Imputer", ints([[0, 4]]), imputed_value_int64s=[7], replaced_value_int64=0, **ML)
    yield case("FeatureVectorizer", floats(2, 3), floats(2, 1), inputdimensions=[2, 2], **ML)
    yield case("OneHotEncoder", ints([[3], [9], [1]]), cats_int64s=[1, 3], **ML)
    yield case("OneHotEncoder", WORDS, cats_strings=["x-y", "Monday"], **ML)


def sequence_models():
    operands = (floats(2, 3, 5), floats(3, 1, 4), floats(3), floats(2, 3, 3))
    yield case("CausalConvWithState", *operands, activation="silu", outputs=2)
    options = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "tolerance": 1e-4}
    yield case("LinearAttention", *[floats(2, 3, 8)] * 3, outputs=2, **options)


def trees():
    tree = {"nodes_featureids": [0, 1], "nodes_modes": ints([0, 1], np.uint8)}
    tree |= {"nodes_splits": f32([0.5, -1]), "tree_roots": [0], "n_targets": 2}
    tree |= {"nodes_truenodeids": [1, 0], "nodes_trueleafs": [0, 1]}
    tree |= {"nodes_falsenodeids": [1, 2], "nodes_falseleafs": [1, 1]}
    tree |= {"leaf_targetids": [0, 1, 0], "leaf_weights": f32([2, 3, 5])}
    x = np.where(floats(12, 2, low=-1) < 0, np.nan, floats(12, 2))
    for aggregate in range(2):
        yield case("TreeEnsemble", x, aggregate_function=aggregate, **tree, **ML)


FAMILIES = (signals, images, losses, text, features, sequence_models, trees)
CASES = [each for family in FAMILIES for each in family()]


@pytest.mark.parametrize("each", CASES, ids=str)
def test_agrees_with_ort(each):
    check_against_ort(each)


def test_every_operator_that_ort_has_is_compared():
    # These have one version, which onnx's backend cases cover.
    unknown_to_ort = {"DequantizePacked", "GroupedMatMul", "Pack", "Unpack", "FlexAttention"}
    unknown_to_ort |= {"ImageDecoder", "Adagrad", "Adam", "Momentum"}
    offered = {op_type for domain in REFERENCE_OPERATORS.values() for op_type in domain}
    assert offered == {each.op_type for each in CASES} | unknown_to_ort


@pytest.mark.parametrize("attribute", ["post_transform", "aggregate_function"])
def test_what_the_evaluator_gets_wrong_is_refused(attribute):
    tree = next(trees())
    tree.attributes[attribute] = 2
    with pytest.raises(ortlite.Error, match="does not run a post_transform, or a minimum"):
        tree.run()


def test_a_size_from_values_is_held_to_the_allocation_limit():
    with pytest.raises(ortlite.Error, match=r"HannWindow node 'n'.*one allocation is limited"):
        case("HannWindow", ints(2**40)).run()


def test_the_evaluators_complaint_names_the_node():
    with pytest.raises(
        ortlite.Error, match=r"RegexFullMatch node 'n': onnx's ref.*'x0' string \(4,\)"
    ):
        case("RegexFullMatch", WORDS, pattern="(").run()
