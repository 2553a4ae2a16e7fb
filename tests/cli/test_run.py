import json
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import scipy.io
import scipy.sparse
from onnx import helper, numpy_helper

from tests.support.devices import DEVICES, require
from tests.support.models import make_model, node, prune, sparse_initializer, sparse_type
from tests.support.perceptron import assert_perceptron_result

X = prune(np.random.default_rng(0).standard_normal((3, 64), np.float32), 0.7)


def write_json(path, value, encoding="utf-8"):
    Path(path).write_text(json.dumps(value), encoding)


def write_proto(path, message):
    Path(path).write_bytes(message.SerializeToString())


WRITERS = {
    "x.npy": lambda path: np.save(path, np.asfortranarray(X).astype(">f4")),
    "named.npz": lambda path: np.savez(path, x=X),
    "unnamed.npz": lambda path: np.savez_compressed(path, X),
    "scipy.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csc_array(X)),
    "dense.pb": lambda path: write_proto(path, numpy_helper.from_array(X)),
    "sparse.pb": lambda path: write_proto(path, sparse_initializer(X)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, X),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X)),
    "list.JSON": lambda path: write_json(path, X.tolist(), "utf-8-sig"),
    "a=b.json": lambda path: write_json(path, {"x": X.tolist()}, "utf-16"),
}


@pytest.mark.parametrize("prefix", ["x=", ""])
@pytest.mark.parametrize("file", WRITERS)
def test_every_format_gives_the_same_result(cli, file, prefix):
    WRITERS[file](file)
    outcome = cli(f"run model.onnx --input {prefix}{file} --output y.npz")
    assert (outcome.status, outcome.err) == (0, "")
    assert_perceptron_result(np.load("y.npz")["y"], X)


@pytest.mark.parametrize("file", WRITERS)
def test_a_damaged_file_gives_a_result_or_one_line(cli, file):
    WRITERS[file](file)
    whole = Path(file).read_bytes()
    for size in (0, 3, len(whole) // 2):
        Path(file).write_bytes(whole[:size])
        assert cli(f"run model.onnx --input x={file}").error.startswith(file)
    random = np.random.default_rng(0)
    for _ in range(8):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(0, 150, 2)] = random.integers(0, 256, 2)
        damaged.tofile(file)
        outcome = cli(f"run model.onnx --input x={file} --json")
        assert outcome.status == 0 or outcome.err.splitlines()[-1].startswith("ortlite: error:")


def run_matrix_market(cli, field, last_line):
    onnx.save(make_model([node("Neg", "x")], {"x": (np.float32, [1, 2])}), "neg.onnx")
    text = f"\ufeff%%MatrixMarket matrix coordinate {field} general\r\n% é\r1 2 1\n{last_line}"
    Path("x.mtx").write_bytes(text.encode())
    return cli("run neg.onnx --input x.mtx --json")


@pytest.mark.parametrize("last_line", ["1 2 4 ", " 1\t2 .4E+01\n\n", "1 2 4."])
def test_matrix_market_as_editors_save_it(cli, last_line):
    assert run_matrix_market(cli, "real", last_line).json["outputs"][0]["first_values"] == [0, -4]


@pytest.mark.parametrize(
    ("field", "value"),
    [("real", "4,5"), ("real", "4.5D+02"), ("real", "4e"), ("real", "4\0"), ("integer", "4.5")],
)
def test_a_malformed_number_in_matrix_market_is_not_cut_short(cli, field, value):
    assert f"line 4 has {value!r}" in run_matrix_market(cli, field, f"1 2 {value}\n").error


@pytest.mark.parametrize(
    ("field", "line"),
    [("real", "1 1 3 4"), ("real", "1 2"), ("integer", "1 1 3 4"), ("pattern", "1 1 3")],
)
def test_a_matrix_market_line_with_a_number_too_many_or_too_few(cli, field, line):
    assert f"line 4 is {line!r}" in run_matrix_market(cli, field, line).error


