"""compare: any two models, on the same samples."""

from __future__ import annotations

import functools

from ortlite.compress.judge import Judge, int8_weights, open_session, weight_bytes
from ortlite.compress.report import Report
from ortlite.compress.samples import Data, collect
from ortlite.compress.tokens import sequences
from ortlite.framework.status import invalid_argument
from ortlite.graph.file import Source
from ortlite.graph.load import load_model
from ortlite.tools.decoder import find_decoder
from ortlite.tools.progress import Progress, silent

FEWEST_SAMPLES = 4


def compare(
    original: Source,
    other: Source,
    data: Data,
    *,
    outputs: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Measure how well a model agrees with the original, and the speed and size of both.

    `other` must take the same inputs, and have the original's outputs. The other arguments are as
    in `compress`.
    """
    report = progress or silent
    report("reading", 0)
    first, second = open_session(original), open_session(other)
    inputs, wanted = ([x.name for x in session.get_inputs()] for session in (first, second))
    if set(inputs) != set(wanted):
        raise invalid_argument(f"the models take different inputs: {inputs} and {wanted}")
    present = [each.name for each in second.get_outputs()]
    if missing := [each.name for each in first.get_outputs() if each.name not in present]:
        raise invalid_argument(f"the second model has no output {missing[0]!r}; it has {present}")
    graph = load_model(original).graph
    if decoder := find_decoder(graph, lambda: first):
        data = sequences(data, decoder)
    samples = collect(data, [first, second], FEWEST_SAMPLES, whole=bool(decoder))
    judge = Judge(first, graph, samples, outputs, decoder)
    del graph
    agreements = judge.agreements(second, functools.partial(report, "comparing"))
    report("timing", 0)
    sizes = weight_bytes(original), weight_bytes(other)
    counts = int8_weights(original), int8_weights(other)
    speeds = judge.speeds(second)
    return Report(len(samples), agreements, weight_bytes=sizes, int8_weights=counts, **speeds)
