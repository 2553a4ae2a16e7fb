"""InferenceSession: load a model once, and run it many times."""

from __future__ import annotations

import copy
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ortlite.codegen.jit import can_execute
from ortlite.framework.collector import collector_paused
from ortlite.framework.device import CPU, Device
from ortlite.framework.status import Error, StatusCode
from ortlite.graph.file import Source
from ortlite.graph.ir import Model
from ortlite.graph.load import load_model
from ortlite.optimizer.settings import Settings
from ortlite.runtime.device_providers import Provider, resolve_providers
from ortlite.runtime.executor import Executor
from ortlite.runtime.explain import Explanation
from ortlite.runtime.options import (
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    check_options,
)
from ortlite.runtime.process import available_cores, return_freed_memory
from ortlite.runtime.profiler import Profiler
from ortlite.runtime.signature import NodeArg, node_arg
from ortlite.runtime.source import KeptModel, read_and_keep


class InferenceSession:
    """A model, ready to run from any number of threads.

    A session pickles as its model and options. For that, one made from bytes or a ModelProto keeps
    them in memory; one made from a path reads the file again, and fails if that or its
    external data has changed.

    Args:
        model: The path of an ONNX file, its bytes, or a ModelProto.
        sess_options: See `SessionOptions`.
        providers: Where to run, best first: "CUDAExecutionProvider", "OpenCLExecutionProvider" or
            "CPUExecutionProvider", each alone or as `(name, {"device_id": 1})`. One that is not
            available is skipped with a warning.
    """

    def __init__(
        self,
        model: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        check_options(options)
        self._options = copy.deepcopy(options)
        self._load(model, providers)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        output_device: str | Device | None = None,
    ) -> list[Any]:
        """Compute the named outputs, or all of them. The results belong to the caller.

        Args:
            output_names: The outputs wanted. Steps that only others need are skipped.
            input_feed: A value for each input: an array, nested lists, a scipy matrix, a Tensor or
                a SparseTensor; a list for a sequence, and a dict for a map.
            run_options: Lets another thread stop the run.
            output_device: Return Tensors on this device, such as "opencl", in place of arrays.
        """
        return self._executor.run(output_names, input_feed, run_options, output_device)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        types, defaults = self._executor.input_types, self._executor.defaults
        return [node_arg(name, types[name]) for name in types if name not in defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default, which a feed may replace."""
        types, defaults = self._executor.input_types, self._executor.defaults
        return [node_arg(name, types[name]) for name in types if name in defaults]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` returns them."""
        types = self._executor.output_types
        return [node_arg(name, types[name]) for name in self._executor.output_names]

    def get_providers(self) -> list[str]:
        """The providers in use. The last is the CPU's, which runs what a device cannot."""
        return list(self._providers)

    def explain(self) -> Explanation:
        """How each step runs, and why. What becomes of a sparse feed shows after a run with one."""
        return Explanation(self._executor.program.explain())

    def end_profiling(self) -> str:
        """Stop profiling, write a Chrome trace, and return its path; "" if profiling is off."""
        if self._executor.profiler is None:
            return ""
        path = self._executor.profiler.write(self._options.profile_file_prefix)
        self._executor.profiler = None
        return path

    def release_memory(self) -> None:
        """Give back the workspaces that past runs left. The next run allocates what it needs."""
        self._executor.release_memory()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_executor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load(self._source, self._wanted_providers)

    def _read_model(self, source: Source, folder: Path | None) -> Model:
        return load_model(source, data_folder=folder)

    def _check_plan(self, executor: Executor, providers: Sequence[Provider] | None) -> None:
        """A subclass may refuse a plan, before it replaces the one in use."""

    def _load(self, source: Source | KeptModel, providers: Sequence[Provider] | None) -> None:
        in_use, device = resolve_providers(providers)
        options = self._options
        profiler = Profiler() if options.enable_profiling else None
        start = time.perf_counter_ns()
        optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        if optimize and not can_execute():
            optimize = False
            warnings.warn(
                "this process may not make memory executable, so the model runs on ortlite's slow "
                "NumPy kernels; allow that, as with systemd's MemoryDenyWriteExecute=no",
                RuntimeWarning,
                stacklevel=3,
            )
        settings = Settings(
            optimize=optimize,
            sparse_kernels=options.sparse_kernels == "auto",
            threads=int(options.intra_op_num_threads) or available_cores(),
            device=str(device or CPU),
        )
        try:
            with collector_paused():
                model, kept = read_and_keep(source, self._read_model)
                executor = Executor(model.graph, settings, profiler)
                del model  # so that its memory is returned below
        except MemoryError as error:
            raise Error(StatusCode.OUT_OF_MEMORY, f"loading ran out of memory: {error}") from None
        self._check_plan(executor, providers)
        self._executor, self._source = executor, kept
        self._providers, self._wanted_providers = in_use, copy.deepcopy(providers)
        return_freed_memory()
        if profiler is not None:
            profiler.record_phase("session_initialization", start)
