"""Samples in NumPy's files: an array for each input, with samples along the first axis."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ortlite.compress.samples import Feeds, LocatedFeeds
from ortlite.compress.sources.files import fixed_size, one_of, required_inputs, shuffled_groups
from ortlite.framework.status import invalid_argument
from ortlite.graph.ir import Graph
from ortlite.tools.tensor_files import read_inputs


def array_feeds(
    path: Path, graph: Graph, seed: int, needed: Collection[str] = ()
) -> Iterator[Feeds]:
    """If `needed` names some inputs, the others may be missing."""
    if path.suffix.lower() not in (".npz", ".npy"):
        raise invalid_argument(f"{path}: samples must be in a .npz or .npy file")
    inputs = required_inputs(graph)
    arrays = read_inputs(path, None, inputs)
    if needed:
        inputs = {name: inputs[name] for name in inputs if name in needed or name in arrays}
    if missing := [name for name in inputs if not isinstance(arrays.get(name), np.ndarray)]:
        raise invalid_argument(f"{path} has no dense array for the model's input {missing[0]!r}")
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise invalid_argument(f"{path}: the arrays differ in their number of samples: {counts}")
    for name, array in arrays.items():
        _check_finite(path, name, array)
    # An array with one axis more than its input holds whole feeds, which need no batch axis.
    ranks = {name: len(x.shape) for name, x in inputs.items() if x.shape is not None}
    whole = {name for name in ranks if arrays[name].ndim == ranks[name] + 1}
    size = max((fixed_size(inputs[name], 0) or 1 for name in inputs.keys() - whole), default=1)
    for rows in shuffled_groups(range(max(counts.values())), size, seed):
        feeds = {name: x[rows[0], ...] if name in whole else x[rows] for name, x in arrays.items()}
        yield LocatedFeeds(feeds, f"index {one_of(rows)} of {path}")


def _check_finite(path: Path, name: str, array: np.ndarray) -> None:
    """By its own index, also where a feed takes many. An additive mask holds -inf."""
    if array.dtype.kind == "f" and array.size and not array.max() < np.inf:
        index = next(index for index, sample in enumerate(array) if not sample.max() < np.inf)
        raise invalid_argument(f"{path}: {name}[{index}] holds NaN or infinity")
