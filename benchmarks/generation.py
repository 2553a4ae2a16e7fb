"""Decoders as Optimum exports them, and the greedy loop that a user would write around one."""

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx

from benchmarks.cache import UnavailableError, cache_folder, cached, download
from benchmarks.models import pruned

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_SIZE = 64  # in every model here; not every export declares it
WHISPER_START = [50258, 50259, 50359, 50363]  # a transcript, in English, with no timestamps


def smollm2(zeros: float = 0.0) -> Path:
    return pruned("smollm2", _exported("smollm2", SMOLLM2), zeros)


def gpt2() -> Path:
    return _exported("gpt2", "openai-community/gpt2")


def smollm2_int8() -> Path:
    """After ONNX Runtime's `quantize_dynamic`, with its defaults."""

    def build() -> onnx.ModelProto:
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(smollm2(), path := Path(folder, "model.onnx"))
            return onnx.load(path)

    return cached("smollm2-int8", build)


def smollm2_4_bits(accuracy_level: int | None = None) -> Path:
    """MatMulNBits in blocks of 32. At `accuracy_level` 4, activations may be rounded to 8 bits."""

    def build() -> onnx.ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
        quantizer = MatMulNBitsQuantizer(
            onnx.load(smollm2()), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
        )
        quantizer.process()
        return quantizer.model.model

    return cached(f"smollm2-4-bits{f'-level-{accuracy_level}' if accuracy_level else ''}", build)


def whisper(part: str, zeros: float = 0.0) -> Path:
    """whisper-tiny's "encoder_model" or "decoder_model_merged"."""
    return pruned(f"whisper-{part}", download("Xenova/whisper-tiny", f"onnx/{part}.onnx"), zeros)


def prompt(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 30000, (1, length))


def step_feeds(
    inputs: Mapping[str, list], tokens: np.ndarray, seen: int = 0
) -> dict[str, np.ndarray]:
    """For `tokens` that follow `seen` others. The cache is among them only if it is empty."""
    batch, total = len(tokens), seen + tokens.shape[1]
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, total), np.int64),
        "position_ids": np.tile(np.arange(seen, total), (batch, 1)),
        "use_cache_branch": np.array([seen > 0]),
    }
    for name, shape in inputs.items() if not seen else ():
        if name.startswith("past_key_values"):
            feeds[name] = np.zeros((batch, shape[1], 0, HEAD_SIZE), np.float32)
    return {name: value for name, value in feeds.items() if name in inputs}


def input_shapes(session) -> dict[str, list]:
    return {each.name: each.shape for each in session.get_inputs()}


def greedy(
    session, tokens: np.ndarray, others: Mapping[str, np.ndarray] | None = None
) -> Iterator[np.ndarray]:
    """The logits for each next token, without end. Each is one run of the session."""
    names = [each.name for each in session.get_outputs() if each.name.startswith("present")]
    pasts = [name.replace("present", "past_key_values") for name in names]
    inputs, feeds, seen = input_shapes(session), dict(others or {}), 0
    while True:
        feeds |= step_feeds(inputs, tokens, seen)
        logits, *presents = session.run(["logits", *names], feeds)
        for name, present in zip(pasts, presents, strict=True):
            if not seen or ".encoder." not in name:  # Only the first run gives the encoder's.
                feeds[name] = present
        seen, tokens = seen + tokens.shape[1], logits[:, -1:].argmax(-1)
        yield logits[:, -1].copy()


def transcribe(encoder, decoder, seed: int) -> Iterator[np.ndarray]:
    """As `greedy`, for a clip of seeded noise."""
    features = np.random.default_rng(seed).standard_normal((1, 80, 3000), np.float32) / 2
    (states,) = encoder.run(["last_hidden_state"], {"input_features": features})
    yield from greedy(decoder, np.array([WHISPER_START]), {"encoder_hidden_states": states})


def _exported(name: str, repository: str) -> Path:
    """Optimum pins an older transformers, so it may lie in an environment of its own."""
    folder = cache_folder() / name
    if not folder.exists():
        if (command := shutil.which(os.environ.get("OPTIMUM_CLI", "optimum-cli"))) is None:
            raise UnavailableError("install optimum-onnx, or set OPTIMUM_CLI to its optimum-cli")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
            draft, task = Path(drafts, name), "text-generation-with-past"
            arguments = ["export", "onnx", "--model", repository, "--task", task, draft]
            export = subprocess.run([command, *arguments], capture_output=True, text=True)
            if export.returncode:
                raise UnavailableError(f"cannot export {repository}: {export.stderr[-200:]}")
            draft.replace(folder)
    return folder / "model.onnx"
