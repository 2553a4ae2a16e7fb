"""`ortlite demo`."""

import argparse
import dataclasses

from ortlite.cli.display import format_seconds, format_shape, print_json, print_table, progress_bar
from ortlite.framework.allocator import format_bytes
from ortlite.tools.demo import BATCH, SPARSITY, WIDTHS, run_demo


def demo(arguments: argparse.Namespace) -> None:
    """Prune, store, run and time a small network.

    It needs no network connection, and leaves no file behind.
    """
    with progress_bar("running the demo"):
        result = run_demo()
    tensor = result.converted
    if arguments.json:
        converted = {"format": tensor.format, "shape": tensor.shape, "nnz": tensor.nnz}
        steps = [dataclasses.asdict(row) for row in result.steps]
        print_json(vars(result) | {"converted": converted, "steps": steps})
        return

    widths = "-".join(map(str, WIDTHS))
    print(f"Wrote a {widths} perceptron with {SPARSITY:.0%} zeros, as sparse initializers.")
    print(
        f"Converted its first weight, {format_shape(tensor.shape)}, to CSR: "
        f"{tensor.nnz:,} non-zeros in {format_bytes(tensor.nbytes)}."
    )
    print(f"Ran {BATCH} rows. The result agrees with NumPy: relative error {result.error:.1e}.\n")
    print_table(
        ["step", "operator", "kernel", ">density", ">memory", "reason"],
        (
            [
                row.name,
                row.op_type,
                row.kind,
                "" if row.density is None else f"{row.density:.0%}",
                format_bytes(row.weight_bytes) if row.weights else "",
                row.reason,
            ]
            for row in result.steps
        ),
    )
    print()
    times = map(format_seconds, (result.seconds, result.dense_seconds))
    print_table(
        ["", ">sparse", ">dense", ""],
        [
            _sizes("file", result.file_bytes, result.dense_file_bytes),
            _sizes("weights in memory", result.weight_bytes, result.dense_weight_bytes),
            ["a run on one thread", *times, f"{result.speedup:.1f}x the speed"],
        ],
    )
    print("\nFor a model of your own: ortlite inspect MODEL, then ortlite bench MODEL")


def _sizes(what: str, sparse: int, dense: int) -> list[str]:
    return [what, format_bytes(sparse), format_bytes(dense), f"{1 - sparse / dense:.0%} saved"]
