"""The benchmarks' models as ONNX Runtime's quantiser writes them, with a scale for each channel."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

from benchmarks import convolutional, models
from benchmarks.cache import cached, download


def published_minilm() -> Path:
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def minilm(sparsity: float) -> Path:
    return _dynamic("minilm", models.minilm, sparsity)


def bert(sparsity: float) -> Path:
    return _dynamic("bert", models.bert, sparsity)


def resnet(sparsity: float) -> Path:
    """QDQ, with unsigned activations, on which ONNX Runtime is quickest."""

    def quantize(result: Path) -> None:
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

        class Images(CalibrationDataReader):
            feeds = iter([convolutional.image_feeds(1, 224)])

            def get_next(self):
                return next(self.feeds, None)

        source = convolutional.resnet(sparsity)
        quantize_static(
            source, result, Images(), per_channel=True, activation_type=QuantType.QUInt8
        )

    return _written(f"resnet50-{sparsity * 100:g}-qdq", quantize)


def _dynamic(name: str, model: Callable[[float], Path], sparsity: float) -> Path:
    def quantize(result: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(onnx.load(model(sparsity)), result, per_channel=True)

    return _written(f"{name}-{sparsity * 100:g}-dynamic", quantize)


def _written(name: str, write: Callable[[Path], None]) -> Path:
    def build() -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "model.onnx"))
            return onnx.load(path)

    return cached(name, build)
