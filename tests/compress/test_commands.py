"""`ortlite compress` and `ortlite compare`, and the files that they read samples from."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortlite import Error
from ortlite.compress.sources.arrays import array_feeds
from ortlite.compress.sources.images import image_feeds
from ortlite.compress.sources.text import text_feeds
from ortlite.graph.load import load_model
from tests.support.compression import WORDS, classifier, clustered, encoder, normal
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
        ("--data lines.txt", "must be in a .npz"),
        ("--data x.npz --tokenizer tokenizer.json", "only for --text"),
        ("--images .", "no preprocessor_config.json beside it"),
        ("--text lines.txt --zeros most", "not a share"),
        ("", "--text --data --images is required"),
    ],
)
def test_bad_files_and_options(text, options, message):
    assert message in text(f"compress model.onnx out.onnx {options}").error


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
