"""Attention: two products with a Softmax between them, whose scores never leave scratch memory.

A task takes one panel of queries of one head. Queries lie along the lanes, so the Softmax is
lane-wise, and keys and values are the broadcast side of the dense tile, read where they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ortlite.codegen.script import Argument, Call, Stage
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Elementwise, Epilogue
from ortlite.kernels.cpu.layout.copying import copy_call
from ortlite.kernels.cpu.operation import InputAxes, Operation, Pattern
from ortlite.kernels.cpu.products.attention_task import own_rows
from ortlite.kernels.cpu.products.few_queries import (
    are_few_queries,
    attend_few_queries,
    few_queries_scratch,
)
from ortlite.kernels.cpu.products.matmul import DynamicProduct, product_shape
from ortlite.kernels.cpu.products.multiply import (
    CACHED_LANES,
    SUMS,
    Filler,
    copying_filler,
    multiply_call,
    panel_lanes,
    scratch_bytes,
    strided_factor,
)
from ortlite.kernels.cpu.products.scores import Adjustment, split_scale
from ortlite.kernels.cpu.products.softmax_attention import (
    SoftmaxKind,
    softmax_attention,
    softmax_kind,
)
from ortlite.kernels.cpu.products.tiles import SLICE_ROWS, SPARE_ROWS
from ortlite.kernels.cpu.tiling import ITEM, PANEL, Tile, Tiling, scratch_tile
from ortlite.plan.expression import Term
from ortlite.plan.views import UnbindableError, View

_Work: TypeAlias = tuple[list[Call], Tile, int]  # with where they leave the result; scratch bytes


class _Operands(NamedTuple):
    """Of one task. The rows of `queries` and `values` are features."""

    queries: Tile
    keys: Tile
    values: Tile
    masks: Sequence[View]
    depth: int
    width: int


class Attention(Operation):
    """`normalization(scores(queries, keys, *masks)) @ values`; the inputs are in that order.

    The normalization has the scores as its only operand, and reduces along their last axis.
    """

    reason = "attention in one kernel; its operands are computed in the run, so they are dense"

    def __init__(self, scores: DynamicProduct, normalization: Elementwise) -> None:
        self._scores, self._normalization = scores, normalization
        self._scale, self._terms = (
            split_scale(scores.epilogue.expression)
            if scores.epilogue
            else (1.0, (Term("operand"),))
        )

    def pattern(self) -> Pattern:
        parts = self._scores.pattern().including(self._normalization.pattern())
        return Pattern(self._scale).including(parts)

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
        kind = softmax_kind(self._normalization.expression.terms)
        if kind is not None and are_few_queries(queries, keys, values):
            masks = [mask.broadcast_to(shape) for mask in masks]
            return self._bind_few_queries(binder, [queries, keys, *masks, values], kind)

        # With the queries' layout, the heads merge again without a copy.
        result = binder.allocate_like(queries, (*batch, query_count, width))
        masks = [mask.broadcast_to(shape).matrix_transpose() for mask in masks]

        tiling = Tiling((*batch, key_count, query_count), key_count, panel_lanes(query_count))
        query_tile = tiling.tile(queries.matrix_transpose())
        key_tile, value_tile = (
            tiling.tile(view.matrix_transpose(), all_lanes=True) for view in (keys, values)
        )
        operands = _Operands(query_tile, key_tile, value_tile, masks, depth, width)
        written = tiling.tile(result.matrix_transpose())
        if kind is None:
            calls, sums, nbytes = self._all_keys_at_once(binder, tiling, operands)
        else:
            calls, sums, nbytes = self._block_by_block(binder, tiling, operands, kind, written)
        calls.append(
            copy_call(sums, written, width, tiling.lanes, binder.is_padded(written, tiling))
        )
        binder.stages.append(Stage(tiling.grid, calls, nbytes))
        return result

    def _bind_few_queries(self, binder: Binder, inputs: Sequence[View], kind: SoftmaxKind) -> View:
        queries, keys, *masks, values = inputs
        *batch, query_count, depth = queries.shape
        key_count, width = values.shape[-2:]
        result = binder.allocate((*batch, query_count, width))
        tiling = Tiling((*batch, 1, 1), 1, 1)  # a task for each head
        mask_tiles = [tiling.tile(binder.along(mask, -1)) for mask in masks]
        arguments: dict[str, Argument] = {
            "scratch": scratch_tile(0).address,
            "query_count": query_count,
            "key_count": key_count,
            "queries_feature_stride": queries.strides[-1],
            **self._score_arguments(binder, mask_tiles),
        }
        matrices = queries, keys.matrix_transpose(), values, result
        for name, view in zip(("queries", "keys", "values", "result"), matrices, strict=True):
            arguments[name], arguments[f"{name}_stride"] = tiling.tile(view)[:2]
        kernel = attend_few_queries(int(depth), int(width), *self._adjustment(mask_tiles), kind)
        call = Call(kernel, kernel.arranged(arguments))
        binder.stages.append(
            Stage(tiling.grid, [call], few_queries_scratch(query_count, key_count))
        )
        return result

    def _adjustment(self, masks: Sequence[Tile]) -> Adjustment:
        return Adjustment(self._terms, tuple([tile.lane_stride != 0 for tile in masks]))

    def _score_arguments(self, binder: Binder, masks: Sequence[Tile]) -> dict[str, Argument]:
        epilogue = self._scores.epilogue
        arguments: dict[str, Argument] = {
            "literals": epilogue.literals(binder) if epilogue else 0,
            "scale": int(np.float32(self._scale).view(np.int32)),
            "guard": self._normalization.literals(binder),
        }
        for n, tile in enumerate(masks):
            arguments[f"mask_{n}"], arguments[f"mask_{n}_stride"] = tile[:2]
        return arguments

    def _all_keys_at_once(self, binder: Binder, tiling: Tiling, operands: _Operands) -> _Work:
        queries, keys, values, masks, depth, width = operands
        key_count, lanes = tiling.height, tiling.lanes
        sums, in_place = scratch_tile(SLICE_ROWS + key_count + SPARE_ROWS), [SUMS.address]
        calls = [
            multiply_call(
                strided_factor(keys, depth), copying_filler(queries), SUMS, key_count, lanes
            ),
            *Epilogue(self._scores.epilogue, masks).calls(binder, tiling, SUMS, SUMS),
            self._normalization.call(binder, SUMS, [SUMS], tiling, "rows", padded=True),
            multiply_call(
                strided_factor(values, key_count), Filler(None, in_place), sums, width, lanes
            ),
        ]
        return calls, sums, scratch_bytes(key_count, width)

    def _block_by_block(
        self, binder: Binder, tiling: Tiling, operands: _Operands, kind: SoftmaxKind, result: Tile
    ) -> _Work:
        queries, keys, values, masks, depth, width = operands
        panel_rows = max(depth, width)
        panel, own = scratch_tile(0), scratch_tile(panel_rows)
        mask_tiles = [tiling.tile(binder.along(mask, -1)) for mask in masks]
        arguments: dict[str, Argument] = {
            "own": own.address,
            "panel": panel.address,
            "lanes": tiling.lanes,
            "key_count": tiling.height,
            "keys": keys.address,
            "keys_width": depth,
            "keys_key_stride": keys.row_stride,
            "keys_stride": keys.lane_stride,
            "values": values.address,
            "values_width": width,
            "values_key_stride": values.lane_stride,
            "values_stride": values.row_stride,
            **self._score_arguments(binder, mask_tiles),
            **_lookahead(tiling, operands, result),
        }
        kernel = softmax_attention(self._adjustment(mask_tiles), kind)
        filler = copying_filler(queries)
        assert filler.kernel is not None
        # Its report on inf and NaN is of no use here, and is overwritten.
        filling = [0, depth, panel.address, tiling.lanes, own.address, *filler.arguments]
        calls = [Call(filler.kernel, filling), Call(kernel, kernel.arranged(arguments))]
        return calls, panel, ITEM * PANEL * (panel_rows + own_rows(depth, width))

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


def _lookahead(tiling: Tiling, operands: _Operands, result: Tile) -> dict[str, Argument]:
    """A Lookahead's arguments: the next panel's queries, and this one's result."""
    own, *strides = operands.queries
    following = Tile(own._replace(start=own.start + ITEM * tiling.width), *strides)
    streams = {"next_slice": (following, operands.depth), "results": (result, operands.width)}
    arguments: dict[str, Argument] = {}
    for name, (tile, rows) in streams.items():
        is_far = tile.lane_stride == 1 and tiling.lane_count > CACHED_LANES
        arguments[name], arguments[f"{name}_stride"] = tile[:2]
        arguments[f"{name}_rows"] = rows if is_far else 0
    return arguments
