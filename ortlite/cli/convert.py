"""`ortlite sparsify` and `ortlite densify`."""

import argparse
import dataclasses

from ortlite import tools
from ortlite.cli import options
from ortlite.cli.display import count, print_json, progress_bar
from ortlite.framework.allocator import format_bytes


def configure_sparsify(parser: argparse.ArgumentParser) -> None:
    options.add_files(parser)
    parser.add_argument(
        "--prune",
        type=float,
        default=0.0,
        metavar="SHARE",
        help="first make this share (say 0.9) of each MatMul, Gemm and Conv weight zero, by "
        "magnitude; that loses accuracy, which ortlite compress keeps",
    )
    parser.add_argument(
        "--block",
        type=options.parse_shape,
        default=(1, 1),
        metavar="RxC",
        help="prune whole blocks of R rows and C columns, as the weight is stored",
    )
    options.add_exclude(parser)
    parser.add_argument(
        "--narrow-indices",
        action="store_true",
        help="a smaller file, which ONNX Runtime reads but onnx.checker refuses",
    )


def sparsify(arguments: argparse.Namespace) -> None:
    """Store weights as sparse initializers where that is smaller.

    Everything else in the model is kept, and OUT appears whole or not at all.
    """
    with progress_bar("reading") as progress:
        changes = tools.sparsify(
            arguments.model,
            arguments.output,
            prune=arguments.prune,
            block=arguments.block,
            exclude=arguments.exclude,
            narrow_indices=arguments.narrow_indices,
            external_data=arguments.external_data,
            progress=progress,
        )
    _report(arguments, changes, "no weight has enough zeros to be smaller when sparse")


def densify(arguments: argparse.Namespace) -> None:
    """Store sparse initializers as ordinary, dense ones.

    Everything else in the model is kept, and OUT appears whole or not at all.
    """
    with progress_bar("reading") as progress:
        changes = tools.densify(
            arguments.model,
            arguments.output,
            external_data=arguments.external_data,
            progress=progress,
        )
    _report(arguments, changes, "it has no sparse weight to make dense")


def _report(arguments: argparse.Namespace, changes: list[tools.WeightChange], if_none: str) -> None:
    if arguments.json:
        weights = [dataclasses.asdict(change) for change in changes]
        print_json({"output": str(arguments.output), "weights": weights})
    elif changes:
        before = format_bytes(sum(change.bytes_before for change in changes))
        after = format_bytes(sum(change.bytes_after for change in changes))
        sparse = sum(change.sparse for change in changes)
        print(
            f"Wrote {arguments.output}: {count(len(changes), 'weight')} went from {before} to "
            f"{after} ({sparse} now sparse, {len(changes) - sparse} dense)."
        )
    else:
        print(f"Wrote {arguments.output} with the same weights: {if_none}.")
