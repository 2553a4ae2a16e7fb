import importlib.util
import json
import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.sparse

from ortlite.cli.main import main
from ortlite.tools.plot import pattern
from tests.support.models import make_graph, make_model, node, prune

DOCS = Path(__file__).resolve().parents[2] / "docs" / "cli.md"
COMMANDS = ["demo", "inspect", "run", "bench", "sparsify", "densify"]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(cli, command):
    outcome = cli(f"{command} --help")
    assert outcome.status == 0
    options = set(re.findall(r"--[a-z-]+", outcome.out))
    assert "--json" in options
    assert options <= set(re.findall(r"--[a-z-]+", DOCS.read_text("utf-8")))


@pytest.mark.parametrize(
    "line", ["inspect {}", "run {}", "bench {}", "sparsify {} o", "densify {} o"]
)
@pytest.mark.parametrize(
    ("content", "fault"),
    [(None, "no such file"), (b"", "is empty"), (b"<html>", "is a web page")],
)
def test_a_bad_model_is_one_line_that_names_it(cli, line, content, fault):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    assert re.match(rf"bad\.onnx:? {fault}", cli(line.format("bad.onnx")).error)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("run model.onnx --threads -1", "'-1' is not a count"),
        ("run model.onnx --device tpu", "model.onnx: --device is 'tpu'"),
        ("run model.onnx --output y.npy", "must end in .npz"),
        ("run model.onnx --output no/y.npz", "cannot write no/y.npz"),
        ("run model.onnx --shape 3x64", "lacks a name"),
        ("run model.onnx --shape z=3", "not one of 'x', 'batch'"),
        ("run model.onnx --shape x=3x5", "axis 1 must be 64"),
        ("run model.onnx --shape batch=99999999999999", "would take"),
        ("bench model.onnx --seconds nan", "not a positive number"),
        ("inspect model.onnx --plot plot.txt", "must end in .png"),
        ("sparsify model.onnx out.onnx --prune 90", "share from 0 to 1"),
        ("sparsify model.onnx out.onnx --block four", "such as 4x1"),
    ],
)
def test_a_bad_argument_is_one_line(cli, line, message):
    assert message in cli(line).error
    assert os.listdir() == ["model.onnx"]


def test_demo(cli):
    outcome = cli("demo")
    assert outcome.status == 0
    assert len(re.findall(r"fc\d +Gemm +sparse +10%", outcome.out)) == 3
    assert re.search(r"weights in memory .* [6-9]\d% saved", outcome.out)
    assert "agrees with NumPy" in outcome.out
    assert os.listdir() == ["model.onnx"]


def test_inspect_gives_kernels_and_the_reason_for_a_dense_one(cli):
    hidden, head = cli("inspect model.onnx --json").json["weights"]
    assert (hidden["name"], hidden["shape"], hidden["kernel"]) == (
        "hidden.weight",
        [64, 96],
        "sparse",
    )
    assert hidden["zeros"] == pytest.approx(0.9, abs=1e-3)
    assert 0 < hidden["bytes"] < hidden["dense_bytes"] == 64 * 96 * 4
    assert (head["zeros"], head["kernel"]) == (0, "dense")
    table = cli("inspect model.onnx").out
    assert re.search(r"head\.weight +float32 +96x10 +0\.0% +MatMul +dense \[1\]", table)
    assert f"[1] {head['reason']}" in table
    assert "1 of 2 weights on sparse kernels" in table


def test_inspect_names_nodes(cli):
    hidden, _ = cli("inspect model.onnx --json").json["weights"]
    assert hidden["nodes"] == ["hidden"]
    assert re.search(r"hidden\.weight .* hidden\n", cli("inspect model.onnx").out)


@pytest.mark.parametrize("name", ["dense.onnx", "-it's $(my) model.onnx"])
def test_inspect_ends_with_a_command_that_works(cli, capsys, name):
    def advice(model):
        assert main(["inspect", f"./{model}"]) == 0
        return shlex.split(capsys.readouterr().out.splitlines()[-1])

    weights = {"w": np.random.default_rng(0).standard_normal((64, 40), np.float32)}
    onnx.save(
        make_model([node("MatMul", "x w")], {"x": (np.float32, [2, 64])}, ["y"], weights), name
    )
    program, *sparsify = advice(name)
    assert (program, sparsify[0]) == ("ortlite", "sparsify")
    assert main(sparsify) == 0
    trial = sparsify[2]
    assert advice(trial) == ["ortlite", "bench", trial]
    assert not Path(advice(name)[3]).exists()


