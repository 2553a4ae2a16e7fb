"""The attention kernel against float64, where keys come in several blocks."""

import itertools

import numpy as np
import pytest
from scipy import special

import ortlite
from ortlite.kernels.cpu.products import attention
from tests.support.models import assert_same, make_model, node
from tests.support.twins import any_shape, check_twin, kernels

pytestmark = pytest.mark.usefixtures("guard_pages", "target")

LOWEST = np.finfo(np.float32).min
SOFTMAX = [node("Softmax", "scores", "p")]
GUARDED = [
    node("Softmax", "scores", "maybe"),
    node("IsNaN", "maybe", "lost"),
    node("Where", "lost guard maybe", "p"),
]


def operands(queries=21, keys=557, depth=19, width=8):
    rng = np.random.default_rng(keys)
    shapes = {"q": (queries, depth), "k": (depth, keys), "v": (keys, width)}
    feeds = {name: rng.standard_normal((2, *shape), np.float32) for name, shape in shapes.items()}
    return feeds | {"mask": np.zeros((2, queries, keys), np.float32)}


def check(feeds, middle=SOFTMAX, weights_of=lambda p: p, guard=0.0, flipped=False):
    q, k, v, mask = (feeds[name].astype(float) for name in ("q", "k", "v", "mask"))
    with np.errstate(invalid="ignore"):
        weights = weights_of(special.softmax(q @ k + mask, -1).astype(np.float32))
        expected = (weights[..., None] * v[:, None]).sum(2).astype(np.float32)
    nodes = [
        node("Transpose", "v", "values", perm=[0, 2, 1] if flipped else [0, 1, 2]),
        node("MatMul", "q k", "raw"),
        node("Add", "raw mask", "scores"),
        *middle,
        node("MatMul", "p values"),
    ]
    if flipped:
        feeds = feeds | {"v": feeds["v"].transpose(0, 2, 1).copy()}
    model = make_model(nodes, any_shape(feeds), ["y"], {"guard": np.float32(guard)})
    session = ortlite.InferenceSession(model)
    assert_same(session.run(None, feeds), [expected], rtol=2e-5, atol=2e-5)
    assert kernels(session.explain()) == ["Attention"]


@pytest.mark.parametrize("keys", [1, 2, 95, 96, 97, 511, 512, 513, 5000])
def test_counts_of_keys_around_a_block(keys):
    check(operands(keys=keys))


@pytest.mark.parametrize(
    ("queries", "depth", "width"),
    [(1, 1, 1), (67, 99, 3), (49, 7, 100), (64, 15, 4), (64, 16, 4), (64, 32, 4)],
)
def test_other_sizes(queries, depth, width):
    check(operands(queries, 110, depth, width))


@pytest.mark.parametrize("queries", [*range(9, 65, 7), 64, 128, 300])
def test_counts_of_queries_around_a_strip(queries):
    feeds = operands(queries, keys=518)
    feeds["mask"] += np.random.default_rng(0).choice([0, -1, LOWEST], feeds["mask"].shape)
    check(feeds)


@pytest.mark.parametrize("steps", [1, 20])
def test_short_and_long_adjustments_of_the_scores(steps):
    feeds = operands(queries=128, keys=518)
    feeds["mask"] += np.random.default_rng(0).standard_normal(feeds["mask"].shape) / steps
    names = [*(f"step{n}" for n in range(steps)), "scores"]
    scoring = [node("Sub", f"{name} mask", after) for name, after in itertools.pairwise(names)]
    nodes = [node("MatMul", "q k", "step0"), *scoring, *SOFTMAX, node("MatMul", "p v")]
    rows = check_twin(make_model(nodes, any_shape(feeds)), feeds, rtol=2e-5, atol=2e-5)
    assert kernels(rows) == ["Attention"]


@pytest.mark.parametrize("slope", [-0.9, -0.02, 0.02, 0.9])
def test_scores_that_rise_or_fall_from_block_to_block(slope):
    feeds = operands()
    feeds["mask"] += slope * np.arange(557)
    check(feeds)


@pytest.mark.parametrize("level", [-3e6, -22716.0, -1e4, -90.0, 90.0, 1e4, 22710.0, 3e6])
def test_scores_far_from_zero_keep_their_digits(level):
    """Some queries' peaks pass the level from which they are taken off the scores."""
    feeds = operands(keys=1100)
    feeds["q"][:] = 0
    steps = np.random.default_rng(0).integers(-24, 4, feeds["mask"].shape) + np.arange(1100) // 100
    feeds["mask"] += level + steps / 4 + np.arange(21)[:, None] % 4
    check(feeds)


