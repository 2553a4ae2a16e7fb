"""ONNX Runtime's options. Most of those beyond the core's are only remembered."""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ortlite.compat import errors
from ortlite.runtime import options as core


class ExecutionMode(enum.IntEnum):
    """Accepted; ortlite runs one step at a time, on all of its threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted; ortlite chooses its own order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(kw_only=True, slots=True)
class SessionOptions(core.SessionOptions):
    """`ortlite.SessionOptions`, with ONNX Runtime's other attributes and methods."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _dimensions: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        """Fix the inputs' symbolic dimension `name`. Feeds must then have that size."""
        if not isinstance(size, numbers.Integral) or size < 0:
            raise errors.InvalidArgument(
                f"the size of dimension {name!r} is {size!r}; use an integer, 0 or more"
            )
        self._dimensions[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        """No effect: the dimension stays free."""

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise errors.NotImplemented(
            f"ortlite cannot load ONNX Runtime's operator library {path!r}; "
            "run this model on ONNX Runtime"
        )


@dataclass(kw_only=True, slots=True)
class RunOptions(core.RunOptions):
    """`ortlite.RunOptions`, with ONNX Runtime's other attributes and methods."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)


def fixed_dimensions(options: core.SessionOptions) -> dict[str, int]:
    return options._dimensions if isinstance(options, SessionOptions) else {}


def data_folder(options: core.SessionOptions) -> Path | None:
    """Where external data is, if not beside the model."""
    folder = _entries(options).get("session.model_external_initializers_file_folder_path")
    return Path(folder) if folder else None


def forbids_cpu(options: core.SessionOptions) -> bool:
    return _entries(options).get("session.disable_cpu_ep_fallback") == "1"


def asks_to_shrink(options: core.RunOptions | None) -> bool:
    """Whether the run is to end by giving its memory back."""
    key = "memory.enable_memory_arena_shrinkage"
    return isinstance(options, RunOptions) and bool(options._entries.get(key))


def _entries(options: core.SessionOptions) -> dict[str, str]:
    return options._entries if isinstance(options, SessionOptions) else {}


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise errors.RuntimeException(f"no configuration entry {key!r} has been added")
    return entries[key]
