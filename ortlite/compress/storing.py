"""Puts new weights into the model's own file format. Nothing else in the model changes."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from onnx import ModelProto, numpy_helper

from ortlite.compress.network import Network, Weights
from ortlite.graph.file import Source
from ortlite.kernels.sparse.entries import dense
from ortlite.tools.model_file import allow_sparse_initializers, editing
from ortlite.tools.rewriting import smaller_if_sparse, store
from ortlite.tools.stored import stored_weights


def model_with(source: Source, network: Network, weights: Weights) -> ModelProto:
    """A weight is stored sparse where that is smaller."""
    parts = defaultdict(list)
    for name in weights:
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
    return model
