"""Small valid models, with feeds, that between them reach most of the loader and the kernels."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.models import parse_model, prune, sparse_initializer

_DOMAINS = '"ai.onnx.ml": 1, "ai.ortlite": 1, "com.microsoft": 1, "local": 1'


def own_seeds():
    """A list of (name, model, feeds)."""
    rng = np.random.default_rng(0)

    def dense(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    def pruned(*shape):
        return prune(dense(*shape), 0.85)

    def sparse(*shape, **options):
        return sparse_initializer(pruned(*shape), **options)

    def ints(*items):
        return np.array(items, np.int64)

    seeds = []

    def seed(text, feeds, /, opset=21, **weights):
        header = f'<ir_version: 10, opset_import: ["": {opset}, {_DOMAINS}]>'
        model = parse_model(header + text, weights)
        seeds.append((model.graph.name, model, feeds))

    seed(
        """mlp (float[n, 9] x) => (float[n, 5] y) {
            a = MatMul(x, w)  b = Add(a, bias)  c = Relu(b)
            d = Gemm<transB=1, alpha=0.5>(c, v, last)  y = Softmax<axis=-1>(d) }""",
        {"x": dense(3, 9)},
        w=sparse(9, 11), bias=dense(11), v=sparse(5, 11, linear=False), last=dense(5),
    )  # fmt: skip
    seed(
        """masked (float[2, 7] x) => (float[2, 6] y) {
            t = Transpose<perm=[1, 0]>(w)  c = Cast<to=1>(t)  m = Mul(c, mask)
            r = Reshape(m, shape)  y = MatMul(x, r) }""",
        {"x": dense(2, 7)},
        w=sparse_initializer(pruned(3, 14).astype(np.float16), index_dtype=np.int8),
        mask=dense(14, 3), shape=ints(7, -1),
    )  # fmt: skip
    seed(
        """attention (int64[b, s] ids, float[b, 1, 1, s] mask) => (float[b, s, 8] y) {
            e = Gather(table, ids)  h = LayerNormalization<axis=-1>(e, gain, shift)
            dims = Shape<end=2>(h)  split = Concat<axis=0>(dims, heads)
            p = MatMul(h, w)  r = Reshape(p, split)
            q = Transpose<perm=[0, 2, 1, 3]>(r)  k = Transpose<perm=[0, 2, 3, 1]>(r)
            qk = MatMul(q, k)  two = Constant<value_float=2.0>()  scaled = Div(qk, two)
            masked = Add(scaled, mask)  weights = Softmax(masked)  mixed = MatMul(weights, q)
            back = Transpose<perm=[0, 2, 1, 3]>(mixed)  whole = Shape(h)
            joined = Reshape(back, whole)  g = Gelu(joined)  y = Add(g, h) }""",
        {"ids": ints(3, 0, 9, 4, 4, 1).reshape(2, 3), "mask": dense(2, 1, 1, 3)},
        table=sparse(10, 8), gain=dense(8), shift=dense(8), w=pruned(8, 8), heads=ints(2, 4),
    )  # fmt: skip
    seed(
        """old_norm (float[2, 3, 6] x) => (float[2, 3, 1, 4] y) {
            mean = ReduceMean<axes=[-1]>(x)  d = Sub(x, mean)  square = Pow(d, two)
            variance = ReduceMean<axes=[2]>(square)  deviation = Sqrt(variance)
            n = Div(d, deviation)  p = MatMul(n, w)  e = Erf(p)  s = Softmax<axis=1>(e)
            kept = Dropout<ratio=0.1>(s)  y = Unsqueeze<axes=[2]>(kept) }""",
        {"x": dense(2, 3, 6)},
        opset=11, two=np.float32(2), w=pruned(6, 4),
    )  # fmt: skip
    seed(
        """cnn (float[n, 2, h, w] x) => (float[n, 3] y) {
            a = Conv<pads=[1, 1, 1, 1], strides=[1, 2], kernel_shape=[3, 3]>(x, first, bias)
            b = BatchNormalization(a, gain, bias, bias, gain)  c = HardSwish(b)
            d = Conv<group=4, auto_pad="SAME_UPPER">(c, depthwise)  r = Add(c, d)
            e = MaxPool<kernel_shape=[2, 2], strides=[2, 1], ceil_mode=1>(r)
            f = AveragePool<kernel_shape=[2, 1], pads=[1, 0, 0, 0]>(e)
            g = GlobalAveragePool(f)  flat = Flatten(g)  y = Gemm(flat, head) }""",
        {"x": dense(1, 2, 7, 6)},
        first=sparse(4, 2, 3, 3, linear=False), bias=dense(4), gain=np.abs(dense(4)),
        depthwise=dense(4, 1, 3, 3), head=dense(4, 3),
    )  # fmt: skip
    seed(
        """vocoder (float[1, 4, t] x) => (float[1, 2, u] y) {
            p = Pad<mode="reflect">(x, pads)  a = Conv<dilations=[2], group=2>(p, w)
            b = LeakyRelu<alpha=0.1>(a)
            c = ConvTranspose<strides=[2], pads=[1, 1], output_padding=[1]>(b, up)
            d = Resize<mode="linear">(c, , scales)  y = Tanh(d) }""",
        {"x": dense(1, 4, 9)},
        pads=ints(0, 0, 2, 0, 0, 1), w=pruned(6, 2, 3), up=sparse(6, 2, 4),
        scales=np.float32([1, 1, 1.5]),
    )  # fmt: skip
    seed(
        """indexing (float[3, 4] x) => (float[a, b] y, int64[c, d] where, float[3, 2] top) {
            s = Slice(x, starts, ends, axes, steps)  t = Tile(s, ends)
            left, right = Split<axis=0, num_outputs=2>(t)  y = Concat<axis=1>(right, left)
            top, order = TopK<axis=1>(x, k)  picked = GatherElements<axis=1>(x, order)
            put = ScatterElements<axis=1>(x, order, picked)  upper = Trilu(put)
            where = NonZero(upper) }""",
        {"x": dense(3, 4)},
        starts=ints(0, 1), ends=ints(2, 4), axes=ints(0, -1), steps=ints(1, 2), k=ints(2),
    )  # fmt: skip
    seed(
        """sizes (float[n, 5] x) => (float[n, 5] y, float[n, 4] hot) {
            shape = Shape(x)  rows = Gather(shape, zero)  range = Range(zero, rows, one)
            hot = OneHot(range, depth, values)  column = Unsqueeze(range, axes)
            wide = Expand(column, shape)  cast = CastLike(wide, x)
            fill = ConstantOfShape<value=float[1] {2}>(shape)  big = Greater(x, fill)
            chosen = Where(big, cast, x)  y = CumSum(chosen, one) }""",
        {"x": dense(3, 5)},
        zero=np.int64(0), one=np.int64(1), depth=np.int64(4), values=dense(2), axes=ints(1),
    )  # fmt: skip
    seed(
        """branch (float[2, 5] x, bool test) => (float[2, m] y) {
            y = If(test) <
                then_branch = yes () => (float[2, 3] a) { a = MatMul(x, w) },
                else_branch = no () => (float[2, 5] b) { c = Identity(x)  b = Neg(c) }> }""",
        {"x": dense(2, 5), "test": np.array(True)},
        w=sparse(5, 3),
    )
    seed(
        """loop (float[2, 6] x) => (float[2, 6] y, float[n] sums, float[6] total) {
            y, sums = Loop(count, go, x) <body = step (int64 i, bool c, float[2, 6] h)
                => (bool again, float[2, 6] next, float sum) {
                again = Identity(c)  next = MatMul(h, w)  sum = ReduceSum<keepdims=0>(next) }>
            total, rows = Scan(start, y) <num_scan_inputs=1, body = row (float[6] s, float[6] r)
                => (float[6] t, float[6] u) { t = Add(s, r)  u = Abs(t) }> }""",
        {"x": dense(2, 6)},
        count=np.int64(3), go=np.True_, w=sparse(6, 6), start=dense(6),
    )  # fmt: skip
    seed(
        """functions (float[2, 4] x) => (float[2, 4] y) { y = local.Twice<slope=0.3>(x, w) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (a, w) => (c) {
            b = local.Layer<alpha: float = @slope>(a, w)  c = local.Layer(b, w) }
        <domain: "local", opset_import: ["": 21]>
        Layer <alpha> (a, w) => (c) { b = MatMul(a, w)  c = Elu<alpha: float = @alpha>(b) }""",
        {"x": dense(2, 4)},
        w=sparse(4, 4),
    )
    seed(
        """sequences (float[4, 3] x) => (float[n, 3] y, int64 length) {
            parts = SplitToSequence(x, sizes)  first = SequenceAt(parts, zero)
            more = SequenceInsert(parts, first)  length = SequenceLength(more)
            maybe = Optional(more)  again = OptionalGetElement(maybe)
            y = ConcatFromSequence<axis=0>(again) }""",
        {"x": dense(4, 3)},
        sizes=ints(1, 3), zero=np.int64(0),
    )  # fmt: skip
    seed(
        """quantized (float[2, 6] x) => (float[2, 4] y, int32[2, 4] z) {
            w = DequantizeLinear<axis=1>(q, scales, zeros)  y = MatMul(x, w)
            bytes, scale, zero = DynamicQuantizeLinear(x)  z = MatMulInteger(bytes, q, zero) }""",
        {"x": dense(2, 6)},
        q=sparse_initializer((pruned(6, 4) * 30).astype(np.int8)), scales=dense(4),
        zeros=np.zeros(4, np.int8),
    )  # fmt: skip
    seed(
        """classifier (float[n, 2] x) => (string[n] label, seq(map(string, float)) scores) {
            s = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 2.0]>(x)
            label, raw = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, -1.0, 2.0],
                intercepts=[0.5, 0.0], classlabels_strings=["a", "b"], post_transform="LOGISTIC">(s)
            p = ai.onnx.ml.Normalizer<norm="L1">(raw)
            scores = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(p) }""",
        {"x": dense(3, 2)},
    )
    seed(
        """relay (float[3, 3] x) => (float[6] y, float[4, 3] z) {
            a = ai.ortlite.sparse_dense(x, data, indices, indptr)  b = ai.ortlite.round(a)
            y = ai.ortlite.reshape(b, shape)
            z = com.microsoft.SparseToDenseMatMul<alpha=2.0, transB=1>(w, x) }""",
        {"x": dense(3, 3)},
        data=dense(3), indices=ints(0, 2, 1), indptr=ints(0, 2, 3), shape=ints(-3), w=sparse(4, 3),
    )  # fmt: skip
    seed(
        """stored (float[3, 4] x, float[3, 4] default)
            => (float[3, 4] y, sparse_tensor(float[4, 3]) z, string[2, 2] words, float[5] wide) {
            y = Add(x, default)  z = Transpose(w)  words = Identity(text)
            wide = Cast<to=1>(nibbles) }""",
        {"x": dense(3, 4)},
        default=sparse(3, 4), w=sparse(3, 4, index_dtype=np.int32, linear=False),
        text=sparse_initializer(np.array([["", "é"], ["b", ""]], object)),
        nibbles=ints(1, -8, 0, 7, 3).astype("int4"),
    )  # fmt: skip
    seed(
        """recurrent (float[3, 1, 2] x) => (float[3, 3] y) {
            all, last = LSTM<hidden_size=3>(x, w, r)  flat = Squeeze(all, axes)
            y = Einsum<equation="ij,kj->ik">(flat, flat) }""",
        {"x": dense(3, 1, 2)},
        w=dense(1, 12, 2), r=dense(1, 12, 3), axes=ints(1, 2),
    )  # fmt: skip
    seed(
        "external (float[2, 9] x) => (float[2, 7] y) { y = Gemm(x, w, bias) }",
        {"x": dense(2, 9)},
        w=sparse(9, 7), bias=dense(7),
    )  # fmt: skip
    return seeds


def onnx_seeds():
    """onnx's own small cases for single operators, which take a while to make."""
    from onnx.backend.test.loader import load_model_tests

    seeds = []
    for case in load_model_tests(kind="node"):
        values = [
            numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            for value in case.data_sets[0][0]
        ]
        if "expanded" not in case.name and sum(getattr(v, "size", 1) for v in values) < 5000:
            names = [info.name for info in case.model.graph.input]
            feeds = dict(zip(names, values, strict=False))
            seeds.append((case.name, _with_constant_operands(case.model, feeds), feeds))
    return seeds


def _with_constant_operands(model, feeds):
    """All tensors but the first go into the file, where the damage can reach axes and shapes."""
    for info in list(model.graph.input)[1:]:
        if info.type.HasField("tensor_type") and info.name in feeds:
            value = np.asarray(feeds[info.name])
            model.graph.initializer.append(numpy_helper.from_array(value, info.name))
            model.graph.input.remove(info)
    return model