def test_inspect_lists_every_unsupported_operator(cli):
    branch = make_graph([node("Deep", "x", "d", name="inner", domain="shop")], outputs=["d"])
    nodes = [
        node("Odd", "x", "a", name="first", domain="shop"),
        node("Odd", "a", "b", name="second", domain="shop"),
        node("Rare", "b", "y", name="third", domain="lab"),
        node("Unneeded", "x", "spare", domain="lab"),
        node("If", "c", "z", then_branch=branch, else_branch=make_graph([], outputs=["x"])),
    ]
    inputs = {"x": (np.float32, [2]), "c": (bool, [])}
    onnx.save(make_model(nodes, inputs, ["y", "z"]), "odd.onnx")
    outcome = cli("inspect odd.onnx --json")
    assert outcome.status == 1
    assert {each["operator"]: each["nodes"] for each in json.loads(outcome.out)["unsupported"]} == {
        "shop.Odd": ["first", "second"],
        "lab.Rare": ["third"],
        "shop.Deep": ["inner"],
    }
    outcome = cli("inspect odd.onnx")
    assert re.search(r"shop\.Odd +first \+1", outcome.out)
    assert "3 operators: shop.Odd, lab.Rare, shop.Deep" in outcome.err


def test_inspect_follows_a_weight_through_folding_and_prints_names_as_text(cli):
    name = "[bold]\x1b[2J$\\oops$\n"
    weight = prune(np.random.default_rng(0).standard_normal((40, 64), np.float32), 0.9)
    nodes = [node("Transpose", [name], "t"), node("MatMul", "x t")]
    weights = {name: weight, "spare": weight}
    onnx.save(make_model(nodes, {"x": (np.float32, [2, 64])}, weights=weights), "odd.onnx")
    found = cli("inspect odd.onnx --json").json["weights"]
    assert [(each["name"], each["kernel"]) for each in found] == [
        (name, "sparse"),
        ("spare", "none"),
    ]
    table = cli("inspect odd.onnx --steps --plot plot.png").out
    assert "\x1b" not in table
    assert r"[bold]\x1b[2J$\oops$\n" in table
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_pattern_is_the_density_of_each_cell():
    weight = np.zeros((193, 2, 2), np.float32)
    weight[:2, 0, 1] = weight[192, 1, 1] = 1
    expected = np.zeros((65, 4))
    expected[0, 1], expected[64, 3] = 2 / 3, 1
    np.testing.assert_allclose(pattern(weight), expected)


def test_bench_compares_with_onnx_runtime(cli):
    result = cli("bench model.onnx --json --seconds 0.01 --threads 2 --shape batch=5").json
    assert [engine["engine"] for engine in result["engines"]] == ["ortlite", "ONNX Runtime"]
    assert result["threads"] == 2
    assert result["relative_error"] < 1e-5
    assert result["speedup"] > 0


def test_bench_goes_on_alone_when_onnx_runtime_refuses(cli):
    scipy.sparse.save_npz("x.npz", scipy.sparse.eye_array(3, 64, dtype=np.float32, format="csr"))
    outcome = cli("bench model.onnx --seconds 0.01 --input x.npz")
    assert outcome.status == 0
    assert "timing ortlite alone" in outcome.err
    assert [line.split()[0] for line in outcome.out.splitlines()[2:]] == ["ortlite"]


def test_bench_goes_on_alone_without_onnx_runtime(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    outcome = cli("bench model.onnx --json --seconds 0.01")
    assert outcome.json["speedup"] is None
    assert "pip install onnxruntime" in outcome.err


def test_sparsify_and_densify(cli):
    outcome = cli(
        "sparsify model.onnx s.onnx --prune 0.8 --block 2x1 --exclude hidden --narrow-indices"
    )
    assert "1 weight went from 3.8 KiB to 1.1 KiB" in outcome.out
    assert [line.split(": ")[1] for line in outcome.err.splitlines()] == ["warning"] * 2
    (weight,) = cli("densify s.onnx d.onnx --json --external-data").json["weights"]
    assert (weight["name"], weight["nonzeros"], weight["sparse"]) == ("head.weight", 192, False)
    assert Path("d.onnx.data").exists()
