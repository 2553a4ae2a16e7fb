"""ONNX Runtime's InferenceSession, over ortlite's."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortlite.compat import errors
from ortlite.compat.binding import IOBinding
from ortlite.compat.errors import named_errors
from ortlite.compat.options import (
    SessionOptions,
    asks_to_shrink,
    data_folder,
    fixed_dimensions,
    forbids_cpu,
)
from ortlite.compat.value import OrtValue, unwrap, wrap_sparse
from ortlite.framework.device import Device
from ortlite.framework.status import Error, check_type
from ortlite.graph.file import Source
from ortlite.graph.ir import Model
from ortlite.graph.load import load_model
from ortlite.runtime import options as core_options
from ortlite.runtime import session as core
from ortlite.runtime.device_providers import CPU_PROVIDER, Provider
from ortlite.runtime.executor import Executor, listed
from ortlite.runtime.options import RunOptions


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession(core.InferenceSession):
    """`ortlite.InferenceSession`, with ONNX Runtime's other methods, values and exceptions.

    Other keyword arguments are accepted and have no effect.
    """

    @named_errors
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: core_options.SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if isinstance(options, SessionOptions) and options.intra_op_num_threads == -1:
            options = copy.copy(options)
            options.intra_op_num_threads = 0
        super().__init__(path_or_bytes, options, _paired(providers, provider_options))
        # Private in ONNX Runtime too, but Optimum reads it.
        self._model_path = (
            os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        if isinstance(options, SessionOptions) and options.optimized_model_filepath:
            warnings.warn("ortlite writes no file at optimized_model_filepath", stacklevel=3)

    @named_errors
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        output_device: str | Device | None = None,
    ) -> list[Any]:
        """As the core's, but feeds may be OrtValues, and sparse results are this module's."""
        results = self._run(output_names, input_feed, run_options, output_device)
        return [wrap_sparse(result) for result in results]

    @named_errors
    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        results = self._run(output_names, input_dict_ort_values, run_options, None)
        return [OrtValue(result) for result in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(results, user_data, error_message)`."""

        def run_and_report() -> None:
            try:
                results, message = self.run(output_names, input_feed, run_options), ""
            except Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=run_and_report, name="ortlite run_async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    @named_errors
    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        check_type(iobinding, IOBinding, "iobinding")
        device = iobinding._output_device()
        results = self._run(list(iobinding._targets), iobinding._feeds, run_options, device)
        iobinding._deliver(results)
        iobinding.synchronize_outputs()

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> core_options.SessionOptions:
        """A copy of the options that the session was made with."""
        return copy.deepcopy(self._options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each provider in use, the options that have an effect: a device's `device_id`."""
        options: dict[str, dict[str, str]] = {name: {} for name in self.get_providers()}
        if not (device := self._executor.device).is_host:
            options[self.get_providers()[0]]["device_id"] = str(device.index)
        return options

    @named_errors
    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, for other providers."""
        self._load(self._source, _paired(providers, provider_options))

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on another provider."""

    def _read_model(self, source: Source, folder: Path | None) -> Model:
        options = self._options
        model = load_model(source, fixed_dimensions(options), folder or data_folder(options))
        self._metadata = ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.description,
            model.graph_description,
            model.version,
            model.metadata,
        )
        return model

    def _check_plan(self, executor: Executor, providers: Sequence[Provider] | None) -> None:
        if not forbids_cpu(self._options):
            return
        if CPU_PROVIDER in (each if isinstance(each, str) else each[0] for each in providers or ()):
            raise errors.InvalidArgument(
                f"session.disable_cpu_ep_fallback is set, but the providers include "
                f"{CPU_PROVIDER}; leave out one or the other"
            )
        rows = executor.program.explain()
        if on_cpu := [row.name for row in rows if Device.parse(row.device).is_host]:
            raise errors.Fail(
                "session.disable_cpu_ep_fallback is set, but these nodes would run on the CPU: "
                + listed(on_cpu)
            )

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        device: str | Device | None,
    ) -> list[Any]:
        if isinstance(feeds, dict | Mapping):  # the core refuses anything else
            feeds = {name: unwrap(feed) for name, feed in feeds.items()}
        results = super().run(names, feeds, options, output_device=device)
        if asks_to_shrink(options):
            self.release_memory()
        return results


def _paired(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> Sequence[Provider] | None:
    """Programs get away with a lone name, and with options that are empty or None."""
    providers = [providers] if isinstance(providers, str) else providers
    if not providers or not options or not isinstance(providers, Sequence):
        return providers
    names = [provider for provider in providers if isinstance(provider, str)]
    if not (isinstance(options, Sequence) and len(names) == len(providers) == len(options)):
        raise errors.InvalidArgument(
            "with provider_options, providers must be names, and there must be as many of each"
        )
    return [(name, own or {}) for name, own in zip(names, options, strict=True)]
