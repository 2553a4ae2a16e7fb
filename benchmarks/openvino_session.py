"""OpenVINO behind ONNX Runtime's names, so that it can be an Engine."""

import sys

sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report its use.

import openvino  # noqa: E402


class SessionOptions:
    intra_op_num_threads = 0


class InferenceSession:
    def __init__(self, model: str, options: SessionOptions, providers: object = None) -> None:
        settings = {
            "INFERENCE_NUM_THREADS": options.intra_op_num_threads,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # for what is not 8 bits, as in the other engines
            "ENABLE_CPU_PINNING": False,
        }
        self._request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def run(self, names: None, feeds: dict) -> list:
        return list(self._request.infer(feeds).to_tuple())
