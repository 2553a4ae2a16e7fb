"""Small seeded decoders, spelled as Optimum and as ONNX Runtime's model builder spell them."""

import numpy as np

from tests.support.models import make_graph, make_model, node

MICROSOFT = {"domain": "com.microsoft"}
WORDS, LAYERS, HEADS, SHARED, SIZE, POSITIONS = 50, 2, 4, 2, 16, 256
WIDTH = HEADS * SIZE
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class LowBitMatrix:
    """Random codes, and their `values`. The scales are powers of two, so that sums are exact."""

    def __init__(self, rng, rows, depth, size, bits, zeros=None, largest=1.0):
        self.size, self.bits, blocks = size, bits, -(-depth // size)
        self.codes = rng.integers(0, 2**bits, (rows, blocks, size))
        self.scales = np.float32(largest * rng.choice([-1, 0.5, 1], (rows, blocks)))
        points = rng.integers(0, 2**bits, (rows, blocks)) if zeros else np.array(2 ** (bits - 1))
        values = (self.codes - points[..., None]) * self.scales[..., None]
        self.values = values.reshape(rows, -1)[:, :depth]
        self.zeros = zeros and (self._packed(points) if zeros == "packed" else np.float32(points))

    def attributes(self):
        rows, depth = self.values.shape
        return {"N": rows, "K": depth, "bits": self.bits, "block_size": self.size}

    def inputs(self, name):
        return [name, f"{name}_s", "" if self.zeros is None else f"{name}_z"]

    def weights(self, name):
        stored = zip(
            self.inputs(name), [self._packed(self.codes), self.scales, self.zeros], strict=True
        )
        return {name: array for name, array in stored if name}

    def table(self, name):
        rows, depth = self.values.shape
        return self.weights(name) | {name: self._packed(self.codes.reshape(rows, -1)[:, :depth])}

    def _packed(self, codes):
        bits = codes[..., None] >> np.arange(self.bits) & 1
        return np.packbits(bits.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


class _Writer:
    def __init__(self):
        self.rng, self.nodes, self.weights = np.random.default_rng(0), [], {}

    def __call__(self, op_type, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(node(op_type, names, outputs or [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights[name := f"c{len(self.weights)}"] = np.asarray(value)
        return name

    def floats(self, *shape):
        return self.constant(
            self.rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        )

    def low_bits(self, x, rows):
        matrix = LowBitMatrix(self.rng, rows, WIDTH, 32, 4, "packed", largest=1 / 32)
        stored = matrix.weights("w").values()
        return self("MatMulNBits", x, *stored, **matrix.attributes(), **MICROSOFT)


def _rotations():
    angles = np.outer(np.arange(POSITIONS), 100.0 ** -np.linspace(0, 1, SIZE // 2))
    return np.float32(np.cos(angles)), np.float32(np.sin(angles))


def _inputs(*others):
    inputs = {
        name: (np.int64, ["batch", None]) for name in ("input_ids", "attention_mask", *others)
    }
    return inputs | {f"past.{n}": (np.float32, ["batch", SHARED, "past", SIZE]) for n in CACHE}


OUTPUTS = ["logits", *(f"present.{name}" for name in CACHE)]


def _plain(emit, *, with_past=True, prefix=""):
    """Llama's layers in basic operators, with a tied embedding."""

    def normalized(x):
        mean = emit("ReduceMean", emit("Mul", x, x), [-1])
        return emit("Div", x, emit("Sqrt", emit("Add", mean, np.float32(1e-5))))

    def heads(x, count):
        split = emit(
            "Reshape", emit("MatMul", x, emit.floats(WIDTH, count * SIZE)), [0, 0, count, SIZE]
        )
        return emit("Transpose", split, perm=[0, 2, 1, 3])

    def rotated(x):
        low, high = (emit("Slice", x, [n], [n + SIZE // 2], [3]) for n in (0, SIZE // 2))
        turned = emit("Concat", emit("Neg", high), low, axis=3)
        return emit("Add", emit("Mul", x, cos), emit("Mul", turned, sin))

    def cached(new, name):
        parts = [f"past.{name}", new] if with_past else [new]
        present = emit("Concat", *parts, axis=2, outputs=[f"{prefix}present.{name}"])
        repeated = emit("Expand", emit("Unsqueeze", present, [2]), [1, 1, HEADS // SHARED, 1, 1])
        return emit("Reshape", repeated, [0, HEADS, -1, SIZE])

    table = emit.floats(WORDS, WIDTH)
    x = emit("Gather", table, "input_ids")
    cos, sin = (
        emit("Unsqueeze", emit("Gather", np.tile(each, 2), "position_ids"), [1])
        for each in _rotations()
    )
    total, count = (emit("Gather", emit("Shape", n), 1) for n in ("attention_mask", "input_ids"))
    queries = emit("Unsqueeze", emit("Range", emit("Sub", total, count), total, 1), [1])
    padding = emit("Unsqueeze", emit("Cast", "attention_mask", to=9), [1, 2])
    seen = emit("And", emit("LessOrEqual", emit("Range", 0, total, 1), queries), padding)
    for layer in range(LAYERS):
        y = normalized(x)
        q, k = rotated(heads(y, HEADS)), cached(rotated(heads(y, SHARED)), f"{layer}.key")
        k = emit("Transpose", k, perm=[0, 1, 3, 2])
        scores = emit("MatMul", *(emit("Mul", each, np.float32(0.9)) for each in (q, k)))
        weights = emit("Softmax", emit("Where", seen, scores, np.float32(-1e9)))
        y = emit("MatMul", weights, cached(heads(y, SHARED), f"{layer}.value"))
        y = emit("Reshape", emit("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
        x = emit("Add", x, emit("Tanh", emit("MatMul", y, emit.floats(WIDTH, WIDTH))))
    emit("MatMul", normalized(x), emit("Transpose", table), outputs=[f"{prefix}logits"])


def plain_decoder():
    _plain(emit := _Writer())
    return make_model(emit.nodes, _inputs("position_ids"), OUTPUTS, emit.weights)


def merged_decoder():
    """An If chooses between the graph for a prompt and that for a step. They share the weights."""
    branches, weights = {}, {}
    for name, with_past in ("else_branch", False), ("then_branch", True):
        _plain(emit := _Writer(), with_past=with_past, prefix=name)
        branches[name] = make_graph(emit.nodes, outputs=[name + each for each in OUTPUTS])
        weights |= emit.weights
    inputs = _inputs("position_ids") | {"use_cache_branch": (np.bool_, [1])}
    return make_model(
        [node("If", "use_cache_branch", OUTPUTS, **branches)], inputs, OUTPUTS, weights
    )


def fused_decoder():
    """In ONNX Runtime's own operators, with 4-bit weights."""
    emit = _Writer()
    last = emit("Cast", emit("Sub", emit("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=6)
    total = emit("Cast", emit("Gather", emit("Shape", "attention_mask"), 1), to=6)
    cos, sin = map(emit.constant, _rotations())
    table = LowBitMatrix(emit.rng, WORDS, WIDTH, 32, 4)
    codes, scales = table.table("w").values()
    x = emit("GatherBlockQuantized", codes, "input_ids", scales, block_size=32, **MICROSOFT)
    y = emit("SimplifiedLayerNormalization", x, emit.floats(WIDTH), epsilon=1e-5)
    for layer in range(LAYERS):
        packed = emit.low_bits(y, (HEADS + 2 * SHARED) * SIZE)
        cache = [f"{layer}.key", f"{layer}.value"]
        y = emit(
            *("GroupQueryAttention", packed, "", "", *(f"past.{name}" for name in cache)),
            *(last, total, cos, sin),
            outputs=[f"attended{layer}", *(f"present.{name}" for name in cache)],
            **{"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1} | MICROSOFT,
        )
        outputs = [f"normalized{layer}", "", "", f"sum{layer}"]
        operands = x, emit.low_bits(y, WIDTH), np.full(WIDTH, 0.7, np.float32)
        y = emit("SkipSimplifiedLayerNormalization", *operands, outputs=outputs, **MICROSOFT)
        x = outputs[3]
    stored = table.weights("w").values()
    emit("MatMulNBits", y, *stored, outputs=["logits"], **table.attributes(), **MICROSOFT)
    return make_model(emit.nodes, _inputs(), OUTPUTS, emit.weights)


def step_feeds(model, tokens, cache=None):
    """For `tokens`, [batch, count], after those that `cache` remembers."""
    batch, count = tokens.shape
    cache = cache or [np.zeros((batch, SHARED, 0, SIZE), np.float32)] * len(CACHE)
    past = (cache[0].shape() if callable(cache[0].shape) else cache[0].shape)[2]
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones((batch, past + count), np.int64),
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
        "use_cache_branch": np.array([past > 0]),
    } | {f"past.{name}": value for name, value in zip(CACHE, cache, strict=True)}
    return {each.name: feeds[each.name] for each in model.graph.input}