def test_one_key_whose_value_is_nearly_the_largest():
    feeds = operands(queries=64, keys=1)
    feeds["v"][:] = 3.3e38
    check(feeds)


@pytest.mark.parametrize("level", [-1e4, 0.0, 50.0, 1e9])
def test_a_hidden_key_has_no_weight_at_all(level):
    feeds = operands()
    feeds["mask"] += level
    feeds["mask"][:, :, 7], feeds["v"][:, 7] = -np.inf, 1e38
    feeds["q"][:] = 0
    check(feeds)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4])
def test_padding_on_either_side_and_a_causal_mask(hidden):
    feeds = operands(queries=557)
    feeds["mask"][0, :, :100] = feeds["mask"][0, :, 150:] = hidden
    feeds["mask"][1][np.triu_indices(557, 1)] = hidden
    check(feeds)


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_hidden_key_that_is_not_finite_still_counts(name, value, flipped):
    feeds = operands()
    feeds["mask"][:, :, 90:] = -np.inf
    by_key = feeds["k"].transpose(0, 2, 1) if name == "k" else feeds["v"]
    by_key[0, 556, -1] = by_key[1, 93, 0] = value
    check(feeds, flipped=flipped)


@pytest.mark.parametrize("shown", [1, 90, 91, 96, 97, 506, 507, 512, 513, 551, 552])
@pytest.mark.parametrize("queries", [1, 21])
def test_padding_that_starts_anywhere(shown, queries):
    feeds = operands()
    feeds["mask"] = feeds["mask"][:, :queries]
    feeds["mask"][:, :, shown:] = LOWEST
    check(feeds)


@pytest.mark.parametrize(("query", "key"), [(2.0**110, 2.0**10), (2.0**10, 2.0**110)])
def test_a_score_that_outweighs_its_mask(query, key):
    feeds = operands(depth=2)
    feeds["mask"][:, :, 100:] = -(2.0**119)
    feeds["q"][:, :, 0] = feeds["k"][:, 0] = 0
    feeds["q"][0, 20, 0], feeds["k"][0, 0, 555] = query, key
    check(feeds)


@pytest.mark.parametrize("again", [511, 512, 513, 611, 612])
def test_a_key_that_is_shown_after_buried_ones(again):
    feeds = operands(keys=700)
    feeds["mask"][:, :, 100:again] = feeds["mask"][:, :, again + 1 :] = LOWEST
    check(feeds)


def test_a_query_to_which_every_key_is_hidden_takes_the_least_hidden():
    feeds = operands()
    feeds["mask"][:, :, 100:] = feeds["mask"][0, 20] = LOWEST
    feeds["mask"][0, 20, 530] = LOWEST / 2
    check(feeds)


@pytest.mark.parametrize(
    "scoring",
    [
        [node("Mul", "raw raw", "square"), node("Mul", "square mask", "scores")],
        [node("Abs", "raw", "size"), node("Mul", "size mask", "scores")],
        [node("Mul", "raw mask", "scores")],
    ],
)
def test_a_mask_that_buries_only_large_scores(scoring):
    feeds = operands()
    feeds["mask"][:, :, 100:], feeds["k"][:, :, 150:] = -(2.0**20), 0
    nodes = [node("MatMul", "q k", "raw"), *scoring, *SOFTMAX, node("MatMul", "p v")]
    feeds |= {name: np.round(feeds[name]) for name in "qk"}
    rows = check_twin(make_model(nodes, any_shape(feeds)), feeds, rtol=2e-5, atol=2e-5)
    assert kernels(rows) == ["Attention"]


def undefined_rows():
    feeds = operands()
    feeds["mask"][0, 3], feeds["mask"][0, 20, 7], feeds["mask"][1, 9, 552] = -np.inf, np.inf, np.nan
    return feeds


def test_a_query_whose_softmax_is_undefined():
    check(undefined_rows())


@pytest.mark.parametrize("guard", [0.0, 0.25])
def test_a_literal_in_the_place_of_nan(guard):
    feeds = undefined_rows()
    feeds["v"][0, 11, 2] = np.inf
    check(feeds, GUARDED, lambda p: np.where(np.isnan(p), guard, p), guard)


def test_more_than_a_softmax_between_the_products():
    check(operands(), [node("Softmax", "scores", "soft"), node("Tanh", "soft", "p")], np.tanh)


def cached(queries=3, keys=37, depth=5, width=8):
    """Each key's features are adjacent, as in a decoder's cache."""
    feeds = operands(queries, keys, depth, width)
    return feeds | {"k": feeds["k"].transpose(0, 2, 1).copy().transpose(0, 2, 1)}


