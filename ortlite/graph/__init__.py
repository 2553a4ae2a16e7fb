"""ONNX protobuf to a validated graph, and back.

Private: nothing here is part of the public API.
"""
