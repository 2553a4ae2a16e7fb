"""The shape of each operator's result, as far as it is certain before a run.

A rule is a claim about runs that succeed. It never reads the shapes that a file declares for
intermediate values, which are often stale. An operator without a rule has an unknown shape.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ortlite.graph.facts import (
    Operands,
    Size,
    Sizes,
    Symbol,
    require,
    resolve_axes,
    resolve_axis,
    unknown_sizes,
)

# A rule gives the first output's shape, or a list with one for each output.
ShapeRule = Callable[[Operands], Sizes | list[Sizes]]
SHAPE_RULES: dict[str, ShapeRule] = {}


def _rule(op_types: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(op_types.split(), rule))
        return rule

    return register


def _broadcast_sizes(a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        # Long chains of distinct symbols would make the sets, and the time, grow without bound.
        roots = a.roots | b.roots
        return Symbol(a.label or b.label, roots) if len(roots) <= 16 else Symbol()
    require(isinstance(a, Symbol) or isinstance(b, Symbol))
    return a if isinstance(a, int) else b


def _broadcast(a: Sizes, b: Sizes) -> Sizes:
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple(map(_broadcast_sizes, a, b))


def _product(sizes: Iterable[Size]) -> Size:
    factors = [size for size in sizes if size != 1]
    integers = [size for size in factors if isinstance(size, int)]
    if len(integers) == len(factors):
        return math.prod(integers)
    return factors[0] if len(factors) == 1 else Symbol()


def _sum(sizes: Iterable[Size | None]) -> Size:
    terms = [size for size in sizes if size != 0]
    integers = [size for size in terms if isinstance(size, int)]
    if len(integers) == len(terms):
        return sum(integers)
    return terms[0] if len(terms) == 1 and terms[0] is not None else Symbol()


def _with(shape: Sizes, axis: int, size: Size) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


@_rule("""
    Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization BitwiseNot Cast CastLike Ceil Celu Clip
    Cos Cosh CumSum DequantizeLinear Dropout Elu Erf Exp EyeLike Floor Gelu
    GroupNormalization HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN LRN
    LeakyRelu Log LogSoftmax LpNormalization Mish Neg Not QuantizeLinear
    RandomNormalLike RandomUniformLike Reciprocal Relu RotaryEmbedding Round
    ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish
    Tan Tanh ThresholdedRelu Trilu LayerNormalization RMSNormalization
    Affine ImageScaler ParametricSoftplus Scale ScaledTanh
""")
def _same(x: Operands) -> Sizes:
    return x.shape()


@_rule("DynamicQuantizeLinear")
def _dynamic_quantize(x: Operands) -> list[Sizes]:
    return [x.shape(), (), ()]


@_rule("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual
    Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor
""")
def _elementwise(x: Operands) -> Sizes:
    require(not x.attribute("broadcast"))  # before opset 7, which aligned shapes differently
    shape = x.shape()
    for position in filter(x.has, range(1, len(x.inputs))):
        shape = _broadcast(shape, x.shape(position))
    return shape


@_rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(x: Operands) -> Sizes:
    a, b = x.shape(0), x.shape(3 if x.node.op_type == "QLinearMatMul" else 1)
    require(a and b)
    return _broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@_rule("Gemm")
def _gemm(x: Operands) -> Sizes:
    a, b = x.shape(0), x.shape(1)
    require(len(a) == len(b) == 2)
    return a[1 if x.attribute("transA") else 0], b[0 if x.attribute("transB") else 1]


@_rule("Attention")
def _attention(x: Operands) -> Sizes:
    query, value = x.shape(0), x.shape(2)
    require(len(query) == len(value) > 2)
    return (*query[:-1], value[-1] if len(query) == 4 else Symbol())


# The kernels own the geometry of windows, so spatial sizes stay unknown here.
@_rule("Conv ConvInteger QLinearConv ConvTranspose")
def _convolution(x: Operands) -> Sizes:
    image, weight = x.shape(0), x.shape(3 if x.node.op_type == "QLinearConv" else 1)
    require(len(image) == len(weight) > 2)
    channels = weight[0]
    if x.node.op_type == "ConvTranspose":
        channels = _product([weight[1], x.attribute("group", 1)])
    return image[0], channels, *unknown_sizes(len(image) - 2)


