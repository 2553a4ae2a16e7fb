"""Convolutional models for the benchmarks, and inputs for them.

Pruned ones are not retrained, so they show speed and agreement, not accuracy.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.cache import cached, download
from benchmarks.export import export, pretrained
from benchmarks.models import pruned
from ortlite.tools.pruning import prune_by_magnitude

PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def resnet(sparsity: float = 0.0, *, sparse: bool = False) -> Path:
    """ResNet-50 with a dynamic batch and image size. Its first convolution is never pruned."""

    def build() -> onnx.ModelProto:
        module = pretrained("microsoft/resnet-50", "AutoModelForImageClassification")
        axes = {0: "batch", 2: "height", 3: "width"}
        return export(module, image_feeds(2, 224), ["logits"], axes)

    original = cached("resnet50", build)
    return pruned("resnet50", original, sparsity, sparse=sparse, op_types=["Conv"], skip=1)


def piper(sparsity: float = 0.0) -> Path:
    """Piper's voice en_US-ljspeech-medium, a VITS model."""
    original = download("rhasspy/piper-voices", PIPER_VOICE)
    return pruned("piper", original, sparsity, op_types=["Conv", "ConvTranspose"])


def image_feeds(batch: int, size: int) -> dict[str, np.ndarray]:
    return {"pixel_values": _normal(batch, 3, size, size)}


def signal_feeds(channels: int, length: int) -> dict[str, np.ndarray]:
    return {"x": _normal(1, channels, length)}


def piper_feeds(phonemes: int = 40) -> dict[str, np.ndarray]:
    """Seeded phonemes with Piper's start, separator and end symbols, and no noise."""
    spoken = np.random.default_rng(phonemes).integers(14, 39, phonemes)
    ids = [1, 0, *(each for phoneme in spoken for each in (phoneme, 0)), 2]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def conv_1d(sparsity: float) -> Path:
    """256 to 256 channels, filter 7, dilation 3."""
    return _one_layer("Conv", (256, 256, 7), sparsity, dilations=[3], pads=[9, 9])


def conv_transpose_1d(sparsity: float) -> Path:
    """256 to 128 channels, filter 16, stride 8."""
    return _one_layer("ConvTranspose", (256, 128, 16), sparsity, strides=[8], pads=[4, 4])


def _one_layer(op_type: str, shape: tuple[int, ...], sparsity: float, **attributes) -> Path:
    def build() -> onnx.ModelProto:
        net = _Network(sparsity)
        bias = net.constant(_normal(shape[op_type == "ConvTranspose"]))
        y = net.add(op_type, "x", net.weight(shape, pruned=True), bias, **attributes)
        return net.model("x", ["batch", 256, "length"], {y: 3})

    return cached(f"{op_type.lower()}-1d-{sparsity * 100:g}", build)


def mobilenet(sparsity: float = 0.0) -> Path:
    """MobileNetV2's inverted residual blocks, with seeded weights."""

    def build() -> onnx.ModelProto:
        net = _Network(sparsity)
        bounds = net.constant(np.float32(0)), net.constant(np.float32(6))

        def layer(x: str, channels: int, size: int = 1, stride: int = 1, **options) -> str:
            return net.add("Clip", net.conv(x, channels, size, stride, **options), *bounds)

        x = layer("pixel_values", 32, 3, 2, pruned=False)
        x = net.conv(layer(x, 32, 3, depthwise=True), 16)
        stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
        for channels, repeats, stride in stages:
            for repeat in range(repeats):
                wide = 6 * net.channels[x]
                y = layer(layer(x, wide), wide, 3, 1 if repeat else stride, depthwise=True)
                y = net.conv(y, channels)
                x = net.add("Add", x, y) if repeat else y
        x = net.add("Flatten", net.add("GlobalAveragePool", layer(x, 1280)))
        logits = net.add("Gemm", x, net.weight((1000, 1280), pruned=True), transB=1)
        return net.model("pixel_values", ["batch", 3, "height", "width"], {logits: 2})

    return cached(f"mobilenet-{sparsity * 100:g}", build)


