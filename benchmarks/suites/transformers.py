"""Whole encoders beside ONNX Runtime."""

from functools import partial

import numpy as np

from benchmarks.figures import Figure, beside_ort
from benchmarks.models import BERT_EXPORTS, bert, minilm, token_feeds

# Pruning without retraining makes BERT-base amplify rounding.
PRUNED_BERT_TOLERANCE = 5e-4


def bert_speed(
    sparsity: float,
    threads: int,
    at_least: float,
    shape: tuple[int, int] = (1, 128),
    variant: str = "opset17-sdpa",
) -> Figure:
    return beside_ort(
        bert(sparsity, variant),
        token_feeds(*shape),
        threads=threads,
        at_least=at_least,
        tolerance=PRUNED_BERT_TOLERANCE if sparsity else 1e-4,
    )


def minilm_speed(
    sparsity: float, threads: int, at_least: float | None, shape: tuple[int, int] = (1, 128)
) -> Figure:
    return beside_ort(minilm(sparsity), token_feeds(*shape), threads=threads, at_least=at_least)


def minilm_queries() -> Figure:
    lengths = np.random.default_rng(0).integers(4, 65, 120).tolist()
    feeds = [token_feeds(1, length, seed) for seed, length in enumerate(lengths)]
    return beside_ort(minilm(0.9), feeds, at_least=3.5)


CASES = {
    **{
        f"bert-90%-1x128-1thread-{variant}": partial(bert_speed, 0.9, 1, 5.5, variant=variant)
        for variant in BERT_EXPORTS
    },
    "bert-90%-1x128-2threads": partial(bert_speed, 0.9, 2, 4.0),
    "bert-90%-8x128-2threads": partial(bert_speed, 0.9, 2, 3.5, (8, 128)),
    "bert-90%-3x45-2threads": partial(bert_speed, 0.9, 2, 3.5, (3, 45)),
    "bert-70%-1x128-1thread": partial(bert_speed, 0.7, 1, 2.0),
    "bert-50%-1x128-1thread": partial(bert_speed, 0.5, 1, 1.2),
    "bert-50%-1x128-2threads": partial(bert_speed, 0.5, 2, 1.2),
    "bert-unpruned-1x128-1thread": partial(bert_speed, 0.0, 1, 0.95),
    "bert-unpruned-1x128-2threads": partial(bert_speed, 0.0, 2, 0.95),
    "minilm-90%-1x128-1thread": partial(minilm_speed, 0.9, 1, 3.5),
    "minilm-90%-1x4..64-1thread": minilm_queries,
    "minilm-90%-64x16-1thread": partial(minilm_speed, 0.9, 1, None, (64, 16)),
    "minilm-90%-1x512-1thread": partial(minilm_speed, 0.9, 1, 3.8, (1, 512)),
    "minilm-unpruned-1x4-1thread": partial(minilm_speed, 0.0, 1, None, (1, 4)),
    "minilm-50%-1x128-1thread": partial(minilm_speed, 0.5, 1, 1.2),
    "minilm-50%-1x128-2threads": partial(minilm_speed, 0.5, 2, 1.2),
    "minilm-unpruned-1x128-1thread": partial(minilm_speed, 0.0, 1, 0.95),
    "minilm-unpruned-1x128-2threads": partial(minilm_speed, 0.0, 2, 0.95),
}
