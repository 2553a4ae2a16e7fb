"""Tree ensembles, support vector machines and maps, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ortlite
from tests.support.models import assert_same, make_model, node, run_ort
from tests.support.operator_cases import case, check_against_ort, floats

ML = {"domain": "ai.onnx.ml"}


def forests():
    x = np.where(floats(12, 2, low=-1) < 0, np.nan, floats(12, 2))
    x[0] = [0.5, -1]  # on the thresholds

    forest = {"nodes_treeids": [0, 0, 0, 1, 1, 1], "nodes_nodeids": [0, 1, 2] * 2}
    forest |= {"nodes_featureids": [0, 0, 0, 1, 0, 0], "nodes_values": [0.5, 0, 0, -1, 0, 0]}
    forest |= {"nodes_modes": ["BRANCH_LT", "LEAF", "LEAF", "BRANCH_GTE", "LEAF", "LEAF"]}
    forest |= {"nodes_truenodeids": [1, 0, 0] * 2, "nodes_falsenodeids": [2, 0, 0] * 2}
    forest |= {"nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0], "until": 4, **ML}

    def leaves(prefix, ids, weights=(0.1, 0.3, 0.25, 0.45)):
        lists = {"treeids": [0, 0, 1, 1], "nodeids": [1, 2, 1, 2], "ids": ids, "weights": weights}
        return forest | {f"{prefix}_{name}": values for name, values in lists.items()}

    regressor = leaves("target", [0] * 4) | {"n_targets": 1, "base_values": [0.1]}
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        yield case("TreeEnsembleRegressor", x, aggregate_function=aggregate, **regressor)
    for transform in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        options = {"post_transform": transform, "outputs": 2}
        three = leaves("class", [0, 1, 2, 0]) | {"classlabels_strings": ["a", "b", "c"]}
        yield case("TreeEnsembleClassifier", x, **three, **options)
        for weights in ((0.1, 0.3, 0.25, 0.45), (-0.4, 0.3, 0.25, -0.1)):
            two = leaves("class", [0] * 4, weights) | {"classlabels_int64s": [0, 1]}
            yield case("TreeEnsembleClassifier", x, **two, **options)


@pytest.mark.parametrize("each", list(forests()), ids=str)
def test_forests_agree_with_ort(each):
    check_against_ort(each)


@pytest.mark.parametrize(
    ("child", "fault"), [(0, "has a cycle"), (7, "node that it does not have")]
)
def test_a_damaged_tree_is_refused(child, fault):
    forest = next(forests())
    forest.attributes["nodes_truenodeids"] = [child, 0, 0] * 2
    with pytest.raises(ortlite.Error, match=fault):
        forest.run()


def machines():
    x, transforms = floats(30, 3), ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")

    def numbers(count):
        return floats(count, low=-1, high=1).tolist()

    for kind in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        shared = {"kernel_type": kind, "kernel_params": [0.3, 0.5, 3.0], "tolerance": 1e-4, **ML}
        vectors = {"support_vectors": numbers(12), "coefficients": numbers(4), "n_supports": 4}
        yield case("SVMRegressor", x, rho=[0.2], **vectors, **shared)
        for counts in ([2, 3], [1, 3, 2], [2, 1, 4, 1, 3]):
            classes, total = len(counts), sum(counts)
            pairs = classes * (classes - 1) // 2
            fit = {"vectors_per_class": counts, "support_vectors": numbers(3 * total), **shared}
            fit |= {"coefficients": numbers((classes - 1) * total), "rho": numbers(pairs)}
            fit |= {"classlabels_strings": list("abcde"[:classes]), "outputs": 2}
            sigmoids = {"prob_a": [-2.0] * pairs, "prob_b": numbers(pairs)}
            for transform in transforms if kind == "RBF" else transforms[:1]:
                yield case("SVMClassifier", x, post_transform=transform, **fit)
                yield case("SVMClassifier", x, post_transform=transform, **fit, **sigmoids)
    linear = {"rho": [0.2], "kernel_params": [0.0] * 3, **ML}
    yield case("SVMRegressor", x, coefficients=numbers(3), n_supports=0, **linear)
    for labels in ([4, 7], [4, 7, 9]):
        fit = {"coefficients": numbers(3 * len(labels)), "classlabels_ints": labels, "outputs": 2}
        yield case("SVMClassifier", x, post_transform="LOGISTIC", **fit, **linear)


@pytest.mark.parametrize("each", list(machines()), ids=str)
def test_support_vector_machines_agree_with_ort(each):
    check_against_ort(each)


def test_dict_vectorizer_agrees_with_ort():
    value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    only = node("DictVectorizer", "x", string_vocabulary=["a", "b", "c"], **ML)
    model = make_model([only], {"x": helper.make_map_type_proto(TensorProto.STRING, value)})
    feeds = {"x": {"c": 1.5, "z": 4.0, "a": -2.0}}
    assert_same(ortlite.InferenceSession(model).run(None, feeds), run_ort(model, feeds))


FEW = {"n_estimators": 3, "max_depth": 3, "random_state": 0}
ESTIMATORS = {
    "tree": ("tree", "DecisionTreeClassifier", {"max_depth": 3, "random_state": 0}),
    "forest": ("ensemble", "RandomForestClassifier", FEW),
    "boosting": ("ensemble", "GradientBoostingClassifier", FEW),
    "forest regression": ("ensemble", "RandomForestRegressor", FEW),
    "boosting regression": ("ensemble", "GradientBoostingRegressor", FEW),
    "svc": ("svm", "SVC", {}),
    "svc with probabilities": (
        "svm",
        "SVC",
        {"kernel": "poly", "probability": True, "random_state": 0},
    ),
    "svc, one against one": ("svm", "SVC", {"kernel": "linear", "decision_function_shape": "ovo"}),
    "nu svc": ("svm", "NuSVC", {"nu": 0.1, "probability": True, "random_state": 0}),
    "svr": ("svm", "SVR", {"kernel": "sigmoid"}),
    "one class": ("svm", "OneClassSVM", {}),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_scikit_learn_models_agree_with_ort(version, classes, name):
    skl2onnx = pytest.importorskip("skl2onnx")
    x = floats(40, 4)
    labels = 10 + (x[:, 0] + x[:, 1] > 0) + (classes > 2) * (x[:, 2] > 1)
    module, class_name, options = ESTIMATORS[name]
    estimator = getattr(pytest.importorskip(f"sklearn.{module}"), class_name)(**options)
    estimator.fit(x, labels)
    model = skl2onnx.to_onnx(estimator, x, target_opset={"": 17, "ai.onnx.ml": version})
    for opset in model.opset_import:
        opset.version = version if opset.domain else opset.version
    feeds = {"X": floats(9, 4)}
    session = ortlite.InferenceSession(model)
    assert "reference" not in {row.kind for row in session.explain()}
    assert_same(session.run(None, feeds), run_ort(model, feeds), rtol=1e-4, atol=1e-4)
