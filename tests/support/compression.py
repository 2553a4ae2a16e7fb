"""Small seeded models, and samples with the correlations that real inputs have."""

import numpy as np

from ortlite.graph.load import load_model
from ortlite.kernels.sparse.entries import dense
from tests.support.models import parse_model, run_ort


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def correlated(seed, *shape, rank=6):
    """Along the last axis, a few shared causes, a little noise, and a mean that is not zero."""
    causes = normal(seed, *shape[:-1], rank) @ normal(999, rank, shape[-1], scale=rank**-0.5)
    return causes + normal(seed + 1, *shape, scale=0.01) + np.float32(0.5)


def clustered(seed, count):
    """Inputs of the classifier, most of which are far from a boundary between classes."""
    centres = correlated(0, 6, 48) * 2
    return centres[np.arange(count) % 6] + normal(seed, count, 48, scale=0.05)


def classifier(output="logits", batch="n"):
    """From "x" [batch, 48] to ten scores."""
    weights = {
        "first": normal(1, 96, 48, scale=0.15),
        "first_bias": normal(2, 96, scale=0.2),
        "second": normal(3, 96, 80, scale=0.15),
        "second_bias": normal(4, 80, scale=0.2),
        "head": normal(5, 80, 10, scale=0.3),
    }
    text = f"""g (float[{batch}, 48] x) => (float[{batch}, 10] {output}) {{
        a = Gemm<transB = 1>(x, first, first_bias)
        b = Tanh(a)
        c = MatMul(b, second)
        d = Add(second_bias, c)
        e = Relu(d)
        {output} = MatMul(e, head)
    }}"""
    return parse_model(text, weights)


WORDS = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(58))]


def encoder(length="t"):
    """One block of a transformer, from tokens of `WORDS` and their mask to 32 features each."""
    weights = {
        "table": correlated(1, len(WORDS), 32),
        **{name: normal(seed, 32, 32, scale=0.2) for seed, name in enumerate("qkv", 3)},
        "up": normal(6, 32, 64, scale=0.2),
        "up_bias": normal(7, 64, scale=0.1),
        "down": normal(8, 64, 32, scale=0.2),
        "down_bias": normal(9, 32, scale=0.1),
        "gain": 1 + normal(10, 32, scale=0.1),
        "middle": np.array([1]),
        "hidden_by": np.float32(-1e4),
    }
    text = f"""g (int64[n, {length}] input_ids, int64[n, {length}] attention_mask)
            => (float[n, {length}, 32] last_hidden_state) {{
        x = Gather(table, input_ids)
        queries = MatMul(x, q)
        keys = MatMul(x, k)
        values = MatMul(x, v)
        keys_t = Transpose<perm = [0, 2, 1]>(keys)
        scores = MatMul(queries, keys_t)
        flat = Cast<to = 9>(attention_mask)
        visible = Unsqueeze(flat, middle)
        masked = Where(visible, scores, hidden_by)
        attention = Softmax(masked)
        mixed = MatMul(attention, values)
        stream = Add(x, mixed)
        a = MatMul(stream, up)
        b = Add(a, up_bias)
        c = Gelu(b)
        d = MatMul(c, down)
        e = Add(d, down_bias)
        f = Add(e, stream)
        last_hidden_state = LayerNormalization(f, gain)
    }}"""
    return parse_model(text, weights)


def token_samples(seed, count, length=8):
    """One feed, in which each sequence ends with up to half its length of padding."""
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
    ids = random.integers(2, len(WORDS), (count, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def stored(model):
    """The constants of a model or a file, as dense arrays."""
    constants = load_model(model).graph.constants
    return {name: dense(value) for name, value in constants.items()}


def error_in_ort(original, other, feeds):
    """The relative L2 error of the first output."""
    expected, actual = (run_ort(model, feeds)[0].astype(float) for model in (original, other))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
