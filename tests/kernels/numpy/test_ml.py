import numpy as np
import pytest
import scipy.sparse

import ortlite
from tests.support.models import assert_same, make_model, node, run_ort

X = np.array([[1, 0, -2], [0, 0, 0], [-3, -0.5, -1], [0, -1, 0], [0, 4, 2]], np.float32)
THREE = {
    "coefficients": [0.1, 0.2, 0.0, -0.1, 0.0, 0.05, 0.0, 0.1, 0.1],
    "intercepts": [0.5, 0.0, 0.25],
}
ONE = {"coefficients": [0.1, 0.05, 0.1], "intercepts": [0.25]}
TRANSFORMS = [{"post_transform": name} for name in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")]

CASES = [
    *(("LinearClassifier", THREE | each | {"classlabels_ints": [5, 3, 9]}) for each in TRANSFORMS),
    *(
        ("LinearClassifier", ONE | each | {"classlabels_strings": ["no", "yes"]})
        for each in TRANSFORMS
    ),
    *(("LinearRegressor", THREE | each | {"targets": 3}) for each in TRANSFORMS),
    *(("LinearRegressor", ONE | each) for each in TRANSFORMS),
    ("LinearRegressor", {"coefficients": ONE["coefficients"]}),
    ("Scaler", {"offset": [1.0, 0.0, 2.0], "scale": [2.0, 3.0, 0.5]}),
    ("Scaler", {"offset": [0.0], "scale": [0.25]}),
    *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", {"threshold": 1.0}),
    ("Binarizer", {"threshold": -0.75}),
]


def model_of(op_type, attributes, x=X):
    outputs = ["label", "y"] if op_type == "LinearClassifier" else ["y"]
    return make_model(
        [node(op_type, "x", outputs, domain="ai.onnx.ml", **attributes)], {"x": x}, outputs
    )


@pytest.mark.parametrize(("op_type", "attributes"), CASES)
def test_agrees_with_ort_dense_and_sparse(op_type, attributes):
    model = model_of(op_type, attributes)
    expected, session = run_ort(model, {"x": X}), ortlite.InferenceSession(model)
    for x in (X, scipy.sparse.csr_array(X)):
        assert_same(session.run(None, {"x": x}), expected, rtol=1e-5, atol=1e-6)
    assert [row.kind for row in session.explain()] == ["sparse"]


@pytest.mark.parametrize("x", [X.astype(np.float64), X.astype(np.int64), X[0]])
@pytest.mark.parametrize("case", [CASES[2], CASES[17], CASES[21]])
def test_other_types_and_a_single_row(case, x):
    model = model_of(*case, x)
    results = ortlite.InferenceSession(model).run(None, {"x": x})
    assert_same(results, run_ort(model, {"x": x}), rtol=1e-5, atol=1e-6)


def test_probit():
    model = model_of("LinearRegressor", {"coefficients": [1.0, 0, 0], "post_transform": "PROBIT"})
    x = np.zeros_like(X)
    x[:, 0] = [0.5, 0.8413447, 0.1586553, 0.9772499, 0.5]
    (y,) = ortlite.InferenceSession(model).run(None, {"x": x})
    assert_same(y[:, 0], np.float32([0, 1, -1, 2, 0]), atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("LinearClassifier", THREE | {"classlabels_ints": [1, 2]}, "3 classes, but 2 labels"),
        ("LinearClassifier", THREE, "class labels"),
        ("LinearRegressor", {"coefficients": [1.0] * 4}, "4 coefficients do not fit 3 features"),
        ("Scaler", {"scale": [1.0, 2.0]}, "one for each feature"),
        ("Normalizer", {"norm": "L3"}, "norm='L3'"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "2 labels, but each row has 3"),
    ],
)
def test_faults_are_named(op_type, attributes, message):
    with pytest.raises(ortlite.Error, match=message):
        ortlite.InferenceSession(model_of(op_type, attributes)).run(None, {"x": X})


@pytest.mark.parametrize("labels", [[0, 1], ["a", "b", "c"]])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_logistic_regression_from_scikit_learn(labels, in_pipeline):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import feature_selection, linear_model, pipeline, preprocessing

    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((60, 25), density=0.2, dtype=np.float32, rng=rng).toarray()
    estimator = linear_model.LogisticRegression()
    if in_pipeline:
        steps = (
            preprocessing.MaxAbsScaler(),
            feature_selection.SelectKBest(k=9),
            preprocessing.Normalizer(),
        )
        estimator = pipeline.make_pipeline(*steps, estimator)
    model = skl2onnx.to_onnx(estimator.fit(x, rng.choice(labels, 60)), x[:1])
    session = ortlite.InferenceSession(model)
    for feed in (x, scipy.sparse.csr_matrix(x)):
        assert_same(session.run(None, {"X": feed}), run_ort(model, {"X": x}), atol=1e-6)
    assert not [row for row in session.explain() if row.kind == "reference" or "copy" in row.reason]