@pytest.mark.parametrize("sizes", [(1, 1, 5, 8), (8, 16, 5, 8), (3, 1001, 5, 8), (2, 17, 32, 131)])
def test_few_queries(sizes):
    feeds = cached(*sizes)
    feeds["mask"] += np.random.default_rng(0).choice([0, -1, LOWEST], feeds["mask"].shape)
    check(feeds)
    check(feeds | {"mask": np.ones_like(feeds["mask"][:1, :, :1])})


def test_few_queries_and_values_that_are_not_finite():
    feeds = cached(queries=4)
    feeds["mask"][:, :, 30:] = feeds["mask"][0, 0] = -np.inf
    feeds["mask"][0, 1, 7], feeds["mask"][0, 2, 36] = np.inf, np.nan
    feeds["v"][1, 36, 2] = np.inf
    check(feeds)
    check(feeds, GUARDED, lambda p: np.where(np.isnan(p), 0.25, p), 0.25)


def scaled(op_type, suffix=""):
    return [
        node("MatMul", "q k" if not suffix else "y k", f"raw{suffix}"),
        node(op_type, f"raw{suffix} factor{suffix}", f"scaled{suffix}"),
        node("Add", f"scaled{suffix} mask", f"scores{suffix}"),
        node("Softmax", f"scores{suffix}", f"p{suffix}"),
        node("MatMul", f"p{suffix} v", f"y{suffix}"),
    ]


def attended(feeds, factor):
    q, k, v, mask = (feeds[name].astype(float) for name in ("q", "k", "v", "mask"))
    return special.softmax(q @ k * factor + mask, -1) @ v


@pytest.mark.parametrize("make", [operands, cached])
@pytest.mark.parametrize("op_type", ["Mul", "Div"])
@pytest.mark.parametrize("factors", [(0.125, 0.3), (-0.5, 3.0), (0.01, 1.0)])
def test_each_layer_has_a_scale_of_its_own(make, op_type, factors):
    feeds = make(depth=8)
    feeds["mask"][:, :, 20:] = LOWEST
    literals = np.float32(factors) ** (1 if op_type == "Mul" else -1)
    constants = dict(zip(("factor", "factor2"), literals, strict=True))
    nodes = scaled(op_type) + scaled(op_type, "2")
    session = ortlite.InferenceSession(make_model(nodes, any_shape(feeds), ["y2"], constants))
    expected = attended(feeds | {"q": attended(feeds, factors[0])}, factors[1])
    assert_same(session.run(None, feeds), [expected.astype(np.float32)], rtol=2e-5, atol=2e-5)
    assert kernels(session.explain()) == ["Attention"] * 2


@pytest.mark.parametrize(
    ("op_type", "inputs", "literal"),
    [("Mul", "raw factor", 0.25), ("Mul", "factor raw", 0.25), ("Div", "raw factor", 4)],
)
def test_the_queries_take_a_scale_however_it_is_spelled(op_type, inputs, literal, monkeypatch):
    splits, split_scale = [], attention.split_scale

    def watched(expression):
        splits.append(split_scale(expression))
        return splits[-1]

    monkeypatch.setattr(attention, "split_scale", watched)
    feeds, nodes = operands(), scaled(op_type)
    nodes[1] = node(op_type, inputs, "scaled")
    model = make_model(nodes, any_shape(feeds), ["y"], {"factor": np.float32(literal)})
    expected = attended(feeds, 0.25).astype(np.float32)
    assert_same(ortlite.InferenceSession(model).run(None, feeds), [expected], rtol=2e-5, atol=2e-5)
    assert [factor for factor, _ in splits] == [0.25]


def test_a_scale_with_which_the_queries_would_overflow():
    feeds = operands()
    feeds["q"] *= 2.0**125
    feeds["k"] *= 2.0**-125
    model = make_model(scaled("Mul"), any_shape(feeds), ["y"], {"factor": np.float32(8)})
    expected = attended(feeds, 8).astype(np.float32)
    assert_same(ortlite.InferenceSession(model).run(None, feeds), [expected], rtol=1e-4, atol=1e-4)


def test_a_score_that_is_read_besides_its_scaled_self():
    feeds = operands()
    nodes = scaled("Mul")
    nodes[2] = node("Add", "scaled raw", "scores")
    model = make_model(nodes, any_shape(feeds), ["y"], {"factor": np.float32(0.5)})
    expected = attended(feeds, 1.5).astype(np.float32)
    assert_same(ortlite.InferenceSession(model).run(None, feeds), [expected], rtol=2e-5, atol=2e-5)