@_rule("AveragePool LpPool MaxPool")
def _pool(x: Operands) -> list[Sizes]:
    return [x.shape()[:2] + unknown_sizes(len(x.shape()) - 2)] * 2


@_rule("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _global_pool(x: Operands) -> Sizes:
    return x.shape()[:2] + (1,) * (len(x.shape()) - 2)


@_rule("Crop DepthToSpace GridSample Resize SpaceToDepth TopK Upsample")
def _same_rank(x: Operands) -> list[Sizes]:
    return [unknown_sizes(len(x.shape()))] * 2


@_rule("Tile")
def _tile(x: Operands) -> Sizes:
    shape = x.shape()
    if x.node.version < 6 or len(x.facts(1).items or ()) != len(shape):
        return unknown_sizes(len(shape))
    return tuple(map(_product, zip(shape, _requested(x, 1), strict=True)))


@_rule("Pad")
def _pad(x: Operands) -> Sizes:
    shape = x.shape()
    pads = x.attribute("pads") or (x.has(1) and x.facts(1).items) or ()
    if x.has(3) or len(pads) != 2 * len(shape):
        return unknown_sizes(len(shape))
    return tuple(map(_sum, zip(shape, pads, pads[len(shape) :], strict=False)))


@_rule("GRU LSTM RNN")
def _recurrent(x: Operands) -> list[Sizes]:
    return [unknown_sizes(4), unknown_sizes(3), unknown_sizes(3)]


@_rule("""
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare
""")
def _reduce(x: Operands) -> Sizes:
    shape = x.shape()
    axes = [x.attribute("axis", 0)] if x.node.op_type.startswith("Arg") else x.integers(1, "axes")
    if not axes and x.attribute("noop_with_empty_axes"):
        return shape
    reduced = resolve_axes(axes or range(len(shape)), len(shape))
    if x.attribute("keepdims", 1):
        return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in reduced)


@_rule("Shape")
def _shape(x: Operands) -> Sizes:
    if x.facts(0).shape is None:
        return (Symbol(),)
    return (len(x.shape()[x.attribute("start") : x.attribute("end")]),)


@_rule("Size")
def _size(x: Operands) -> Sizes:
    return ()


@_rule("Range")
def _range(x: Operands) -> Sizes:
    start, limit, step = (x.facts(position).items for position in range(3))
    if start == (0,) and step == (1,) and limit and limit[0] is not None:
        return (max(limit[0], 0) if isinstance(limit[0], int) else limit[0],)
    return (Symbol(),)


@_rule("NonZero")
def _nonzero(x: Operands) -> Sizes:
    return len(x.facts(0).shape or ()) or Symbol(), Symbol()


def _requested(x: Operands, position: int) -> Sizes:
    return tuple(Symbol() if item is None else item for item in x.items(position))


@_rule("ConstantOfShape")
def _constant_of_shape(x: Operands) -> Sizes:
    return _requested(x, 0)


@_rule("Expand")
def _expand(x: Operands) -> Sizes:
    return _broadcast(x.shape(), _requested(x, 1))


@_rule("Reshape")
def _reshape(x: Operands) -> Sizes:
    source, target = x.facts(0).shape, x.items(1)
    sizes: list[Size] = []
    for axis, item in enumerate(target):
        under = source[axis] if source and axis < len(source) else Symbol()
        if item is None:
            sizes.append(Symbol())
        elif x.attribute("allowzero") or item == under:
            sizes.append(item)
        elif isinstance(item, Symbol):
            # It may turn out 0 and copy the size under it, which is 0 too if broadcast from it.
            is_safe = isinstance(under, Symbol) and item.roots <= under.roots
            sizes.append(item if is_safe else Symbol(item.label))
        else:
            sizes.append(item or under)
    if -1 in sizes:
        free = sizes.index(-1)
        sizes[free] = _quotient(source, sizes[:free] + sizes[free + 1 :])
    return tuple(sizes)


