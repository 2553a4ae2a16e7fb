"""The passes in their order, with what each needs of those before it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ortlite.graph.ir import Graph
from ortlite.optimizer.expand.batch_normalization import expand_batch_normalization
from ortlite.optimizer.expand.coded_weights import keep_weights_coded
from ortlite.optimizer.expand.composites import spell_composites
from ortlite.optimizer.expand.half_precision import compute_in_float32
from ortlite.optimizer.expand.quantization import lower_quantization, lower_to_float32
from ortlite.optimizer.expand.quantized_operands import multiply_codes
from ortlite.optimizer.expand.relay import lower_relay
from ortlite.optimizer.fuse.attention import fuse_attention
from ortlite.optimizer.fuse.conversions import fuse_conversions, fuse_lookups
from ortlite.optimizer.fuse.elementwise import fuse_elementwise
from ortlite.optimizer.fuse.integer_products import fuse_dynamic_scales, fuse_integer_products
from ortlite.optimizer.fuse.low_bits import fuse_low_bits
from ortlite.optimizer.fuse.products import fuse_products
from ortlite.optimizer.fuse.windows import fuse_windows
from ortlite.optimizer.simplify.cleanup import clean_up
from ortlite.optimizer.simplify.convolution_scales import fold_convolution_scales
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.plain_weights import make_weights_plain
from ortlite.optimizer.simplify.product_scales import move_product_scales
from ortlite.optimizer.simplify.window_padding import fold_window_padding


class State(enum.Flag):
    """What can be true of a graph between two passes."""

    NOTHING = 0
    LEAN = enum.auto()  # An output depends on every node, so counts of readers are true.
    FLOAT32 = enum.auto()  # Arithmetic on 16-bit floats is done in float32.
    BASIC = enum.auto()  # Composite operators are spelled in basic ones.
    FOLDED = enum.auto()  # What follows from constants is a constant.
    NO_BATCH_NORMS = enum.auto()  # They are plain arithmetic.
    SCALES_FOLDED = enum.auto()  # No later pass multiplies a weight, so whole numbers stay whole.
    BARE_GEMMS = enum.auto()  # A float32 Gemm has no alpha, beta or bias.
    PRODUCTS = enum.auto()  # Products are fused nodes.
    WINDOWS = enum.auto()  # So are convolutions and poolings.
    GROUPS = enum.auto()  # So is elementwise work.
    LOOKUPS = enum.auto()  # So are embeddings, each with the Cast of its rows.


class Pass(NamedTuple):
    """Rewrites one level of a graph in place. It keeps every state but those that it `spoils`."""

    run: Callable[[Graph], None]
    needs: State = State.NOTHING
    gives: State = State.NOTHING
    spoils: State = State.NOTHING


# Before sparse constants may be made dense, since these operators make such constants.
EXPAND = (Pass(lower_relay, spoils=State.LEAN),)

_BEFORE_QUANTIZATION = (
    Pass(compute_in_float32, gives=State.FLOAT32, spoils=State.FOLDED | State.LEAN),
    Pass(spell_composites, State.FLOAT32, gives=State.BASIC, spoils=State.FOLDED | State.LEAN),
    Pass(clean_up, gives=State.FOLDED | State.LEAN),
    Pass(make_weights_plain, needs=State.BASIC | State.FOLDED),
    Pass(expand_batch_normalization, needs=State.FOLDED, gives=State.NO_BATCH_NORMS),
    Pass(fold_convolution_scales, State.NO_BATCH_NORMS | State.LEAN, gives=State.SCALES_FOLDED),
)
_AFTER_QUANTIZATION = (
    Pass(fold_window_padding, needs=State.FOLDED, spoils=State.LEAN),
    Pass(remove_dead_code, gives=State.LEAN),
)

SIMPLIFY = (
    *_BEFORE_QUANTIZATION,
    Pass(multiply_codes, needs=State.FOLDED),
    Pass(keep_weights_coded, needs=State.FOLDED, spoils=State.LEAN),
    Pass(lower_quantization, needs=State.SCALES_FOLDED, spoils=State.LEAN),
    *_AFTER_QUANTIZATION,
)

# The same for a back end that has no integer products.
SIMPLIFY_TO_FLOAT32 = (
    *_BEFORE_QUANTIZATION,
    Pass(lower_to_float32, needs=State.SCALES_FOLDED, spoils=State.LEAN),
    *_AFTER_QUANTIZATION,
)

FUSE = (
    Pass(move_product_scales, needs=State.LEAN, gives=State.BARE_GEMMS),
    Pass(fuse_products, needs=State.BARE_GEMMS, gives=State.PRODUCTS, spoils=State.LEAN),
    Pass(fuse_integer_products, needs=State.FOLDED, spoils=State.LEAN),
    Pass(fuse_dynamic_scales),
    Pass(fuse_windows, needs=State.FOLDED, gives=State.WINDOWS, spoils=State.LEAN),
    Pass(fuse_low_bits, needs=State.FOLDED, spoils=State.LEAN),
    Pass(remove_dead_code, gives=State.LEAN),
    Pass(fuse_elementwise, needs=State.PRODUCTS | State.WINDOWS | State.LEAN, gives=State.GROUPS),
    Pass(fuse_attention, needs=State.GROUPS),
    Pass(fuse_lookups, needs=State.GROUPS, gives=State.LOOKUPS),
    Pass(fuse_conversions, needs=State.GROUPS | State.LOOKUPS),
    Pass(remove_dead_code, gives=State.LEAN),
)


def run_passes(passes: Iterable[Pass], graph: Graph) -> None:
    """A subgraph has its turn when it is planned."""
    for each in passes:
        each.run(graph)
