"""`ortlite run`."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ortlite.cli import options
from ortlite.cli.display import (
    count,
    finite,
    format_seconds,
    format_shape,
    print_json,
    print_table,
    progress_bar,
)
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.runtime.options import SessionOptions
from ortlite.runtime.session import InferenceSession
from ortlite.tools.atomic import atomic_write, check_destination
from ortlite.tools.tensor_files import write_outputs

_SHOWN_VALUES = 6


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_run_options(parser)
    parser.add_argument(
        "--output", type=_archive_path, metavar="FILE.npz", help="write the outputs there, by name"
    )
    parser.add_argument(
        "--profile",
        type=Path,
        nargs="?",
        const=Path("ortlite_profile.json"),
        metavar="FILE.json",
        help="write a Chrome trace with each step's time (default: %(const)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Run a model once, on inputs from files.

    Without --input, it runs on seeded random ones. No file is ever unpickled.
    """
    for path in filter(None, [arguments.output, arguments.profile]):
        check_destination(path)
    feeds = options.feeds(arguments)
    with progress_bar("running"), tempfile.TemporaryDirectory() as folder:
        settings = SessionOptions(
            intra_op_num_threads=arguments.threads,
            enable_profiling=arguments.profile is not None,
            profile_file_prefix=str(Path(folder, "trace")),
        )
        providers = options.providers(arguments.device)
        start = time.perf_counter()
        session = InferenceSession(arguments.model, settings, providers=providers)
        loaded = time.perf_counter()
        results = session.run(None, feeds)
        times = {"load_seconds": loaded - start, "run_seconds": time.perf_counter() - loaded}
        outputs = dict(zip((end.name for end in session.get_outputs()), results, strict=True))
        if arguments.output:
            write_outputs(arguments.output, outputs)
        if arguments.profile:
            with atomic_write(arguments.profile) as stream:
                stream.write(Path(session.end_profiling()).read_bytes())

    summaries = [{"name": name, **_summary(value)} for name, value in outputs.items()]
    written = {key: str(path) for key in ("output", "profile") if (path := vars(arguments)[key])}
    if arguments.json:
        print_json({"model": str(arguments.model), "outputs": summaries, **times, **written})
        return
    print_table(["output", "type", ">shape", "first values"], map(_cells, summaries))
    load, first = map(format_seconds, times.values())
    print(f"\nLoading took {load}, and this first run {first}.")
    for key, path in written.items():
        print(f"Wrote the {key} to {path}")


def _archive_path(text: str) -> Path:
    if not text.lower().endswith(".npz"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .npz, the format that is written")
    return Path(text)


def _summary(value: Any) -> dict[str, Any]:
    if value is None:
        return {"type": "none"}
    if isinstance(value, list | dict):
        return {"type": "sequence" if isinstance(value, list) else "map", "length": len(value)}
    is_sparse = isinstance(value, SparseTensor)
    stored = value.values.numpy() if is_sparse else np.asarray(value)
    name = "string" if stored.dtype.hasobject else stored.dtype.name
    return {
        "type": f"sparse {name}" if is_sparse else name,
        "shape": value.shape,
        "length": stored.size,
        "first_values": [_for_json(item) for item in stored.flat[:_SHOWN_VALUES].tolist()],
    }


def _for_json(item: object) -> object:
    """Numbers that JSON has no spelling for become text."""
    unspelled = isinstance(item, complex) or (isinstance(item, float) and finite(item) is None)
    return str(item) if unspelled else item


def _cells(summary: dict[str, Any]) -> list[str]:
    if "shape" not in summary:
        length = count(summary["length"], "item") if "length" in summary else ""
        return [summary["name"], summary["type"], length, ""]
    shown = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in summary["first_values"]]
    values = " ".join(shown + ["..."] * (summary["length"] > len(shown)))
    return [summary["name"], summary["type"], format_shape(summary["shape"]), values]
