"""Convolutional networks and single 1-D layers, beside ONNX Runtime."""

from functools import partial

from benchmarks import convolutional as models
from benchmarks.figures import Figure, beside_ort

_FEEDS = {
    models.resnet: partial(models.image_feeds, 1, 224),
    models.mobilenet: partial(models.image_feeds, 1, 224),
    models.yolo: partial(models.image_feeds, 1, 320),
    models.conv_1d: partial(models.signal_feeds, 256, 2000),
    models.conv_transpose_1d: partial(models.signal_feeds, 256, 500),
    models.piper: models.piper_feeds,
}


def _case(model, sparsity: float, at_least: float | None = None, threads: int = 1):
    def measure() -> Figure:
        return beside_ort(model(sparsity), _FEEDS[model](), threads=threads, at_least=at_least)

    return measure


CASES = {
    "resnet50-90": _case(models.resnet, 0.9, at_least=2.5),
    "resnet50-90-two-threads": _case(models.resnet, 0.9, at_least=2.5, threads=2),
    "resnet50-70": _case(models.resnet, 0.7, at_least=1.3),
    "resnet50-unpruned": _case(models.resnet, 0, at_least=1.0),
    "mobilenet-90": _case(models.mobilenet, 0.9, at_least=1.5),
    "mobilenet-unpruned": _case(models.mobilenet, 0),
    "yolo-90": _case(models.yolo, 0.9, at_least=1.5),
    "yolo-unpruned": _case(models.yolo, 0),
    "conv-1d-90": _case(models.conv_1d, 0.9, at_least=3),
    "conv-transpose-1d-90": _case(models.conv_transpose_1d, 0.9, at_least=2),
    "piper-unpruned": _case(models.piper, 0, at_least=0.7),
    "piper-90": _case(models.piper, 0.9, at_least=1.8),
}
