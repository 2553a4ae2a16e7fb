import numpy as np
import pytest
import scipy.special
import scipy.stats

import ortlite
from ortlite.compress import compare
from tests.support.compression import normal
from tests.support.models import parse_model

X = normal(1, 90, 12)
W = normal(2, 12, 7)
OTHER = W + normal(3, 12, 7, scale=0.4)
OLD, NEW = X.astype(float) @ W, X.astype(float) @ OTHER


def report(output, last="Identity", second=OTHER, kind="float[n, 7]", scale=1, **options):
    text = f"g (float[n, 12] x) => ({kind} {output}) {{ p = MatMul(x, w) {output} = {last}(p) }}"
    return compare(
        *(parse_model(text, {"w": w * scale}) for w in (W, second)), [{"x": X}], **options
    )


@pytest.mark.parametrize(("output", "last"), [("logits", "Identity"), ("y", "Softmax")])
def test_classes(output, last):
    (agreement,) = report(output, last).agreements
    chances, chosen = scipy.special.softmax(OLD, axis=1), NEW.argmax(axis=1)
    assert agreement.kind == "classes"
    assert agreement.figures["same_top_class"] == np.mean(OLD.argmax(axis=1) == chosen) < 1
    lost = chances.max(axis=1) - chances[np.arange(90), chosen]
    least = (1 - agreement.figures["same_top_class"]) / 4
    assert agreement.loss == pytest.approx(max(lost.mean(), least), rel=1e-4)


def test_changed_classes_count_though_the_scores_are_close():
    (agreement,) = report("logits", scale=0.001).agreements
    assert agreement.loss == pytest.approx(np.mean(OLD.argmax(axis=1) != NEW.argmax(axis=1)) / 4)


@pytest.mark.parametrize("last", ["Identity", "ArgMax<axis = 1>"])
def test_losing_a_rare_class_is_a_great_loss(last):
    x = np.stack([np.linspace(2, 3, 400), np.zeros(400)], 1).astype(np.float32)
    x[[50, 300], 1] = 100
    text = f"g (float[n, 2] x) => (classes) {{ p = MatMul(x, w) classes = {last}(p) }}"
    models = (parse_model(text, {"w": np.diag(np.float32([1, rare]))}) for rare in (1, 0))
    assert compare(*models, [{"x": x}]).agreements[0].loss == pytest.approx(1 / 3)


def test_scores_after_a_sigmoid_each_count():
    assert report("probabilities", "Sigmoid").agreements[0].kind == "values"


def test_a_mask_with_holes_is_not_padding():
    text = "g (float[n, 12] x, bool[n, 12] mask) => (y) { p = Mul(x, w) y = Where(mask, x, p) }"
    mask = normal(4, 90, 12) > 0
    models = (parse_model(text, {"w": np.float32(w)}) for w in (1, 0))
    (agreement,) = compare(*models, [{"x": X, "mask": mask}]).agreements
    assert agreement.loss == pytest.approx(np.linalg.norm(X[~mask]) / np.linalg.norm(X))


def test_a_last_axis_that_varies_holds_no_embedding():
    model = parse_model("g (float[n, 4, t] x) => (hidden) { hidden = Abs(x) }")
    feeds = [{"x": normal(length, 5, 4, length)} for length in (6, 9)]
    assert compare(model, model, feeds).agreements[0].kind == "values"


def test_embeddings_of_another_width_need_a_new_index():
    assert report("embedding", second=W[:, :5], kind="float[n, d]").rebuild_index


def test_embeddings():
    result = report("sentence_embedding")
    old, new = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (OLD, NEW))
    pairs = np.triu_indices(90, 1)
    rank = scipy.stats.spearmanr((old @ old.T)[pairs], (new @ new.T)[pairs]).statistic
    (agreement,) = result.agreements
    assert agreement.figures["cosine"] == pytest.approx((old * new).sum(axis=1).mean(), rel=1e-5)
    assert agreement.loss == pytest.approx(1 - rank, rel=1e-3)
    assert result.rebuild_index
    assert not report("sentence_embedding", second=W).rebuild_index


def test_an_output_of_unknown_meaning_is_judged_by_its_values():
    (agreement,) = report("y").agreements
    assert agreement.loss == pytest.approx(np.linalg.norm(NEW - OLD) / np.linalg.norm(OLD))
    assert report("y", outputs="classes").agreements[0].kind == "classes"


def test_labels():
    (agreement,) = report("y", "ArgMax<axis = 1>", kind="int64[n, 1]").agreements
    assert agreement.loss == pytest.approx(np.mean(OLD.argmax(axis=1) != NEW.argmax(axis=1)))


@pytest.mark.parametrize("output", ["logits", "embedding", "y"])
def test_nan_is_within_no_budget(output):
    broken = W.copy()
    broken[3, 4] = np.nan
    assert report(output, second=broken).agreements[0].loss == np.inf


def test_models_that_do_not_match_are_refused():
    def model(source, result):
        return parse_model(
            f"g (float[n, 12] {source}) => ({result}) {{ {result} = Abs({source}) }}"
        )

    with pytest.raises(ortlite.Error, match="different inputs"):
        compare(model("x", "y"), model("z", "y"), [{"x": X}])
    with pytest.raises(ortlite.Error, match="no output 'y'"):
        compare(model("x", "y"), model("x", "z"), [{"x": X}])
