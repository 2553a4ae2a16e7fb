"""Pruning leaves alone whatever reads a weight other than a product."""

import numpy as np
import pytest

import ortlite
from ortlite import tools
from tests.support.models import assert_same, parse_model, prune, run_ort

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal((20, 8), np.float32) for name in ("table", "own")}
FEEDS = {"x": RANDOM.standard_normal((3, 8), np.float32), "ids": np.arange(20), "c": np.array(True)}

READERS = {
    "gather": "found = Gather(table, ids)",
    "transposed": "t = Transpose(table) found = Gather<axis = 1>(t, ids)",
    "cast": "t = Identity(table) u = Cast<to = 11>(t) found = Gather(u, ids)",
    "elementwise": "found = Neg(table)",
    "output": "found = Identity(table)",
    "function": "found = local.Lookup(table, ids)",
    "function with a constant": "t = local.Own() found = Neg(t) also = Neg(table)",
    "branch": """found = If(c) <
        then_branch = a () => (float[20, 8] p) { p = Gather(table, ids) },
        else_branch = b () => (float[20, 8] q) { q = Neg(table) }>""",
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reader", READERS)
def test_lookups_are_unchanged(reader, seed, tmp_path):
    model = parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[3, 8] x, int64[20] ids, bool c) => (found, tied, y, size) {{
            {READERS[reader]}
            tied = Gemm<transB = 1>(x, table)
            y = Gemm<transB = 1>(x, own)
            size = Shape(own)
        }}
        <domain: "local", opset_import: ["": 21]> Lookup (w, i) => (r) {{ r = Gather(w, i) }}
        <domain: "local", opset_import: ["": 21]> Own () => (own) {{
            own = Constant<value = float[2, 2] {{1, 2, 3, 4}}>()
        }}""",
        WEIGHTS,
    )
    expected = run_ort(model, FEEDS)[0]
    shuffled = [
        model.graph.node[i] for i in np.random.default_rng(seed).permutation(len(model.graph.node))
    ]
    del model.graph.node[:]
    model.graph.node.extend(shuffled)
    with pytest.warns(UserWarning, match="pruned") as caught:
        changes = tools.sparsify(model, tmp_path / "out.onnx", prune=0.9)
    assert "'table' is not pruned" in str(caught[0].message)
    assert [change.name for change in changes] == ["own"]
    found, _, y, _ = ortlite.InferenceSession(tmp_path / "out.onnx").run(None, FEEDS)
    assert_same(found, expected)
    assert_same(y, FEEDS["x"] @ prune(WEIGHTS["own"], 0.9).T, atol=1e-5)
