"""Compiling kernels for this processor, each once."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
from llvmlite import binding

from ortlite.codegen.builder import Code
from ortlite.codegen.target import Target, current_target, host_features
from ortlite.framework.arrays import Array, address_of

P = ParamSpec("P")

_VARIANTS_KEPT = 1024
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

# LLVM's global context is not thread-safe, and a child must not inherit it half changed.
_llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Kernel:
    """Machine code. Whoever holds its address must hold the kernel too."""

    def __init__(self, code: Code) -> None:
        self.name: str = code.module.name
        self.argument_count = code.argument_count
        self._callees = code.callees
        with _llvm_lock:
            self._engine = _compile(str(code.finish()))
            self.address: int = self._engine.get_function_address(self.name)
        self._entry = _ENTRY(self.address)
        self._words = struct.Struct(f"{self.argument_count}q")

    def __call__(self, *arguments: Array | int) -> None:
        """Run on this thread, with the GIL released. An array stands for its address."""
        self.call(*[address_of(a) if isinstance(a, np.ndarray) else a for a in arguments])

    def call(self, *words: int) -> None:
        """The same for integers alone, and quicker."""
        self._entry(self._words.pack(*words))


def generated(write: Callable[Concatenate[Code, P], None]) -> Callable[P, Kernel]:
    """Turn `write(code, *variant)` into `kernel_for(*variant)`, for a hashable variant."""

    @functools.lru_cache(_VARIANTS_KEPT)
    def build(target: Target, *args: Any, **kwargs: Any) -> Kernel:
        code = Code(write.__name__, target)
        write(code, *args, **kwargs)
        return Kernel(code)

    def kernel_for(*args: P.args, **kwargs: P.kwargs) -> Kernel:
        return build(current_target(), *args, **kwargs)  # type: ignore[arg-type]

    kernel_for.__doc__ = write.__doc__
    return kernel_for


def _compile(text: str) -> Any:
    machine = _host_machine()  # An engine owns its machine, so each needs a new one.
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels are vectorised and unrolled as written; all that they need is registers.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _host_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ",".join(("+" if on else "-") + name for name, on in host_features().items())
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        cpu=binding.get_host_cpu_name(), features=features, opt=2, jit=True
    )
