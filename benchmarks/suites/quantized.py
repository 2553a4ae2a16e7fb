"""A quantised model. ONNX Runtime multiplies in int8, and ortlite in float32."""

from benchmarks.cache import download
from benchmarks.figures import Figure, beside_ort
from benchmarks.models import token_feeds

# One code that rounds the other way changes every later layer; this is a cosine of 0.99.
TOLERANCE = 0.14


def quantized_minilm() -> Figure:
    model = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    return beside_ort(model, token_feeds(1, 128), at_least=0.4, tolerance=TOLERANCE)


CASES = {"minilm-int8-1x128": quantized_minilm}
