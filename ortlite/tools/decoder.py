"""What a model that predicts the next token takes and gives, in the names that exporters share."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.status import Error, StatusCode
from ortlite.graph.ir import Graph, ValueType
from ortlite.runtime.session import InferenceSession
from ortlite.tools.bench.agreement import relative_error

IDS, MASK, SWITCH = "input_ids", "attention_mask", "use_cache_branch"
_OTHERS = ("position_ids", "cache_position", "token_type_ids")


class NoPromptError(Error):
    """The half of an export that only continues what the other half began."""


@dataclass(frozen=True)
class Decoder:
    """`cache` has, for each input that remembers earlier tokens, the output that continues it."""

    inputs: dict[str, ValueType]
    logits: str
    cache: dict[str, str]
    vocabulary: int = 0

    def feeds(self, tokens: Array, seen: int = 0) -> dict[str, Array]:
        """For one sequence's tokens, after `seen` others. The cache is included only if empty."""
        positions = np.arange(seen, seen + len(tokens))
        values = {
            IDS: tokens[None],
            MASK: np.ones((1, seen + len(tokens))),
            SWITCH: np.array([seen > 0]),
            "position_ids": positions[None],
            "cache_position": positions,
            "token_type_ids": np.zeros((1, len(tokens))),
        }
        if not seen:
            values |= {name: np.zeros(_empty_shape(self.inputs[name])) for name in self.cache}
        return {
            name: values[name].astype(declared.dtype)
            for name, declared in self.inputs.items()
            if name in values
        }


def find_decoder(graph: Graph, session: Callable[[], InferenceSession]) -> Decoder | None:
    """None for any other model. `session` is called only if the inputs and outputs fit."""
    inputs = {name: graph.types[name] for name in graph.inputs if name not in graph.defaults}
    cache = {
        name: present
        for name, declared in inputs.items()
        if (present := re.sub("^past(_key_values)?", "present", name)) in graph.outputs
        and _empty_shape(declared)
    }
    logits = next((name for name in graph.outputs if "logits" in name.lower()), "")
    if not (logits and IDS in inputs and inputs.keys() <= {IDS, MASK, SWITCH, *_OTHERS, *cache}):
        return None
    decoder = Decoder(inputs, logits, cache)
    length = (inputs[IDS].shape or [None])[-1]
    if cache and length == 1:
        raise NoPromptError(
            StatusCode.INVALID_ARGUMENT,
            "this decoder takes one token at a time, and so no prompt; use the merged export, "
            "or the one without past",
        )
    scores = graph.output_types[graph.outputs.index(logits)].shape
    if isinstance(length, int) or (scores is not None and len(scores) != 3):
        return None
    opened = session()
    try:
        first, second = (
            opened.run([logits], decoder.feeds(np.array([1, 0, last])))[0] for last in (1, 2)
        )
    except Error:  # It takes other shapes, such as a fixed batch.
        return None
    if first.shape[:-1] != (1, 3) or not (cache or _predicts_tokens(graph, first, second)):
        return None
    return replace(decoder, vocabulary=first.shape[-1])


def _predicts_tokens(graph: Graph, first: Array, second: Array) -> bool:
    """A tagger scores something else than tokens, and a masked model's scores look ahead."""
    tables = (node.inputs[0] for node in graph.nodes if node.op_type.startswith("Gather"))
    sizes = {shape[0] for name in tables if len(shape := graph.type_of(name).shape or ()) == 2}
    change, early_change = (relative_error(second[:, i], first[:, i]) for i in (-1, 0))
    # A quantised model's scales depend on all its tokens, so a little does leak back.
    return first.shape[-1] in sizes and early_change <= 0.05 * change


def _empty_shape(declared: ValueType) -> list[int]:
    """Of a cache for one sequence with no tokens yet; its last open dimension counts them."""
    dimensions = declared.shape or ()
    unknown = [axis for axis, size in enumerate(dimensions) if not isinstance(size, int)]
    shape = [size if isinstance(size, int) else 1 for size in dimensions]
    if len(unknown) not in (1, 2):
        return []
    shape[unknown[-1]] = 0
    return shape
