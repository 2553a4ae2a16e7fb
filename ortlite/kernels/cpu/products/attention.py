"""Attention: two products with a Softmax between them, whose scores never leave scratch memory.

A task takes one panel of queries of one head. Queries lie along the lanes, so the Softmax is
lane-wise, and keys and values are the broadcast side of the dense tile, read where they are.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortlite.codegen.script import Stage
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise, Epilogue
from ortlite.kernels.cpu.layout.copying import copy_call
from ortlite.kernels.cpu.operation import InputAxes, Operation, Pattern
from ortlite.kernels.cpu.products.matmul import DynamicProduct, product_shape
from ortlite.kernels.cpu.products.multiply import (
    SLICE_ROWS,
    SUMS,
    Filler,
    copying_filler,
    multiply_call,
    panel_lanes,
    scratch_bytes,
    strided_factor,
)
from ortlite.kernels.cpu.products.tiles import SPARE_ROWS
from ortlite.kernels.cpu.tiling import Tiling, scratch_tile
from ortlite.plan.views import UnbindableError, View


class Attention(Operation):
    """`normalization(scores(queries, keys, *masks)) @ values`; the inputs are in that order.

    The normalization has the scores as its only operand, and reduces along their last axis.
    """

    reason = "attention in one kernel; its operands are computed in the run, so they are dense"

    def __init__(self, scores: DynamicProduct, normalization: Elementwise) -> None:
        self._scores, self._normalization = scores, normalization

    def pattern(self) -> Pattern:
        return self._scores.pattern().including(self._normalization.pattern())

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        if axis >= -2 or min(*ranks[:2], ranks[-1]) < 2:
            raise UnbindableError
        return [axis] * len(ranks)

    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        queries, keys, *masks, values = inputs
        if not self._fits(queries, keys, masks, values):
            scores = self._scores.bind(binder, inputs[:-1], leaves=False)
            weights = self._normalization.bind(binder, [scores], leaves=False)
            return DynamicProduct(None).bind(binder, [weights, values], leaves=leaves)

        shape = product_shape(queries.shape, keys.shape)
        *batch, query_count, key_count = shape
        depth, width = queries.shape[-1], values.shape[-1]
        queries, keys, values = (
            view.broadcast_to((*batch, *view.shape[-2:])) for view in (queries, keys, values)
        )
        # With the queries' layout, the heads merge again without a copy.
        result = binder.allocate_like(queries, (*batch, query_count, width))
        masks = [mask.broadcast_to(shape).matrix_transpose() for mask in masks]

        tiling = Tiling((*batch, key_count, query_count), key_count, panel_lanes(query_count))
        query_tile, result_tile = (tiling.tile(v.matrix_transpose()) for v in (queries, result))
        key_tile, value_tile = (
            tiling.tile(view.matrix_transpose(), all_lanes=True) for view in (keys, values)
        )
        lanes, weighted = tiling.lanes, scratch_tile(SLICE_ROWS + key_count + SPARE_ROWS)
        scores_in_place = Filler(None, [SUMS.address])
        calls = [
            multiply_call(
                strided_factor(key_tile, depth), copying_filler(query_tile), SUMS, key_count, lanes
            ),
            *Epilogue(self._scores.epilogue, masks).calls(binder, tiling, SUMS, SUMS),
            self._normalization.call(binder, SUMS, [SUMS], tiling, "rows", padded=True),
            multiply_call(
                strided_factor(value_tile, key_count), scores_in_place, weighted, width, lanes
            ),
            copy_call(weighted, result_tile, width, lanes, binder.is_padded(result_tile, tiling)),
        ]
        binder.stages.append(Stage(tiling.grid, calls, scratch_bytes(key_count, width)))
        return result

    def _fits(self, queries: View, keys: View, masks: Sequence[View], values: View) -> bool:
        """Whether no step broadcasts or reduces the scores to another shape."""
        if min(queries.ndim, keys.ndim, values.ndim) < 2:
            return False
        shape = product_shape(queries.shape, keys.shape)
        return (
            Epilogue(self._scores.epilogue, masks).fits(shape)
            and Epilogue(self._normalization).fits(shape)
            and not self._normalization.is_collapsed([shape])
            and product_shape(shape, values.shape)[:-1] == shape[:-1]
        )