@pytest.mark.parametrize("seed", range(8))
def test_matrix_market_with_remarks_and_stray_numbers_anywhere(cli, seed):
    random = np.random.default_rng(seed)
    scipy.io.mmwrite("x.mtx", scipy.sparse.coo_array(X) if seed % 2 else X)
    banner, *lines = Path("x.mtx").read_text().splitlines()
    for remark in ("  % indented", "\t%", "", " \t", "%% 1 2 3"):
        lines.insert(random.integers(len(lines) + 1) if seed > 1 else 0, remark)
    lines = ["", f" {banner.upper()}", *(f" {line} % so" for line in lines)]
    Path("x.mtx").write_text("\n".join(lines))
    assert cli("run model.onnx --input x.mtx --output y.npz").err == ""
    assert_perceptron_result(np.load("y.npz")["y"], X)
    index = random.choice([i for i, line in enumerate(lines) if line[1:2].isdigit()])
    lines[index] = lines[index].replace("%", "4 %")
    Path("x.mtx").write_text("\n".join(lines))
    assert f"line {index + 1} is" in cli("run model.onnx --input x.mtx").error


def test_a_symmetric_matrix_is_never_doubled(cli):
    onnx.save(make_model([node("Neg", "x")], {"x": (np.float32, [2, 2])}), "neg.onnx")
    banner = "%%MatrixMarket matrix coordinate real symmetric\n"
    Path("x.mtx").write_text(f"{banner}2 2 2\n1 1 +5\n2 1 3e+0")
    (output,) = cli("run neg.onnx --input x.mtx --json").json["outputs"]
    assert output["first_values"] == [-5, -3, -3, 0]
    Path("x.mtx").write_text(f"{banner}2 2 3\n1 1 5\n2 1 3\n1 2 3")
    assert "lists both 1 2 and 2 1" in cli("run neg.onnx --input x.mtx").error


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_matrix_market_with_a_line_too_many_or_too_few(cli, form, symmetry):
    onnx.save(make_model([node("Neg", "x")], {"x": (np.float32, [3, 3])}), "neg.onnx")
    lower = np.tril(np.arange(9.0).reshape(3, 3), -1)
    x = lower + lower.T if symmetry == "symmetric" else lower - lower.T
    scipy.io.mmwrite("x.mtx", form(x), symmetry=symmetry)
    assert cli("run neg.onnx --input x.mtx --output y.npz").err == ""
    assert np.array_equal(np.load("y.npz")["y"], -x)
    lines = Path("x.mtx").read_text().splitlines()
    for changed in (lines[:-1], [*lines, lines[-1]]):
        Path("x.mtx").write_text("\n".join(changed))
        assert "lines of entries, but it has" in cli("run neg.onnx --input x.mtx").error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coordinate real general\n2 2 99999999999\n1 1 1", "calls for 99999999999 lines"),
        ("array real general\n0 2\n5", "calls for 0 lines"),
        ("array real general\n0 -2", "no count can be negative"),
        ("coordinate real skew-symmetric\n2 2 1\n2 2 3", "2 2 on its diagonal is not 0"),
    ],
)
def test_matrix_market_that_contradicts_its_own_heading(cli, text, message):
    Path("x.mtx").write_text(f"%%MatrixMarket matrix {text}")
    assert message in cli("run model.onnx --input x.mtx").error


def test_json_that_names_an_input_twice(cli):
    Path("x.json").write_text('{"x": [[1]], "x": [[2]]}')
    assert "the key 'x' twice" in cli("run model.onnx --input x.json").error


def test_matrix_market_sizes_that_scipy_cannot_take(cli):
    Path("x.mtx").write_text("%%MatrixMarket matrix array real general\n0 64\n")
    assert cli("run model.onnx --input x.mtx --json").json["outputs"][0]["shape"] == [0, 10]
    Path("x.mtx").write_text("%%MatrixMarket matrix array real symmetric\n1 64\n1\n")
    assert "not square" in cli("run model.onnx --input x.mtx").error


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(cli):
    objects = np.array([Tripwire()], object)
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    np.savez("scipy.npz", format="csr", shape=(1, 1), data=objects, indices=[0], indptr=[0, 1])
    Path("pickle.npy").write_bytes(pickle.dumps(Tripwire()))
    for file in ("objects.npy", "objects.npz", "scipy.npz", "pickle.npy"):
        assert "pickle" in cli(f"run model.onnx --input x={file}").error.removeprefix(file)
    assert not Path("unpickled").exists()


