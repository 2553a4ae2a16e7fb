"""Each operator that recovery differentiates, against ONNX Runtime."""

import re

import numpy as np
import pytest

from ortlite.graph.load import load_model
from tests.support.compression import normal
from tests.support.models import assert_same, parse_model, run_ort

torch = pytest.importorskip("torch")

from ortlite.compress.recovery.interpreter import Interpreter  # noqa: E402
from ortlite.compress.recovery.operators import OPERATORS  # noqa: E402

X = normal(1, 2, 4, 5, 7)
CONSTANTS = {
    "row": normal(2, 7),
    "channels": 1 + np.abs(normal(3, 4)),
    "matrix": normal(4, 7, 3),
    "filters": normal(5, 4, 2, 3, 2),
    "flags": normal(6, 5, 7) > 0,
    "low": np.float32(-0.5),
    "two": np.float32(2),
    "scales": np.array([1, 1, 2, 1.5], np.float32),
    "picks": np.array([[-1, 0], [2, 2]]),
    "places": np.random.default_rng(0).integers(-7, 7, (2, 4, 5, 3)),
    **{
        name: np.array(value)
        for name, value in {
            "axes": [-1, 1],
            "starts": [-2, 1],
            "ends": [-(2**62), 2**62],
            "steps": [-2, 2],
            "pads": [0, 0, 1, 2, 0, 0, 3, 1],
            "shape": [0, -1, 7],
            "sizes": [3, 1],
            "larger": [3, 1, 1, 1, 1],
            "repeats": [1, 2, 1, 3],
        }.items()
    },
}
UNARY = """Abs Cos Dropout Elu Erf Exp Flatten<axis=-1> Gelu Gelu<approximate="tanh"> Identity Neg
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LeakyRelu<alpha=0.3> LogSoftmax Mish
    LpNormalization<axis=1> Reciprocal Relu Sigmoid Sin Softmax<axis=1> Softplus Tanh Transpose
    Transpose<perm=[0,2,3,1]> ReduceMean Swish"""
BODIES = [
    *(f"y = {operator}(x)" for operator in UNARY.split()),
    *(f"y = {name}(x, row)" for name in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu"]),
    *(f"y = Reduce{name}<keepdims=0>(x, axes)" for name in ["L2", "Max", "Mean", "Min", "Sum"]),
    *(f'y = Pad<mode="{mode}">(x, pads)' for mode in ["reflect", "edge"]),
    "y = Pad(x, pads, low)",
    "a = Pow(x, two) b = Sqrt(a) y = Log(b)",
    "a = Cast<to=11>(x) y = CastLike(a, x)",
    "y = AveragePool<kernel_shape=[2,3], strides=[2,2], pads=[1,0,0,1], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    "y = MaxPool<kernel_shape=[2,3], strides=[2,2], pads=[1,0,0,1], dilations=[2,1]>(x)",
    "y = BatchNormalization<epsilon=0.1>(x, channels, channels, channels, channels)",
    "y = InstanceNormalization(x, channels, channels)",
    "y = LayerNormalization<axis=-2>(x, row, row)",
    "y = RMSNormalization(x, row)",
    "y = Clip(x, low)",
    "y = Concat<axis=-2>(x, x, x)",
    "y = Conv<group=2, pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, filters, channels)",
    "y = ConvTranspose<group=2, pads=[1,0,0,1], strides=[2,3], output_padding=[1,0]>(x, filters)",
    'y = Einsum<equation="abcd,de->aeb">(x, matrix)',
    "y = Expand(x, larger)",
    "y = Gather<axis=-2>(x, picks)",
    "y = GatherElements<axis=3>(x, places)",
    "y = MatMul(x, matrix)",
    "y = Reshape(x, shape)",
    "y = Resize(x, , scales)",
    "y = Slice(x, starts, ends, axes, steps)",
    "y, rest = Split<axis=1>(x, sizes)",
    "rest, y = Split<axis=-1, num_outputs=2>(x)",
    "y = Unsqueeze(x, axes)",
    "a = Unsqueeze(x, axes) y = Squeeze(a, axes)",
    "y = Tile(x, repeats)",
    "y = Where(flags, x, low)",
    "s = Shape(x) a = Greater(x, low) b = Where(a, x, two) y = Reshape(b, s)",
]
OLD_BODIES = ["y = Softmax(x)", "y = Clip<min=-0.5>(x)", "y = Unsqueeze<axes=[0,3]>(x)"]
OLD_BODIES += ["y = Slice<starts=[1], ends=[3], axes=[2]>(x)", "y = ReduceSum<axes=[1]>(x)"]
OLD_BODIES += ["y = AveragePool<kernel_shape=[6,3], strides=[2,2], count_include_pad=1>(x)"]


@pytest.mark.parametrize(
    ("body", "opset"), [(body, 24) for body in BODIES] + [(body, 9) for body in OLD_BODIES]
)
def test_results_and_that_gradients_arrive(body, opset):
    used = {name: CONSTANTS[name] for name in re.findall(r"\w+", body) if name in CONSTANTS}
    model = parse_model(f"g (float[2, 4, 5, 7] x) => (y) {{ {body} }}", used, opset=opset)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    x = torch.tensor(X, device=device, requires_grad=True)
    (y,) = Interpreter(load_model(model).graph, ["x"], ["y"], device)({"x": x})
    tolerance = 1e-2 if "Conv" in body and device.type == "cuda" else 1e-5  # TensorFloat-32
    expected = run_ort(model, {"x": X})[0]
    assert_same(y.detach().cpu().numpy(), expected, rtol=tolerance, atol=tolerance)
    y.flatten()[::3].sum().backward()
    assert x.grad.any()


def test_every_operator_has_a_case():
    assert OPERATORS.keys() <= set(re.findall(r"= (\w+)", " ".join(BODIES)))