def yolo(sparsity: float = 0.0) -> Path:
    """A detector shaped like YOLOv8s: SiLU, split blocks, a pooling pyramid and three heads."""

    def build() -> onnx.ModelProto:
        net = _Network(sparsity)

        def layer(x: str, channels: int, size: int = 1, stride: int = 1, **options) -> str:
            y = net.conv(x, channels, size, stride, **options)
            return net.add("Mul", y, net.add("Sigmoid", y))

        def block(x: str, channels: int, depth: int = 1, *, shortcut: bool = False) -> str:
            parts = net.halves(layer(x, channels))
            for _ in range(depth):
                y = layer(layer(parts[-1], channels // 2, 3), channels // 2, 3)
                parts.append(net.add("Add", parts[-1], y) if shortcut else y)
            return layer(net.concat(*parts), channels)

        def doubled(x: str) -> str:
            scales = net.constant(np.array([1, 1, 2, 2], np.float32))
            modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return net.add("Resize", x, "", scales, mode="nearest", **modes)

        def head(x: str) -> str:
            boxes = net.conv(layer(layer(x, 64, 3), 64, 3), 64)
            classes = net.add("Sigmoid", net.conv(layer(layer(x, 128, 3), 128, 3), 80))
            shape = net.constant(np.array([0, 144, -1]))
            return net.add("Reshape", net.concat(boxes, classes), shape)

        levels = [layer("pixel_values", 32, 3, 2, pruned=False)]
        for channels, depth in (64, 1), (128, 2), (256, 2), (512, 1):
            levels.append(block(layer(levels[-1], channels, 3, 2), channels, depth, shortcut=True))
        pyramid = [layer(levels[4], 256)]
        for _ in range(3):
            pyramid.append(net.add("MaxPool", pyramid[-1], kernel_shape=[5, 5], pads=[2] * 4))
        top = layer(net.concat(*pyramid), 512)
        middle = block(net.concat(doubled(top), levels[3]), 256)
        small = block(net.concat(doubled(middle), levels[2]), 128)
        medium = block(net.concat(layer(small, 128, 3, 2), middle), 256)
        large = block(net.concat(layer(medium, 256, 3, 2), top), 512)
        found = net.add("Concat", head(small), head(medium), head(large), axis=2)
        return net.model("pixel_values", ["batch", 3, "height", "width"], {found: 3})

    return cached(f"yolo-{sparsity * 100:g}", build)


class _Network:
    """Builds a graph with seeded weights, and keeps track of each value's channels."""

    def __init__(self, sparsity: float) -> None:
        self.sparsity = sparsity
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.channels = {"pixel_values": 3}

    def add(self, op_type: str, *inputs: str, **attributes) -> str:
        name = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        self.channels[name] = self.channels.get(inputs[0], 0)
        return name

    def constant(self, value: np.ndarray) -> str:
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, shape: tuple[int, ...], *, pruned: bool) -> str:
        weight = self.random.standard_normal(shape, np.float32)
        weight = prune_by_magnitude(weight, self.sparsity if pruned else 0)
        # This gain keeps activations from dying out or blowing up over dozens of layers.
        return self.constant(weight * np.float32(1.3 * shape[0] ** 0.5 / np.linalg.norm(weight)))

    def conv(
        self,
        x: str,
        channels: int,
        size: int = 1,
        stride: int = 1,
        *,
        depthwise: bool = False,
        pruned: bool = True,
    ) -> str:
        """A convolution and its BatchNormalization."""
        group = channels if depthwise else 1
        shape = (channels, self.channels[x] // group, size, size)
        weight = self.weight(shape, pruned=pruned and not depthwise)
        y = self.add("Conv", x, weight, group=group, strides=[stride] * 2, pads=[size // 2] * 4)
        self.channels[y] = channels
        spread = self.random.uniform(-0.2, 0.2, (4, channels)).astype(np.float32)
        statistics = spread + np.array([[1], [0], [0], [1]], np.float32)
        return self.add("BatchNormalization", y, *map(self.constant, statistics))

    def concat(self, *parts: str) -> str:
        y = self.add("Concat", *parts, axis=1)
        self.channels[y] = sum(self.channels[part] for part in parts)
        return y

    def halves(self, x: str) -> list[str]:
        first = self.add("Split", x, axis=1)
        self.nodes[-1].output.append(second := f"{first}b")
        self.channels[first] = self.channels[second] = self.channels[x] // 2
        return [first, second]

    def model(self, source: str, shape: list[int | str], ranks: dict[str, int]) -> onnx.ModelProto:
        def declare(name: str, shape: list) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        outputs = [declare(name, [None] * rank) for name, rank in ranks.items()]
        graph = helper.make_graph(
            self.nodes, "network", [declare(source, shape)], outputs, self.initializers
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
