"""Compiling kernels for this processor, and freeing them.

A kernel lives while something holds it, or while it is among the latest that were asked for.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from llvmlite import binding

from ortlite.codegen.builder import Code
from ortlite.codegen.cache import remembered
from ortlite.codegen.target import (
    Target,
    current_target,
    host_features,
    host_processor,
    host_triple,
)
from ortlite.framework.arrays import Array, address_of
from ortlite.framework.status import Error, StatusCode

P = ParamSpec("P")
T = TypeVar("T")

_RECENT_KERNELS = 256  # of about 45 KB each
_SETTINGS_VERSION = 1  # Raise it with a change to `_compiler`, so that kernels on disk follow.
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

# A target machine is not thread-safe, and a child must not inherit LLVM's state half changed.
_llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_llvm_lock.acquire,
        after_in_parent=_llvm_lock.release,
        after_in_child=_llvm_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )

_alive: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()
# The engines of dead kernels. A finalizer can run anywhere, so it must not wait for a lock: the
# next compilation frees them.
_retired: list[Any] = []


class ExecutionForbiddenError(Error):
    """The system does not let this process run code that it has generated."""


class Kernel:
    """Machine code. Whoever holds its address must hold the kernel too."""

    def __init__(self, code: Code) -> None:
        self.name: str = code.builder.name
        self.parameters, self.argument_count = code.parameters, len(code.parameters)
        self._callees = code.callees
        with _llvm_lock:
            while _retired:
                _retired.pop().close()
            engine = _load(_object_file(code.finish()), code.builder.addresses)
            self.address: int = engine.get_function_address(self.name)
        # Not at exit: daemon threads and other exit handlers may still run it, and compile more.
        weakref.finalize(self, _retired.append, engine).atexit = False
        self._entry = _ENTRY(self.address)
        self._words = struct.Struct(f"{self.argument_count}q")

    def __call__(self, *arguments: Array | int) -> None:
        """Run on this thread, with the GIL released. An array stands for its address."""
        self.call(*[address_of(a) if isinstance(a, np.ndarray) else a for a in arguments])

    def call(self, *words: int) -> None:
        """The same for integers alone, and quicker."""
        self._entry(self._words.pack(*words))

    def by_name(self, **arguments: Array | int) -> None:
        self(*self.arranged(arguments))

    def arranged(self, named: Mapping[str, T], unnamed: Sequence[T] = ()) -> list[T]:
        """The arguments in order. Names that the kernel does not ask for are left out."""
        assert len(unnamed) == self.parameters.count(""), self.name
        rest = iter(unnamed)
        return [named[name] if name else next(rest) for name in self.parameters]


def generated(write: Callable[Concatenate[Code, P], None]) -> Callable[P, Kernel]:
    """Turn `write(code, *variant)` into `kernel_for(*variant)`, for a hashable variant."""

    def kernel_for(*args: P.args, **kwargs: P.kwargs) -> Kernel:
        return _kernel(write, current_target(), *args, **kwargs)  # type: ignore[arg-type]

    kernel_for.__doc__ = write.__doc__
    return kernel_for


@functools.lru_cache(_RECENT_KERNELS)
def _kernel(write: Callable[..., None], target: Target, /, *args: Any, **kwargs: Any) -> Kernel:
    key = (write, target, args, tuple(kwargs.items()))
    if (kernel := _alive.get(key)) is None:
        _check_execution()  # before the writing, which takes milliseconds
        code = Code(write.__name__, target, host_triple())
        write(code, *args, **kwargs)
        kernel = _alive[key] = Kernel(code)
    return kernel


def can_execute() -> bool:
    """Whether this process may run generated code. It waits for a compilation in progress."""
    try:
        _check_execution()
    except ExecutionForbiddenError:
        return False
    return True


def _check_execution() -> None:
    """LLVM would load the code regardless. Asked each time: a process can harden itself later."""
    try:
        with _llvm_lock:
            binding.check_jit_execution()
    except OSError as error:
        raise ExecutionForbiddenError(
            StatusCode.FAIL,
            "ortlite generates its kernels, but this process may not make memory executable "
            f"({os.strerror(error.errno or 0)}); allow that, as with systemd's "
            "MemoryDenyWriteExecute=no or SELinux's execmem",
        ) from error


def _object_file(text: str) -> bytes:
    recipe = _SETTINGS_VERSION, binding.llvm_version_info, host_triple(), *_processor()
    return remembered(f"{recipe}\n{text}", lambda: _compile(text))


def _compile(text: str) -> bytes:
    """In a context of its own, the module leaves nothing behind."""
    machine, passes = _compiler()
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with binding.create_pass_builder(machine, binding.PipelineTuningOptions()) as builder:
            passes.run(module, builder)
        return bytes(machine.emit_object(module))


@functools.cache
def _processor() -> tuple[str, str]:
    features = (("+" if on else "-") + name for name, on in host_features().items())
    return host_processor(), ",".join(features)


@functools.cache
def _compiler() -> tuple[Any, Any]:
    machine = _host().create_target_machine(*_processor(), opt=2, jit=True)
    passes = binding.create_new_module_pass_manager()
    # Kernels are vectorised and unrolled as written; all that they need is registers.
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return machine, passes


def _load(object_file: bytes, addresses: Mapping[str, int]) -> Any:
    """An engine owns its machine, which would grow by 750 KB if it did the compiling itself."""
    machine = _host().create_target_machine(jit=True)
    with binding.parse_assembly("") as nothing:  # The engine would compile even that.
        engine = binding.create_mcjit_compiler(nothing, machine)
        engine.remove_module(nothing)
    for name, address in addresses.items():  # The next kernel gives the names other meanings.
        binding.add_symbol(name, address)
    engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    return engine


@functools.cache
def _host() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(host_triple())
