"""The arguments that several commands share, and what they stand for."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortlite.allocators import get_allocator
from ortlite.cli.display import format_shape, note
from ortlite.framework.arrays import Shape
from ortlite.framework.device import Device
from ortlite.framework.status import invalid_argument
from ortlite.graph.ir import ValueType
from ortlite.graph.load import load_model
from ortlite.tools import random_inputs
from ortlite.tools.tensor_files import read_inputs

_PROVIDERS = {"opencl": "OpenCLExecutionProvider", "cuda": "CUDAExecutionProvider"}


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .onnx file")
    parser.add_argument(
        "--device", default="cpu", help="cpu (the default), opencl, cuda, or one such as cuda:1"
    )


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="IN", help="the .onnx file to read")
    parser.add_argument("output", type=Path, metavar="OUT", help="the .onnx file to write")
    parser.add_argument(
        "--external-data", action="store_true", help="put the tensors' data in OUT.data"
    )


def add_exclude(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exclude",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="leave alone the weights whose name, or whose node's name, matches: '*pooler*'",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=parse_count,
        default=0,
        metavar="N",
        help="threads for one run (default: the cores that this process may use)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an input in a .npy, .npz (NumPy's or scipy's), .pb, .mtx or .json file; repeat for "
        "each. NAME= may be left out if the model has one input, or the file holds the names",
    )
    source.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_named_shape,
        metavar="NAME=SHAPE",
        help="for random inputs: an input's shape, as in input_ids=1x128, or a dimension's size, "
        f"as in batch=8 (default: {random_inputs.DEFAULT_BATCH} on the first axis, "
        f"and {random_inputs.DEFAULT_SIZE} on others)",
    )


def providers(device_name: str) -> list[Any]:
    """The providers for `--device`. One that was asked for by name must not fall back."""
    device = Device.parse(device_name)
    if device.is_host:
        return ["CPUExecutionProvider"]
    if device.kind not in _PROVIDERS:
        raise invalid_argument(f"--device is {device_name!r}; use cpu, opencl or cuda")
    get_allocator(device)
    return [(_PROVIDERS[device.kind], {"device_id": device.index})]


def feeds(arguments: argparse.Namespace) -> dict[str, Any]:
    """The inputs that `--input` names, or else random ones."""
    graph = load_model(arguments.model).graph
    inputs = {name: graph.types[name] for name in graph.inputs}
    required = {name: inputs[name] for name in inputs if name not in graph.defaults}
    if not arguments.input:
        made = random_inputs.random_inputs(required, dict(arguments.shape))
        if made:
            shapes = ", ".join(f"{name} {format_shape(made[name].shape)}" for name in made)
            note(f"no --input given, so using seeded random inputs: {shapes}")
        return made
    given: dict[str, Any] = {}
    for text in arguments.input:
        name, path = _split_input(text, inputs)
        found = read_inputs(path, name, inputs)
        if repeated := found.keys() & given.keys():
            raise invalid_argument(f"input {min(repeated)!r} is given twice")
        given |= found
    return given


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[0-9]{1,18}([x,][0-9]{1,18})*", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text!r} is not sizes with an x between, such as 4x1")
    return tuple(map(int, re.findall("[0-9]+", text)))


def _named_shape(text: str) -> tuple[str, Shape]:
    name, _, shape = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} lacks a name; write, say, input_ids=1x128")
    return name, parse_shape(shape)


def parse_count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def _split_input(text: str, inputs: Mapping[str, ValueType]) -> tuple[str | None, Path]:
    # Names and paths may both hold "=".
    if names := [name for name in inputs if text.startswith(f"{name}=")]:
        name = max(names, key=len)
        return name, Path(text[len(name) + 1 :]).expanduser()
    if "=" in text and not Path(text).is_file():
        known = ", ".join(map(repr, inputs)) or "none"
        raise invalid_argument(f"it has no input {text.split('=')[0]!r}; its inputs are {known}")
    return None, Path(text)
