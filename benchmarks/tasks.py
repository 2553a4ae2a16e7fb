"""Real models with labelled data. Labels serve only to score, and only held-back data is scored."""

import csv
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import scipy.stats

from benchmarks.cache import UnavailableError, cached, download
from benchmarks.convolutional import resnet
from benchmarks.export import export, pretrained
from benchmarks.models import bert, minilm, token_feeds

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    """`samples` puts unlabelled inputs in a folder, and gives `ortlite compress` its options.

    `score` takes the first output for each of `feeds`, and gives points out of 100, or for a
    decoder its perplexity.
    """

    name: str
    model: Callable[[], Path]
    samples: Callable[[Path], list[str | Path]]
    feeds: Callable[[], list[Feeds]]
    score: Callable[[list[np.ndarray]], float]


def _folder(variable: str, content: str) -> Path:
    if not (folder := os.environ.get(variable)):
        raise UnavailableError(f"set {variable} to a folder with {content}")
    return Path(folder)


def text_file(name: str) -> Path:
    path = _folder("ORTLITE_BENCHMARK_TEXT", f"{name}; see docs/compress.md") / name
    if not path.is_file():
        raise UnavailableError(f"there is no {path}; see docs/compress.md")
    return path


def _lines(name: str) -> list[str]:
    return text_file(name).read_text("utf-8").splitlines()


def _stsb(split: str) -> tuple[list[str], list[float]]:
    """Both sentences of each pair in turn, and the pairs' similarities."""
    rows = list(csv.reader(_lines(f"stsb-en-{split}.csv")))
    return [sentence for row in rows for sentence in row[:2]], [float(row[2]) for row in rows]


def _sst2(split: str) -> tuple[list[str], list[int]]:
    rows = [line.split(" ", 1) for line in _lines(f"stsa.binary.{split}")]
    return [sentence for _, sentence in rows], [int(label) for label, _ in rows]


def _text_samples(sentences: list[str], repository: str, folder: Path) -> list[str | Path]:
    (folder / "sentences.txt").write_text("\n".join(sentences), "utf-8")
    tokenizer = download(repository, "tokenizer.json")
    return ["--text", folder / "sentences.txt", "--tokenizer", tokenizer]


def _text_feeds(sentences: list[str], repository: str, *, types: bool) -> list[Feeds]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download(repository, "tokenizer.json")))
    tokenizer.no_padding()
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        | ({"token_type_ids": np.zeros_like(ids)} if types else {})
        for ids in (np.array([tokenizer.encode(sentence).ids]) for sentence in sentences)
    ]


def _spearman(hidden: list[np.ndarray]) -> float:
    embeddings = np.concat([states.mean(axis=1) for states in hidden])
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    similarities = np.vecdot(embeddings[::2], embeddings[1::2])
    return 100 * float(scipy.stats.spearmanr(similarities, _stsb("dev")[1]).statistic)


def _accuracy(logits: list[np.ndarray], labels) -> float:
    return 100 * float(np.mean(np.concat(logits).argmax(axis=1) == labels))


def _distilbert() -> Path:
    def build():
        repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        feeds = token_feeds(2, 16)
        del feeds["token_type_ids"]
        module = pretrained(repository, "AutoModelForSequenceClassification")
        return export(module, feeds, ["logits"], {0: "batch", 1: "length"})

    return cached("distilbert-sst2", build)


def _pictures() -> list[Path]:
    """A picture's position is its label. Even ones calibrate, and odd ones are scored."""
    folder = _folder("ORTLITE_BENCHMARK_IMAGES", "one picture of each ImageNet class")
    return sorted(folder.glob("*.JPEG"))


def _preprocessor() -> Path:
    return download("microsoft/resnet-50", "preprocessor_config.json")


def _image_samples(folder: Path) -> list[str | Path]:
    for path in _pictures()[::2]:
        (folder / path.name).symlink_to(path.absolute())
    return ["--images", folder, "--preprocessor", _preprocessor()]


def _image_feeds() -> list[Feeds]:
    from ortlite.compress.sources.images import Preprocessor

    prepare = Preprocessor(_preprocessor())
    return [{"pixel_values": prepare(path)[None]} for path in _pictures()[1::2]]


_MINILM, _DISTILBERT = "Xenova/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"

MINILM = Task(
    "minilm",
    minilm,
    lambda folder: _text_samples(_stsb("train")[0], _MINILM, folder),
    lambda: _text_feeds(_stsb("dev")[0], _MINILM, types=True),
    _spearman,
)
DISTILBERT = Task(
    "distilbert",
    _distilbert,
    lambda folder: _text_samples(_sst2("train")[0], _DISTILBERT, folder),
    lambda: _text_feeds(_sst2("dev")[0], _DISTILBERT, types=False),
    lambda logits: _accuracy(logits, _sst2("dev")[1]),
)
RESNET = Task(
    "resnet50",
    resnet,
    _image_samples,
    _image_feeds,
    lambda logits: _accuracy(logits, np.arange(1, 1000, 2)),
)
# It has MiniLM's vocabulary.
BERT = Task("bert", bert, MINILM.samples, MINILM.feeds, _spearman)
