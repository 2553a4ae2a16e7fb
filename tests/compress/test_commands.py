"""`ortlite compress` and `ortlite compare`, and the files that they read samples from."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortlite import Error
from ortlite.compress import compare
from ortlite.compress.sources.arrays import array_feeds
from ortlite.compress.sources.images import image_feeds
from ortlite.compress.sources.text import text_feeds
from ortlite.graph.load import load_model
from tests.support.compression import WORDS, classifier, clustered, encoder, normal, token_samples
from tests.support.models import assert_same, parse_model

LINES = [
    " ".join(WORDS[index] for index in np.random.default_rng(seed).integers(2, 60, 3 + seed % 3))
    for seed in range(120)
]


def save_tokenizer(path, words=WORDS):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding(length=128)
    tokenizer.save(str(path))
    return Path(path)


@pytest.fixture
def text(cli):
    onnx.save(encoder(), "model.onnx")
    save_tokenizer("tokenizer.json")
    Path("lines.txt").write_text("\n".join(LINES))
    return cli


def test_text_from_start_to_finish(text):
    done = text("compress model.onnx out.onnx --text lines.txt --zeros 70%")
    assert "Wrote out.onnx, with 70.0% zeros in its 5 prunable weights" in done.out
    assert "30 held-out samples" in done.out
    assert "build any index again" in done.out
    result = text("compare model.onnx out.onnx --text lines.txt --samples 50 --json").json
    assert result["samples"] == 50
    assert 0.9 < result["agreements"][0]["figures"]["rank_correlation"] < 1


def test_a_tokenizers_with_another_api_is_named(text, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    assert "before 1.0, not 1.0.1" in text("compress model.onnx o --text lines.txt").error


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*WORDS, "more"], "has 61 tokens, but the model's table has 60"),
        ([word.upper() for word in WORDS], "does not know 100% of the text's tokens"),
    ],
)
def test_a_tokenizer_that_does_not_fit(text, words, message):
    save_tokenizer("other.json", words)
    assert message in text("compress model.onnx o --text lines.txt --tokenizer other.json").error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text absent.txt", "absent.txt: No such file"),
        ("--text model.onnx", "not UTF-8"),
        ("--text lines.txt --tokenizer lines.txt", "is not a tokenizer.json"),
        ("--text train.JSONL", "save the sentences alone"),
        ("--data lines.txt", "must be in a .npz"),
        ("--data x.npz --tokenizer tokenizer.json", "only for --text"),
        ("--images .", "no preprocessor_config.json beside it"),
        ("--text lines.txt --zeros most", "not a share"),
        ("", "--text --data --images is required"),
    ],
)
def test_bad_files_and_options(text, options, message):
    assert message in text(f"compress model.onnx out.onnx {options}").error


def test_the_samples_are_never_overwritten(text):
    assert (
        "samples are read from it" in text("compress model.onnx lines.txt --text lines.txt").error
    )


def test_a_refused_line_is_named_by_its_place_in_the_file(text):
    body = """g (int64[1, t] ids) => (float[1, t, 8] y) {
        x = Gather(table, ids) t = Shape<start = 1>(ids) p = Slice(places, zero, t)
        s = Add(x, p) y = MatMul(s, w)
    }"""
    shapes = {"table": (60, 8), "places": (6, 8), "w": (8, 8)}
    weights = {name: normal(1, *shape) for name, shape in shapes.items()}
    onnx.save(parse_model(body, weights | {"zero": np.array([0])}), "model.onnx")
    Path("lines.txt").write_text("\n".join(["", *LINES[:70], LINES[0], "w1 " * 7, *LINES[70:]]))
    assert "refuses line 73 of lines.txt" in text("compress model.onnx o --text lines.txt").error


def test_a_refused_row_is_named_by_its_place_in_the_file(text):
    samples = token_samples(1, 100)
    samples["input_ids"][70, 1] = -61
    np.savez("x.npz", **samples)
    assert "refuses index 70 of x.npz" in text("compress model.onnx o --data x.npz").error


def test_padding_does_not_hide_unknown_tokens(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "lines.txt").write_text("w1 autre langue w2")
    with pytest.raises(Error, match="does not know 50%"):
        next(text_feeds(tmp_path / "lines.txt", tokenizer, load_model(encoder(64)).graph, 0))


def test_only_the_start_of_a_huge_text_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("ortlite.compress.sources.text._MOST_CHARACTERS", 6)
    tokenizer = save_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "lines.txt").write_text("w0\nw1\nw2\n")
    with pytest.warns(UserWarning, match="only the first 6 characters"):
        feeds = list(text_feeds(tmp_path / "lines.txt", tokenizer, load_model(encoder()).graph, 0))
    assert sorted(each["input_ids"].item() for each in feeds) == [2, 3]


def test_text_as_windows_saves_it_and_for_a_fixed_length(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "lines.txt").write_bytes(b"\xef\xbb\xbfw0 w1\r\n\r\n  \r\nw5 w4 w3 w2 w1\r\n")
    feeds = text_feeds(tmp_path / "lines.txt", tokenizer, load_model(encoder(4)).graph, 0)
    rows = sorted([each["input_ids"].tolist(), each["attention_mask"].tolist()] for each in feeds)
    assert rows == [[[[2, 3, 0, 0]], [[1, 1, 0, 0]]], [[[7, 6, 5, 4]], [[1, 1, 1, 1]]]]


def test_arrays_for_a_fixed_batch_with_json_and_a_plot(cli):
    pytest.importorskip("matplotlib")
    onnx.save(classifier(batch=3), "model.onnx")
    np.savez("samples.npz", x=clustered(1, 301))
    line = "compress model.onnx out.onnx --data samples.npz --budget 0.03 --json --plot p.svg"
    result = cli(line).json
    assert (result["output"], result["samples"]) == ("out.onnx", 25)
    assert result["agreements"][0]["loss"] <= 0.03
    assert f"{result['zeros']:.0%} zeros" in Path("p.svg").read_text()


def test_a_nan_is_named_by_its_place_in_the_file(tmp_path):
    x = normal(1, 100, 64)
    x[70, 3] = np.nan
    np.save(tmp_path / "samples.npy", x)
    with pytest.raises(Error, match=r"x\[70\] holds NaN"):
        next(array_feeds(tmp_path / "samples.npy", load_model(classifier()).graph, 0))


def test_the_command_fails_if_it_writes_nothing(cli):
    np.save("samples.npy", normal(1, 100, 64))
    done = cli("compress model.onnx out.onnx --data samples.npy --budget 1e-6")
    assert done.status == 1
    assert "nothing was written" in done.err
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("config", "resized", "box"),
    [
        ({"size": 8}, (8, 8), (0, 0, 8, 8)),
        ({"size": 8, "crop_pct": 0.8}, (15, 10), (3, 1, 11, 9)),
        (
            {"size": {"shortest_edge": 12}, "do_center_crop": True, "crop_size": 8},
            (18, 12),
            (5, 2, 13, 10),
        ),
    ],
)
def test_images_are_prepared_as_their_config_says(config, resized, box, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    picture = pillow.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    (tmp_path / "cats").mkdir()
    picture.save(tmp_path / "cats" / "one.PNG")
    mean, deviation = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
    config = config | {"image_mean": mean, "image_std": deviation, "resample": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = load_model(parse_model("g (float[n, 3, 8, 8] x) => (y) { y = Abs(x) }")).graph
    (feeds,) = image_feeds(tmp_path, tmp_path / "config.json", graph, 0)
    expected = (np.asarray(picture.resize(resized, 3).crop(box)) / 255 - mean) / deviation
    assert_same(feeds["x"], expected.transpose(2, 0, 1)[None].astype(np.float32), atol=1e-5)


@pytest.mark.parametrize(
    ("declared", "size", "message"),
    [
        ("uint8[n, 3, 8, 8]", 8, "takes uint8 pixels, but .* makes fractions"),
        ("float[2, 3, h, w]", {"shortest_edge": 8}, "2 pictures at once, but .* sizes different"),
        ("float[n, 3, 8, 8]", {"shortest_edge": 8}, r"refuses .*wide\.png"),
    ],
)
def test_pictures_that_do_not_fit_the_model(declared, size, message, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    pillow.new("RGB", (10, 10), "teal").save(tmp_path / "square.png")
    pillow.new("RGB", (20, 10), "teal").save(tmp_path / "wide.png")
    (tmp_path / "config.json").write_text(json.dumps({"size": size}))
    model = parse_model(f"g ({declared} x) => (y) {{ y = Abs(x) }}")
    feeds = image_feeds(tmp_path, tmp_path / "config.json", load_model(model).graph, 0)
    with pytest.raises(Error, match=message):
        compare(model, model, feeds)
