"""`ortlite inspect`."""

import argparse
import dataclasses
import itertools
import os
import shlex
from collections import Counter
from pathlib import Path
from typing import NoReturn

from ortlite.cli import options
from ortlite.cli.display import count, format_shape, print_json, print_table, progress_bar
from ortlite.framework.allocator import format_bytes
from ortlite.framework.status import Error, StatusCode, not_implemented
from ortlite.runtime.explain import Explanation, printable
from ortlite.runtime.session import InferenceSession
from ortlite.tools.inspection import (
    Unsupported,
    WeightReport,
    report_weights,
    unsupported_operators,
)
from ortlite.tools.plot import check_plot, plot_weights

_TRIAL_ZEROS = 0.9
_PRUNABLE_OPERATORS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}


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
    """Show each weight's node, zeros, kernel and memory.

    Where a weight does not run on a sparse kernel, the reason is given. If the model cannot run,
    every operator that it lacks is listed.
    """
    if arguments.plot:
        check_plot(arguments.plot)
    providers = options.providers(arguments.device)
    try:
        with progress_bar("loading"):
            session = InferenceSession(arguments.model, providers=providers)
            steps = session.explain()
            weights = report_weights(arguments.model, steps)
            if arguments.plot:
                plot_weights(weights, arguments.model.name, arguments.plot)
    except Error as error:
        lacks_something = error.status.code is StatusCode.NOT_IMPLEMENTED
        if lacks_something and (unsupported := unsupported_operators(arguments.model)):
            _refuse(arguments, unsupported)
        raise
    purpose, command = _next_command(arguments, weights)
    ends = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    if arguments.json:
        print_json(
            {
                "model": str(arguments.model),
                **{role: [dataclasses.asdict(end) for end in ends[role]] for role in ends},
                "weights": [_as_json(weight) for weight in weights],
                "steps": [dataclasses.asdict(row) for row in steps],
                "unsupported": [],
                "next": command,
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
    print(f"\nNext, {purpose}:\n  {printable(command)}")


def _refuse(arguments: argparse.Namespace, unsupported: list[Unsupported]) -> NoReturn:
    if arguments.json:
        entries = [dataclasses.asdict(each) for each in unsupported]
        print_json({"model": str(arguments.model), "unsupported": entries})
    else:
        rows = ([each.operator, _first_of(each.nodes), each.reason] for each in unsupported)
        print_table(["operator", "node", "reason"], rows)
    operators = dict.fromkeys(each.operator for each in unsupported)
    raise not_implemented(
        f"ortlite cannot run {count(len(operators), 'operator')}: {', '.join(operators)}; "
        f"export the model with standard ones, then run `ortlite inspect {_word(arguments.model)}`"
    )


def _next_command(arguments: argparse.Namespace, weights: list[WeightReport]) -> tuple[str, str]:
    """What to do next, and the command for it, ready for a shell."""
    model: Path = arguments.model
    if not any("sparse" in weight.kernel for weight in weights) and any(map(_prunable, weights)):
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        trials = (Path(f"{model.stem}-pruned{suffix}.onnx") for suffix in suffixes)
        trial = next(path for path in trials if not os.path.lexists(path))
        return (
            "prune it with `ortlite compress` and some sample inputs, which keeps its accuracy. "
            "To see only the speed to be had",
            f"ortlite sparsify {_word(model)} {_word(trial)} --prune {_TRIAL_ZEROS}",
        )
    device = "" if arguments.device == "cpu" else f" --device {shlex.quote(arguments.device)}"
    return "time it beside ONNX Runtime", f"ortlite bench {_word(model)}{device}"


def _prunable(weight: WeightReport) -> bool:
    in_product = all(step.op_type in _PRUNABLE_OPERATORS for step in weight.steps)
    has_room = weight.value.dtype.name == "float32" and round(weight.zeros, 2) < _TRIAL_ZEROS
    return bool(weight.steps) and in_product and has_room


def _word(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def _first_of(names: list[str]) -> str:
    return f"{names[0]} +{len(names) - 1}" if len(names) > 1 else "".join(names)


def _as_json(weight: WeightReport) -> dict[str, object]:
    return {
        "name": weight.name,
        "shape": weight.value.shape,
        "dtype": weight.value.dtype.name,
        "nonzeros": weight.nonzeros,
        "zeros": weight.zeros,
        "nodes": weight.nodes,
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
        zeros, node = f"{weight.zeros:.1%}", _first_of(weight.nodes)
        kind = weight.value.dtype.name
        rows.append([weight.name, kind, shape, zeros, weight.operator, kernel, memory, node])
    print()
    print_table(
        ["weight", "type", ">shape", ">zeros", "operator", "kernel", ">memory", "node"], rows
    )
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
