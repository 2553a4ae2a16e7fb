"""Making `import onnxruntime` give ortlite."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from ortlite.compat.type_helper import TypeHelper

_PACKAGES = ("onnxruntime", "onnxruntime.capi", "onnxruntime.transformers")
_WITH_THE_API = (
    "onnxruntime",
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)
_HELPERS: dict[str, Mapping[str, object]] = {
    "onnxruntime.transformers": {},
    "onnxruntime.transformers.io_binding_helper": {"TypeHelper": TypeHelper},
}
_ORIGIN = "ortlite.compat"


def alias_onnxruntime(names: Mapping[str, object]) -> None:
    """Register ONNX Runtime's modules, with `names` as its API, in place of the real ones."""
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present.__spec__, "origin", None) == _ORIGIN:
            return
        warnings.warn(
            "onnxruntime was imported before ortlite.compat.install(), and the modules that "
            "imported it keep using it; call install() first",
            stacklevel=3,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    for name, contents in (dict.fromkeys(_WITH_THE_API, names) | _HELPERS).items():
        # A package with an empty path: the real one's other submodules cannot be mixed in.
        spec = ModuleSpec(name, None, origin=_ORIGIN, is_package=name in _PACKAGES)
        module = sys.modules[name] = module_from_spec(spec)
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
