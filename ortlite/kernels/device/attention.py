"""Two products, and an expression that reduces the rows between them, as one kernel."""

from __future__ import annotations

import math

from ortlite.framework.rounding import divide_up
from ortlite.kernels.device.elementwise import Epilogue, Formula, evaluate, places
from ortlite.kernels.device.layout import broadcast_shape
from ortlite.kernels.device.products import DENSE_TILE, batches, check_depth, matmul
from ortlite.kernels.device.programs import Source
from ortlite.kernels.device.script import Script
from ortlite.plan.sizes import smaller
from ortlite.plan.views import View

_GROUPS_PER_PROCESSOR = 4  # Each has scores of its own, so more would only fill the cache.


def attend(script: Script, q: View, k: View, v: View, scaling: Epilogue, rows: Formula) -> View:
    """`rows(scaling(q @ k)) @ v`."""
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return _in_three_steps(script, q, k, v, scaling, rows)
    k = k.matrix_transpose()
    check_depth(q.shape[-1], k.shape[-1])
    (queries, depth), keys, width = q.shape[-2:], k.shape[-2], v.shape[-1]
    scores = scaling.shape((*broadcast_shape(q.shape[:-2], k.shape[:-2]), queries, keys))
    shapes = rows.shapes([scores])
    if shapes[-1][-2:] != (queries, keys) or not keys:
        return _in_three_steps(script, q, k.matrix_transpose(), v, scaling, rows)
    check_depth(keys, v.shape[-2])
    batch = broadcast_shape(shapes[-1][:-2], v.shape[:-2])

    # Heads that were cut from one matrix of queries join again without a copy.
    outer = q.broadcast_to((*batch, queries, depth)).transpose(range(len(batch) + 1))
    order = [*outer.memory_order(), len(batch) + 1]
    y = script.allocate((*batch, queries, width), order=order)
    if not y.size:
        return y
    tasks = math.prod(batch) * divide_up(queries, DENSE_TILE)
    groups = smaller(tasks, _GROUPS_PER_PROCESSOR * script.driver.processors)
    scratch = script.allocate((groups, keys, DENSE_TILE))
    batch_sizes, layouts = batches(batch, q, k, v.matrix_transpose(), y)
    matrices = (each for pair in zip((q, k, v, y), layouts, strict=True) for each in pair)
    geometry = places((*batch, queries, keys), -1, [None, None, *scaling.operands])
    first, second = scaling.formula.code, rows.code
    files, text = ("walk.h", "tiles.h", "teams.h", "attention.c"), f"{first.text}\n{second.text}"
    script.launch(
        Source.of(*files, generated=text, PLACES=first.operands + 1),
        "attend",
        groups,
        *(*matrices, scratch, batch_sizes, tasks, groups, queries, keys, depth, width, geometry),
        *(*scaling.arguments(), *second.numbers, *(shape[-1] for shape in shapes)),
    )
    return y


def _in_three_steps(
    script: Script, q: View, k: View, v: View, scaling: Epilogue, rows: Formula
) -> View:
    """For vectors, no keys, and scores that do not keep the shape of the first product."""
    return matmul(script, evaluate(script, rows, [matmul(script, q, k, scaling)]), v)
