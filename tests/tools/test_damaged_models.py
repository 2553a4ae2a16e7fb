"""The tools edit models that the loader has not validated, so they meet damage by themselves."""

import contextlib
import os
import random

import pytest

import ortlite
from ortlite import tools
from tests.fuzz.cases import write_model
from tests.fuzz.mutations import mutate_bytes, mutate_fields
from tests.fuzz.seeds import own_seeds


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
