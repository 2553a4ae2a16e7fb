"""Puts new weights into the model's own file format. Only they and int8 products change."""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import ModelProto, numpy_helper

from ortlite.compress.int8.rounding import Integers
from ortlite.compress.int8.spelling import spell_in_int8
from ortlite.compress.judge import weight_bytes
from ortlite.compress.network import Network, Weights
from ortlite.framework.allocator import format_bytes
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.file import Source
from ortlite.graph.load import load_model
from ortlite.kernels.sparse.entries import dense
from ortlite.tools.model_file import allow_sparse_initializers, editing
from ortlite.tools.rewriting import smaller_if_sparse, store
from ortlite.tools.stored import stored_weights


@dataclass(frozen=True, eq=False)
class Changes:
    """New float values, and by stored weight, what its products take in their place."""

    weights: Weights
    integers: dict[str, Integers] = field(default_factory=dict)


def check_output(source: Source, path: Path) -> None:
    """Refuse, before the long work, a file that must not or cannot be written."""
    check_not_among(path, load_model(source).stamps, "it is the original, or holds its weights")
    if not os.access(path.parent, os.W_OK):
        raise invalid_argument(f"cannot write {path}: its folder is read-only")
    if (free := shutil.disk_usage(path.parent).free) < (size := weight_bytes(source)):
        raise Error(
            StatusCode.FAIL,
            f"cannot write {path}: it may take {format_bytes(size)}, "
            f"but its disk has {format_bytes(free)} free",
        )


def check_not_among(path: Path, inputs: Iterable[Path], reason: str) -> None:
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise invalid_argument(f"cannot write {path}: {reason}; name another file")


def model_with(source: Source, network: Network, changes: Changes) -> ModelProto:
    """A weight is stored sparse where that is smaller."""
    parts, weights = defaultdict(list), changes.weights
    for name in weights:
        if network.views[name].stored not in changes.integers:
            parts[network.views[name].stored].append(name)
    with editing(source) as model:
        for stored in stored_weights(model):
            if stored.graph is not model.graph or stored.name not in parts:
                continue
            value = np.array(dense(stored.read()), order="C")
            for name in parts[stored.name]:
                value.reshape(-1)[network.views[name].positions()] = weights[name]
            sparse = smaller_if_sparse(value, narrow=False) if value.ndim > 1 else None
            if sparse is not None:
                allow_sparse_initializers(model)
            store(stored, numpy_helper.from_array(value) if sparse is None else sparse)
        if changes.integers:
            spell_in_int8(model, changes.integers)
    return model