@pytest.fixture
def two_inputs(cli):
    ends = dict.fromkeys(["a=1", "b"], (np.int64, ["batch", "length"]))
    onnx.save(make_model([node("Sub", "a=1 b")], ends), "two.onnx")
    write_json("a.json", [[5, 7]])
    write_json("both.json", {"b": [[1, 2]], "a=1": [[5, 7]]})


@pytest.mark.usefixtures("two_inputs")
@pytest.mark.parametrize("inputs", ["both.json", "a=1=a.json --input b=both.json"])
def test_several_inputs(cli, inputs):
    (output,) = cli(f"run two.onnx --json --input {inputs}").json["outputs"]
    assert (output["type"], output["shape"], output["first_values"]) == ("int64", [1, 2], [4, 5])


@pytest.mark.usefixtures("two_inputs")
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("a.json", "a.json: say which of 'a=1', 'b' it is"),
        ("c=a.json", "two.onnx: it has no input 'c'"),
        ("b=a.json", "'a=1'"),
        ("b=a.json --input both.json", "input 'b' is given twice"),
        ("b=absent.npy", "absent.npy: No such file"),
        ("b=a.csv", "a.csv: an input file's name must end in .npy"),
    ],
)
def test_wrong_inputs(cli, inputs, message):
    assert message in cli(f"run two.onnx --input {inputs}").error


@pytest.mark.usefixtures("two_inputs")
@pytest.mark.parametrize(
    ("option", "shape"), [("", [1, 64]), ("--shape length=9", [1, 9]), ("--shape b=2x5", [2, 5])]
)
def test_random_inputs_are_seeded_and_announced(cli, option, shape):
    first, second = (cli(f"run two.onnx --json {option}") for _ in range(2))
    assert "seeded random inputs" in first.err
    assert first.json["outputs"][0]["shape"] == shape
    assert first.json["outputs"] == second.json["outputs"]


def test_every_kind_of_output_is_written_safely(cli):
    weights = {
        "../../up": np.array([np.nan, 1], np.float32),
        "file": np.array(["a", "é"], object),
        "/half": np.array([1.5], ml_dtypes.bfloat16),
        "s": sparse_initializer(np.array([[0, 0, 4], [0, 0, 0]], np.int32)),
    }
    outputs = dict.fromkeys(weights) | {
        "s": sparse_type(np.int32, (2, 3)),
        "list": helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None)),
    }
    nodes = [node("SequenceConstruct", ["../../up"], "list")]
    onnx.save(make_model(nodes, (), outputs, weights), "kinds.onnx")
    outputs = cli("run kinds.onnx --output y.npz --json").json["outputs"]
    assert outputs[0]["first_values"] == ["nan", 1]
    assert "1 item" in cli("run kinds.onnx").out
    with zipfile.ZipFile("y.npz") as archive:
        assert not any(name.startswith(("/", "../")) for name in archive.namelist())
    written = {key: array.tolist() for key, array in np.load("y.npz").items()}
    assert written.pop("..%2F..%2Fup")[1] == written.pop("list/0")[1] == 1
    assert written == {
        "file": ["a", "é"],
        "%2Fhalf": [1.5],
        "s/values": [4],
        "s/indices": [[0, 2]],
        "s/shape": [2, 3],
    }


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_the_profile_shows_steps_on_the_chosen_device(cli, device):
    if device != "cpu":
        require(device)
    np.save("x.npy", X)
    cli(f"run model.onnx --input x.npy --output y.npz --device {device} --profile trace.json")
    assert_perceptron_result(np.load("y.npz")["y"], X)
    steps = {event["name"]: event for event in json.loads(Path("trace.json").read_text())}
    assert steps["head"]["args"]["device"].startswith(device)
