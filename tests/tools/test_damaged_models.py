"""The tools edit models that the loader has not validated, so they meet damage by themselves."""

import contextlib
import os
import random

import numpy as np
import pytest

import ortlite
from ortlite import tools
from tests.fuzz.cases import write_model
from tests.fuzz.mutations import mutate_bytes, mutate_fields
from tests.fuzz.seeds import own_seeds
from tests.support.models import make_model, node, sparse_proto


def damaged(number, seeds, folder):
    rng = random.Random(number)

    def damage(model):
        by_field = number % 2
        return (
            mutate_fields(model, rng) if by_field else mutate_bytes(model.SerializeToString(), rng)
        )

    return write_model(rng.choice(seeds), folder, damage)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damage_gives_a_file_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    seeds, out, written = own_seeds(), tmp_path / "out.onnx", 0
    for number in range(300):
        path = damaged(number, seeds, tmp_path)
        with contextlib.suppress(ortlite.Error):
            tools.sparsify(path, out, prune=0.9, block=(2, 1))
            written += 1
        with contextlib.suppress(ortlite.Error):
            tools.densify(path, out)
    assert 60 < written < 300


@pytest.mark.parametrize("in_a_node", [False, True])
@pytest.mark.parametrize(
    "tool",
    [
        tools.densify,
        tools.sparsify,
        lambda model, out: tools.sparsify(model, out, exclude=["w"]),
        lambda model, out: tools.attach(model, "x", np.float32([1, 0, 2])),
        lambda model, out: ortlite.InferenceSession(model),
    ],
)
def test_no_tool_passes_on_a_repeated_index(tool, in_a_node, tmp_path):
    sparse = sparse_proto(np.float32([9, 4]), [1, 1], [3])
    nodes = [node("Constant", "", "w", sparse_value=sparse)] * in_a_node + [node("Add", "x w")]
    model = make_model(nodes, {"x": (np.float32, [3])}, weights={} if in_a_node else {"w": sparse})
    with pytest.raises(ortlite.Error, match="'w': entries 0 and 1 both have the index 1"):
        tool(model, tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == []
