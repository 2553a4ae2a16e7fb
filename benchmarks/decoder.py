"""distilgpt2, exported with its key-value cache. `python -m benchmarks.decoder` prints the path."""

from pathlib import Path

import numpy as np
import onnx

from benchmarks.cache import cached
from benchmarks.export import export, pretrained

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


def distilgpt2() -> Path:
    """Takes what `step_feeds` makes, and gives the logits followed by the longer cache."""
    return cached("distilgpt2-cache", _export)


def step_feeds(tokens: np.ndarray, cache: list[np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """The feeds for new `tokens`, [batch, length], after those that `cache` remembers."""
    batch, length = tokens.shape
    cache = cache or [np.zeros((batch, HEADS, 0, HEAD_SIZE), np.float32)] * len(CACHE)
    past = cache[0].shape[2]
    return {
        "input_ids": tokens,
        "position_ids": np.tile(np.arange(past, past + length, dtype=np.int64), (batch, 1)),
        "attention_mask": np.ones((batch, past + length), np.int64),
    } | {f"past.{name}": value for name, value in zip(CACHE, cache, strict=True)}


def _export() -> onnx.ModelProto:
    model = pretrained(REPOSITORY, "AutoModelForCausalLM")
    import torch
    from transformers import DynamicCache

    class FlatCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            cache = DynamicCache()
            for layer in range(LAYERS):
                cache.update(
                    inputs.pop(f"past.{layer}.key"), inputs.pop(f"past.{layer}.value"), layer
                )
            logits = self.model(**inputs, past_key_values=cache).logits
            present = (part for layer in cache.layers for part in (layer.keys, layer.values))
            return dict(zip(outputs, (logits, *present), strict=True))

    outputs = ["logits", *(f"present.{name}" for name in CACHE)]
    past = [np.zeros((2, HEADS, 5, HEAD_SIZE), np.float32) for _ in CACHE]
    feeds = step_feeds(np.ones((2, 3), np.int64), past)
    axes = {name: {0: "batch", 2: "past"} for name in feeds}
    axes["input_ids"] = axes["position_ids"] = {0: "batch", 1: "length"}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    return export(FlatCache(), feeds, outputs, axes)


if __name__ == "__main__":
    print(distilgpt2())
