import pytest

from ortlite import compat


@pytest.fixture(params=["ortlite", "onnxruntime"])
def ort(request):
    """Each engine in turn: what a test expects of ortlite, it also holds against the real thing."""
    return compat if request.param == "ortlite" else pytest.importorskip("onnxruntime")
