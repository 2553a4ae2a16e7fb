"""Speed against sparsity, and the share of zeros from which the sparse kernel is the quicker."""

import functools
from functools import partial
from unittest import mock

import numpy as np

import ortlite
from benchmarks.figures import Figure
from benchmarks.synthetic import product, product_feeds
from ortlite.kernels.cpu.products import packing
from ortlite.kernels.cpu.products.formats.dense import Dense
from ortlite.tools.bench.agreement import relative_error
from ortlite.tools.bench.timing import time_functions

SHAPE = (768, 3072)
SPARSITIES = (0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


@functools.cache
def sweep(rows: int, block: tuple[int, int] = (1, 1)) -> tuple[np.ndarray, float, float]:
    """On one thread, as multiples of ONNX Runtime's speed: that of the sparse kernel at each of
    `SPARSITIES`, and that of the dense kernel. Then the largest relative error."""
    import onnxruntime

    def runner(engine, model, **settings):
        options = engine.SessionOptions()
        for name, value in {"intra_op_num_threads": 1, **settings}.items():
            setattr(options, name, value)
        return partial(engine.InferenceSession(model, options).run, None, feeds)

    feeds = product_feeds(rows, SHAPE[0])
    models = [product(SHAPE, sparsity, block).SerializeToString() for sparsity in SPARSITIES]
    with mock.patch.object(Dense, "takes", return_value=False):
        sparse = [runner(ortlite, model) for model in models]
    error = max(
        relative_error(run(), runner(onnxruntime, model)())
        for run, model in zip(sparse, models, strict=True)
    )
    dense = runner(ortlite, models[0], sparse_kernels="off")
    *timings, dense_timing, _ = time_functions(*sparse, dense, runner(onnxruntime, models[0]))
    return np.array([timing.speedup for timing in timings]), dense_timing.speedup, error


def break_even(rows: int, block: tuple[int, int] = (1, 1)) -> Figure:
    """Where a line through the sparse kernel's times, up to 70% zeros, meets the dense time."""
    sparse, dense, error = sweep(rows, block)
    near = np.array(SPARSITIES) <= 0.7
    slope, intercept = np.polyfit(np.array(SPARSITIES)[near], dense / sparse[near], 1)
    zeros = float(np.clip((1 - intercept) / slope, 0, 1))
    note = (
        f"ortlite switches at {1 - packing.BREAK_EVEN_DENSITY:.0%}; "
        f"{sparse[SPARSITIES.index(0.9)]:.1f}× ORT at 90%, and {dense:.2f}× dense"
    )
    return Figure(100 * zeros, "% zeros", note=note, error=error)


CASES = {
    "break-even-128rows": partial(break_even, 128),
    "break-even-16rows": partial(break_even, 16),
    "break-even-128rows-1x4-blocks": partial(break_even, 128, (1, 4)),
    "break-even-128rows-4x4-blocks": partial(break_even, 128, (4, 4)),
    "break-even-128rows-32x32-blocks": partial(break_even, 128, (32, 32)),
}
