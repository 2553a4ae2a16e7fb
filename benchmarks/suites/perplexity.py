"""SmolLM2 after `ortlite compress` or a peer: perplexity on WikiText-2, and speed.

It is calibrated on the start of the `valid` split, and scored on passages of its second half.
"""

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import scipy.special

from benchmarks.compressed import compressed, score
from benchmarks.figures import Figure
from benchmarks.generation import smollm2, smollm2_4_bits, smollm2_int8
from benchmarks.tasks import Feeds, Task, text_file
from ortlite import InferenceSession
from ortlite.graph.load import load_model
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE, Engine, EngineProcess
from ortlite.tools.bench.generation import race, random_prompts
from ortlite.tools.decoder import Decoder, find_decoder

CALIBRATED_CHARACTERS = 75_000
PASSAGES, LENGTH = 8, 512
PROMPT, TOKENS = 32, 64


def perplexity(model: Callable[[], Path], engine: Engine) -> Figure:
    note = f"{PASSAGES} passages of {LENGTH} tokens, in {engine.name}"
    return Figure(score(SMOLLM2, model(), engine), "ppl", note=note)


def speed(model: Callable[[], Path], engine: Engine, threads: int) -> Figure:
    """Beside ONNX Runtime on the original model."""
    decoder = _decoder()
    feeds = [decoder.feeds(np.arange(8))]
    with contextlib.ExitStack() as stack:
        contenders = [
            stack.enter_context(EngineProcess(*each, feeds, threads)).generate
            for each in [(engine, model()), (ONNX_RUNTIME, smollm2())]
        ]
        ours, theirs = race(decoder, contenders, random_prompts(decoder, PROMPT), TOKENS, 4.0)
    note = (
        f"first token {ours.first_token_seconds * 1e3:.3g} ms against "
        f"{theirs.first_token_seconds * 1e3:.3g}; {ours.tokens_per_second:.0f} tokens/s against "
        f"{theirs.tokens_per_second:.0f}"
    )
    return Figure(ours.speedup, "× ORT", note=note)


@functools.cache
def _decoder() -> Decoder:
    return find_decoder(load_model(smollm2()).graph, lambda: InferenceSession(smollm2()))


def _text() -> str:
    return text_file("wikitext-2-valid.txt").read_text("utf-8")


def _samples(folder: Path) -> list[str | Path]:
    (folder / "text.txt").write_text(_text()[:CALIBRATED_CHARACTERS], "utf-8")
    return ["--text", folder / "text.txt"]


def _passages() -> list[np.ndarray]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smollm2().with_name("tokenizer.json")))
    ids = np.array(tokenizer.encode(_text()[len(_text()) // 2 :]).ids)
    return [part[:LENGTH] for part in np.array_split(ids, PASSAGES)]


def _feeds() -> list[Feeds]:
    return [_decoder().feeds(tokens) for tokens in _passages()]


def _perplexity(logits: list[np.ndarray]) -> float:
    surprises = [
        scipy.special.logsumexp(scores[0, :-1], axis=1) - scores[0, range(LENGTH - 1), tokens[1:]]
        for scores, tokens in zip(logits, _passages(), strict=True)
    ]
    return float(np.exp(np.mean(surprises, dtype=float)))


def _after(options: str) -> Path:
    return compressed(SMOLLM2, options)[0]


SMOLLM2 = Task("smollm2", smollm2, _samples, _feeds, _perplexity)

MODELS = {
    "dense": (smollm2, ORTLITE),
    "int8": (partial(_after, "--int8"), ORTLITE),
    "zeros-0.5": (partial(_after, "--zeros 0.5"), ORTLITE),
    "zeros-0.7": (partial(_after, "--zeros 0.7"), ORTLITE),
    "magnitude-0.5": (partial(smollm2, 0.5), ORTLITE),
    "ort-int8": (smollm2_int8, ONNX_RUNTIME),
    "ort-4-bits": (smollm2_4_bits, ONNX_RUNTIME),
}

CASES = {
    f"smollm2-{name}-{figure}": case
    for name, contender in MODELS.items()
    for figure, case in [
        ("score", partial(perplexity, *contender)),
        ("speed-1-thread", partial(speed, *contender, 1)),
        ("speed-2-threads", partial(speed, *contender, 2)),
    ]
}
