"""Attention over a cache that the caller feeds back, as exporters spell it."""

import numpy as np
import pytest

import ortlite
from ortlite.kernels.cpu.workspace import Workspaces
from tests.support.models import assert_same, parse_model, run_ort
from tests.support.twins import check_twin

RNG = np.random.default_rng(0)
SHARED, REPEATS, SIZE = 2, 3, 5


def repeated(name, count="repeats"):
    return f"""{name}5 = Unsqueeze({name}, two) {name}e = Expand({name}5, {count})
        {name}r = Reshape({name}e, merged)"""


def layer(mask="bool[b, 1, n, t]", values=None, outputs=""):
    text = f"""g (float[b, 6, n, 5] q, float[b, 2, n, 5] k, float[b, 2, n, 5] v, {mask} mask,
            float[b, 2, p, 5] past_k, float[b, 2, p, 5] past_v) => (y, keys, values{outputs}) {{
        new_k = Neg(k) new_v = Neg(v)
        keys = Concat<axis=2>(past_k, new_k) values = Concat<axis=2>(past_v, new_v)
        {repeated("keys")} {values or repeated("values")}
        across = Transpose<perm=[0, 1, 3, 2]>(keysr) scores = MatMul(q, across)
        length = Shape<start=2, end=3>(keysr) seen = Slice(mask, zero, length, last)
        masked = Where(seen, scores, lowest) weights = Softmax(masked) y = MatMul(weights, valuesr)
    }}"""
    constants = {
        "two": np.array([2]),
        "zero": np.array([0]),
        "last": np.array([-1]),
        "repeats": np.array([1, 1, REPEATS, 1, 1]),
        "merged": np.array([0, SHARED * REPEATS, -1, SIZE]),
        "thrice": np.array([1, REPEATS, 1, 1]),
        "lowest": np.array(-1e9, np.float32),
    }
    return parse_model(text, {name: value for name, value in constants.items() if name in text})


def step(batch, new, past, mask_shape=None):
    def floats(heads, length):
        return RNG.standard_normal((batch, heads, length, SIZE), np.float32)

    mask = RNG.random(mask_shape or (batch, 1, new, past + new + 2)) < 0.8
    mask[..., 0] = True
    own = {"q": floats(SHARED * REPEATS, new), "k": floats(SHARED, new), "v": floats(SHARED, new)}
    return own | {"mask": mask, "past_k": floats(SHARED, past), "past_v": floats(SHARED, past)}


STEPS = [(1, 7, 0), (1, 1, 7), (1, 1, 8), (1, 1, 99), (3, 9, 0), (3, 1, 9), (2, 70, 3), (1, 1, 0)]


@pytest.mark.usefixtures("guard_pages", "target")
def test_prompts_and_steps_stay_on_generated_kernels():
    rows = check_twin(layer(), *[step(*sizes) for sizes in STEPS], atol=1e-5)
    assert [row.op_type for row in rows if row.kind != "numpy"] == [
        "Neg",
        "Neg",
        "Cast",
        "Attention",
    ]
    assert [row.op_type for row in rows if row.kind == "numpy"] == ["Shape"]


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(
    ("model", "mask_shape"),
    [
        (layer("bool[b, 6, n, t]"), (2, 6, 1, 9)),
        (layer("bool[t]"), (9,)),
        (layer("bool[6, m, t]"), (6, 4, 9)),  # It makes four queries of one.
        (layer("bool[3, b, 1, n, t]"), (3, 2, 1, 1, 9)),
        (layer(values="valuesr = Tile(values, thrice)"), None),
        (layer(outputs=", keysr"), None),
    ],
)
def test_other_masks_and_repeats_agree_with_ort(model, mask_shape):
    feeds = step(2, 1, 8, mask_shape)
    assert_same(ortlite.InferenceSession(model).run(None, feeds), run_ort(model, feeds), atol=1e-5)


def test_shared_heads_are_not_repeated_in_memory(monkeypatch):
    sizes, run = [], Workspaces.run

    def recording(workspaces, binding, *rest):
        sizes.append(binding.workspace_bytes)
        return run(workspaces, binding, *rest)

    monkeypatch.setattr(Workspaces, "run", recording)
    feeds = step(1, 1, 2000)
    ortlite.InferenceSession(layer()).run(None, feeds)
    assert 0 < sum(sizes) < feeds["past_k"].nbytes


def test_a_cache_is_a_value_however_it_branches():
    session, feeds = ortlite.InferenceSession(layer()), step(2, 1, 6)
    _, keys, values = session.run(None, feeds)
    returned = []
    for past in (keys, keys, keys[::-1], keys[:, :, :4], -keys):
        length = past.shape[2]
        feeds = step(2, 1, length) | {"past_k": past, "past_v": values[:, :, :length]}
        returned.append((session.run(None, feeds), run_ort(layer(), feeds)))
    keys[...] = values[...] = 0
    for results, expected in returned:
        assert_same(results, expected, atol=1e-5)
