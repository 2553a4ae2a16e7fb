"""`ortlite inspect`."""

import argparse
import dataclasses
from collections import Counter
from pathlib import Path

from ortlite.cli import options
from ortlite.cli.display import count, format_shape, print_json, print_table, progress_bar
from ortlite.framework.allocator import format_bytes
from ortlite.runtime.explain import Explanation, printable
from ortlite.runtime.session import InferenceSession
from ortlite.tools.inspection import WeightReport, report_weights
from ortlite.tools.plot import check_plot, plot_weights


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--steps", action="store_true", help="also list every step, and its reason")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw sparsity by layer and the weights' patterns (needs matplotlib)",
    )


def inspect(arguments: argparse.Namespace) -> None:
    """Show each weight's zeros, kernel and memory.

    Where a weight does not run on a sparse kernel, the reason is given.
    """
    if arguments.plot:
        check_plot(arguments.plot)
    with progress_bar("loading"):
        session = InferenceSession(arguments.model, providers=options.providers(arguments.device))
        steps = session.explain()
        weights = report_weights(arguments.model, steps)
        if arguments.plot:
            plot_weights(weights, arguments.model.name, arguments.plot)
    ends = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    if arguments.json:
        print_json(
            {
                "model": str(arguments.model),
                **{role: [dataclasses.asdict(end) for end in ends[role]] for role in ends},
                "weights": [_as_json(weight) for weight in weights],
                "steps": [dataclasses.asdict(row) for row in steps],
            }
        )
        return
    for role in ends:
        for end in ends[role]:
            shape = ", ".join("?" if size is None else str(size) for size in end.shape)
            print(printable(f"{role[:-1]:6} {end.name}: {end.type} [{shape}]"))
    if arguments.steps:
        print(f"\n{steps}")
    if weights:
        _print_weights(weights)
    _print_summary(weights, steps)


def _as_json(weight: WeightReport) -> dict[str, object]:
    return {
        "name": weight.name,
        "shape": weight.value.shape,
        "dtype": weight.value.dtype.name,
        "nonzeros": weight.nonzeros,
        "zeros": weight.zeros,
        "operator": weight.operator,
        "kernel": weight.kernel,
        "bytes": weight.loaded_bytes,
        "dense_bytes": weight.dense_bytes,
        "reason": weight.reason,
    }


def _print_weights(weights: list[WeightReport]) -> None:
    """Many weights share a reason, so each is printed once, as a footnote."""
    footnotes: dict[str, int] = {}
    rows = []
    for weight in weights:
        kernel = weight.kernel
        if kernel != "sparse" and weight.reason:
            kernel += f" [{footnotes.setdefault(weight.reason, len(footnotes) + 1)}]"
        shape, memory = format_shape(weight.value.shape), format_bytes(weight.loaded_bytes)
        rows.append([weight.name, shape, f"{weight.zeros:.1%}", weight.operator, kernel, memory])
    print()
    print_table(["weight", ">shape", ">zeros", "operator", "kernel", ">memory"], rows)
    if footnotes:
        print()
    for reason, number in footnotes.items():
        print(f"[{number}] {printable(reason)}")


def _print_summary(weights: list[WeightReport], steps: Explanation) -> None:
    sparse = sum(weight.kernel == "sparse" for weight in weights)
    loaded = format_bytes(sum(weight.loaded_bytes for weight in weights))
    dense = format_bytes(sum(weight.dense_bytes for weight in weights))
    print(f"\n{sparse} of {count(len(weights), 'weight')} on sparse kernels.")
    if weights:
        print(f"The weights take {loaded} when loaded, and {dense} as dense arrays.")
    if slow := Counter(row.op_type for row in steps if row.kind == "reference"):
        operators = ", ".join(f"{number} {name}" for name, number in slow.items())
        print(printable(f"On onnx's slow reference evaluator: {operators}."))
