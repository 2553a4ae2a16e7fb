"""The benchmarks' real models, and inputs for them.

Pruned ones are not retrained, so they show speed and agreement, not accuracy.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.cache import cached, download
from benchmarks.export import export, pretrained
from ortlite.tools.pruning import prune_by_magnitude

# Each export's opset (None for dynamo) and kind of attention.
BERT_EXPORTS = {
    f"{exporter}-{attention}": (opset, attention)
    for exporter, opset in [("opset14", 14), ("opset17", 17), ("dynamo", None)]
    for attention in ["eager", "sdpa"]
}


def minilm(sparsity: float = 0.0, *, sparse: bool = False) -> Path:
    """all-MiniLM-L6-v2, with zeros stored in dense initializers or left out of sparse ones."""
    original = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return pruned("minilm", original, sparsity, sparse=sparse)


def bert(sparsity: float = 0.0, variant: str = "opset17-sdpa", *, sparse: bool = False) -> Path:
    """BERT-base in one of `BERT_EXPORTS`, with a dynamic batch and length."""
    opset, attention = BERT_EXPORTS[variant]

    def build() -> onnx.ModelProto:
        module = pretrained("google-bert/bert-base-uncased", attn_implementation=attention)
        outputs = ["last_hidden_state", "pooler_output"]
        return export(module, token_feeds(2, 16), outputs, {0: "batch", 1: "length"}, opset=opset)

    name = f"bert-{variant}"
    return pruned(name, cached(name, build), sparsity, sparse=sparse)


def token_feeds(batch: int, length: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded inputs of a BERT-like encoder. Up to a quarter of each sequence is padding."""
    random = np.random.default_rng([seed, batch, length])
    used = length - random.integers(min(1, length // 4), length // 4 + 1, (batch, 1))
    positions = np.arange(length)
    mask = (positions < used).astype(np.int64)
    return {
        "input_ids": random.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask,
        "token_type_ids": (positions > used // 2) * mask,
    }


def pruned(
    name: str,
    original: Path,
    sparsity: float,
    *,
    sparse: bool = False,
    op_types: Collection[str] = ("MatMul", "Gemm"),
    skip: int = 0,
) -> Path:
    """A cached copy of a model in which the weights of `op_types`, after the first `skip`, are
    pruned by magnitude and scaled back to their norm, so that outputs still follow inputs."""
    if not sparsity and not sparse:
        return original

    def build() -> onnx.ModelProto:
        model = onnx.load(original)
        for tensor in _weights(model.graph, op_types)[skip:]:
            weight = numpy_helper.to_array(tensor)
            kept = prune_by_magnitude(weight, sparsity)
            kept *= np.linalg.norm(weight) / np.linalg.norm(kept)
            if sparse:
                positions = np.flatnonzero(kept)
                values = numpy_helper.from_array(kept.ravel()[positions], tensor.name)
                indices = numpy_helper.from_array(positions)
                model.graph.sparse_initializer.append(
                    helper.make_sparse_tensor(values, indices, kept.shape)
                )
                index = [t.name for t in model.graph.initializer].index(tensor.name)
                del model.graph.initializer[index]
            else:
                tensor.CopyFrom(numpy_helper.from_array(kept, tensor.name))
        return model

    return cached(f"{name}-{sparsity * 100:g}{'-sparse' if sparse else ''}", build)


def _weights(graph: onnx.GraphProto, op_types: Collection[str]) -> list[onnx.TensorProto]:
    tensors = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) > 1}
    found = {}
    branches = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    for node in (node for each in (graph, *branches) for node in each.node):
        if node.op_type in ("Transpose", "Identity") and node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
        elif node.op_type in op_types:
            found |= {
                tensors[name].name: tensors[name] for name in node.input[:2] if name in tensors
            }
    return list(found.values())