def _quotient(source: Sizes | None, divisors: list[Size]) -> Size:
    if source is None:
        return Symbol()
    rest, divisor = list(source), 1
    for size in divisors:
        if isinstance(size, int):
            divisor *= size
        elif size in rest:
            rest.remove(size)
        else:
            return Symbol()
    count = math.prod(size for size in rest if isinstance(size, int))
    if divisor <= 0 or count % divisor:
        return Symbol()
    return _product([count // divisor, *(size for size in rest if isinstance(size, Symbol))])


@_rule("Flatten")
def _flatten(x: Operands) -> Sizes:
    shape, axis = x.facts(0).shape, x.attribute("axis", 1)
    return unknown_sizes(2) if shape is None else (_product(shape[:axis]), _product(shape[axis:]))


@_rule("Squeeze")
def _squeeze(x: Operands) -> Sizes:
    shape = x.shape()
    if (axes := x.integers(1, "axes")) is None:
        require(all(isinstance(size, int) for size in shape))
        return tuple(size for size in shape if size != 1)
    require(axes)  # runtimes differ on whether an empty list means every axis
    dropped = resolve_axes(axes, len(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@_rule("Unsqueeze")
def _unsqueeze(x: Operands) -> Sizes:
    sizes, axes = list(x.shape()), x.integers(1, "axes") or []
    for axis in sorted(resolve_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return tuple(sizes)


@_rule("Transpose")
def _transpose(x: Operands) -> Sizes:
    shape = x.shape()
    order = x.attribute("perm", range(len(shape))[::-1])
    require(sorted(order) == list(range(len(shape))))
    return tuple(shape[axis] for axis in order)


@_rule("Concat")
def _concat(x: Operands) -> Sizes:
    shapes = [x.shape(position) for position in range(len(x.inputs))]
    require(all(len(shape) == len(shapes[0]) for shape in shapes))
    axis = resolve_axis(x.attribute("axis", 1), len(shapes[0]))
    return _with(shapes[0], axis, _sum(shape[axis] for shape in shapes))


@_rule("Split")
def _split(x: Operands) -> list[Sizes]:
    shape, count = x.shape(), len(x.node.outputs)
    axis = resolve_axis(x.attribute("axis", 0), len(shape))
    total = shape[axis]
    lengths: Sizes = tuple(Symbol() for _ in range(count))
    if x.has(1) or x.attribute("split"):
        lengths = tuple(x.attribute("split") or _requested(x, 1))
    elif isinstance(total, int) and total % count == 0:
        lengths = (total // count,) * count
    return [_with(shape, axis, length) for length in lengths]


def slice_length(size: int, start: int, end: int, step: int) -> int | None:
    """None where ONNX and Python may disagree, or the slice is invalid."""
    if step == 0 or (step < 0 and (start < -size or end >= size)):
        return None
    return len(range(size)[start:end:step])


@_rule("Slice")
def _slice(x: Operands) -> Sizes:
    shape = x.shape()
    starts, ends = (
        x.attribute(name) if x.node.version < 10 else x.items(position)
        for position, name in ((1, "starts"), (2, "ends"))
    )
    axes = resolve_axes(x.integers(3, "axes") or range(len(starts)), len(shape))
    steps = x.items(4) if x.has(4) else [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, length = shape[axis], None
        if start == 0 and step == 1 and end in (size, 2**63 - 1):
            continue
        match size, start, end, step:
            case int(), int(), int(), int():
                length = slice_length(size, start, end, step)
        shape = _with(shape, axis, Symbol() if length is None else length)
    return shape


@_rule("Gather")
def _gather(x: Operands) -> Sizes:
    table = x.shape()
    axis = resolve_axis(x.attribute("axis", 0), len(table))
    return table[:axis] + x.shape(1) + table[axis + 1 :]


@_rule("GatherElements")
def _gather_elements(x: Operands) -> Sizes:
    return x.shape(1)


@_rule("GatherND")
def _gather_nd(x: Operands) -> Sizes:
    table, indices, batch = x.shape(0), x.shape(1), x.attribute("batch_dims", 0)
    depth = indices[-1] if indices else None
    require(isinstance(depth, int) and 0 <= batch < len(indices))
    return indices[:-1] + table[batch + depth :]


@_rule("OneHot")
def _one_hot(x: Operands) -> Sizes:
    return unknown_sizes(len(x.shape()) + 1)


@_rule("Einsum")
def _einsum(x: Operands) -> Sizes:
    _, arrow, result = x.attribute("equation").replace(" ", "").partition("->")
    require(arrow and "." not in result)
    return unknown_sizes(len(result))
