"""The options of a session and of one run."""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass
from typing import Literal

from ortlite.framework.status import invalid_argument

MAX_THREADS = 1024


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL runs the graph as written on NumPy kernels. The others optimize fully."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(kw_only=True, slots=True)
class SessionOptions:
    """How to load and run a model. A session copies them, so later changes do not reach it.

    Attributes:
        intra_op_num_threads: Threads for one run; 0 for the cores that this process may use.
        sparse_kernels: "auto" skips zeros where that is faster. "off" multiplies every zero.
        graph_optimization_level: See `GraphOptimizationLevel`.
        enable_profiling: Record each step's time until `end_profiling()`.
        profile_file_prefix: The start of the path that `end_profiling()` writes to.
    """

    intra_op_num_threads: int = 0
    sparse_kernels: Literal["auto", "off"] = "auto"
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "ortlite_profile"


@dataclass(kw_only=True, slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False


def check_options(options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        raise invalid_argument(
            f"the options are a {type(options).__name__}; pass an ortlite.SessionOptions"
        )
    threads = options.intra_op_num_threads
    if not isinstance(threads, numbers.Integral) or not 0 <= threads <= MAX_THREADS:
        raise invalid_argument(
            f"intra_op_num_threads is {threads!r}; "
            f"use an integer from 1 to {MAX_THREADS}, or 0 for every available core"
        )
    if options.sparse_kernels not in ("auto", "off"):
        raise invalid_argument(f"sparse_kernels is {options.sparse_kernels!r}; use 'auto' or 'off'")
    if options.graph_optimization_level not in list(GraphOptimizationLevel):
        raise invalid_argument(
            f"graph_optimization_level is {options.graph_optimization_level!r}; "
            "use a member of ortlite.GraphOptimizationLevel"
        )
