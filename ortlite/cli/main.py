"""The `ortlite` command: its subcommands, and how a failure ends it."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import ortlite
from ortlite.cli import bench, compress, convert, demo, inspect, options, run
from ortlite.cli.display import note
from ortlite.framework.status import Error

_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"error: {message}; see {self.prog} --help")
        sys.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = build_parser().parse_args(argv)
    # Unwind as for Ctrl-C, so that unfinished files and child processes go too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            arguments.command(arguments)
            sys.stdout.flush()
    except (Error, MemoryError) as error:
        note(f"error: {_naming_a_file(str(error) or 'out of memory', arguments)}")
        return 1
    except KeyboardInterrupt:
        note("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return _BROKEN_PIPE
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ortlite",
        description="Run pruned ONNX models without paying for their zeros.",
        epilog="compress prunes a model; inspect and bench tell what it gains. Each has a --help.",
    )
    parser.add_argument("--version", action="version", version=f"ortlite {ortlite.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, configure, command in [
        ("demo", None, demo.demo),
        ("inspect", inspect.configure, inspect.inspect),
        ("run", run.configure, run.run),
        ("bench", bench.configure, bench.bench),
        ("compress", compress.configure_compress, compress.compress),
        ("compare", compress.configure_compare, compress.compare),
        ("sparsify", convert.configure_sparsify, convert.sparsify),
        ("densify", options.add_files, convert.densify),
    ]:
        description = command.__doc__ or ""
        summary = description.partition("\n")[0]
        subparser = commands.add_parser(name, help=summary, description=description)
        if configure:
            configure(subparser)
        subparser.add_argument("--json", action="store_true", help="print the results as JSON")
        subparser.set_defaults(command=command)
    return parser


def _naming_a_file(message: str, arguments: argparse.Namespace) -> str:
    """`message`, led by the model's path unless it is about that file or another already."""
    files = [str(value) for value in vars(arguments).values() if isinstance(value, os.PathLike)]
    files += [text.split("=", 1)[-1] for text in getattr(arguments, "input", [])]
    leads = (f"{verb}{file}" for file in files for verb in ("", "cannot write ", "cannot draw "))
    if "model" not in arguments or message.startswith(tuple(leads)):
        return message
    return f"{arguments.model}: {message}"
