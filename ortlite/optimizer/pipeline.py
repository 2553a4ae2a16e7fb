"""The passes, in the order in which they run."""

from __future__ import annotations

from ortlite.graph.ir import Graph
from ortlite.optimizer.expand.batch_normalization import expand_batch_normalization
from ortlite.optimizer.expand.composites import spell_composites
from ortlite.optimizer.expand.quantization import lower_quantization
from ortlite.optimizer.expand.relay import lower_relay
from ortlite.optimizer.fuse.attention import fuse_attention
from ortlite.optimizer.fuse.elementwise import fuse_elementwise
from ortlite.optimizer.fuse.integer_inputs import fuse_integer_inputs
from ortlite.optimizer.fuse.products import fuse_products
from ortlite.optimizer.fuse.windows import fuse_windows
from ortlite.optimizer.placement import place_on_device
from ortlite.optimizer.settings import Settings
from ortlite.optimizer.simplify.cleanup import clean_up
from ortlite.optimizer.simplify.convolution_scales import fold_convolution_scales
from ortlite.optimizer.simplify.dead_code import remove_dead_code
from ortlite.optimizer.simplify.densify import densify_constants
from ortlite.optimizer.simplify.plain_weights import make_weights_plain
from ortlite.optimizer.simplify.product_scales import move_product_scales
from ortlite.optimizer.simplify.sparse_rows import store_weights_by_rows
from ortlite.optimizer.simplify.window_padding import fold_window_padding


def optimize(graph: Graph, settings: Settings) -> None:
    """Rewrite one level of a graph in place. A subgraph has its turn when it is planned."""
    if settings.optimize:
        lower_relay(graph)
    if not settings.sparse_kernels:
        densify_constants(graph)
    if settings.optimize:
        _simplify(graph)
    if settings.device != "cpu":
        place_on_device(graph, settings.device)
    if settings.optimize:
        _fuse(graph, settings)


def _simplify(graph: Graph) -> None:
    """The rewrites that suit every device."""
    spell_composites(graph)
    clean_up(graph)
    make_weights_plain(graph)
    expand_batch_normalization(graph)
    fold_convolution_scales(graph)
    lower_quantization(graph)  # after that, which would spoil its whole-number weights
    fold_window_padding(graph)
    remove_dead_code(graph)


def _fuse(graph: Graph, settings: Settings) -> None:
    """Give what is left on the CPU to generated kernels."""
    move_product_scales(graph)
    fuse_products(graph, settings)
    store_weights_by_rows(graph)
    fuse_windows(graph, settings)
    fuse_elementwise(graph)
    fuse_attention(graph)
    fuse_integer_inputs(graph)
    remove_dead_code(graph)
