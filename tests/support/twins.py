"""Holds an optimised session to the same graph as written, on NumPy kernels."""

from unittest import mock

import numpy as np

import ortlite
from ortlite.runtime.steps.region import Region
from tests.support.models import assert_same


def whole_numbers(rng, shape, density=1.0):
    """Small enough that every sum of products is exact, in any order."""
    return np.asarray(rng.integers(-4, 5, shape) * (rng.random(shape) < density), np.float32)


def any_shape(feeds):
    """Input declarations that give only each feed's type and rank."""
    return {name: (value.dtype, [None] * value.ndim) for name, value in feeds.items()}


def check_twin(model, *feeds, threads=1, falls_back=False, sparse_kernels="auto", **tolerance):
    """Compare the results for each set of feeds, and return the optimised session's rows.

    Unless it `falls_back`, generated kernels must have done the work that the rows say.
    """
    options = ortlite.SessionOptions()
    options.intra_op_num_threads, options.sparse_kernels = threads, sparse_kernels
    session = ortlite.InferenceSession(model, options)
    options = ortlite.SessionOptions()
    options.graph_optimization_level = ortlite.GraphOptimizationLevel.ORT_DISABLE_ALL
    twin = ortlite.InferenceSession(model, options)
    with mock.patch.object(
        Region, "_fall_back", autospec=True, side_effect=Region._fall_back
    ) as spy:
        for feed in feeds:
            assert_same(session.run(None, feed), twin.run(None, feed), **tolerance)
    assert falls_back is None or spy.called == falls_back
    return session.explain()


def kernels(rows):
    """The operator of each step that is a generated kernel."""
    return [row.op_type for row in rows if row.kind in ("sparse", "dense")]
