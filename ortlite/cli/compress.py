"""`ortlite compress` and `ortlite compare`.

What they need is imported when they run, since scipy would slow every other command's start.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortlite.cli import options
from ortlite.cli.display import count, finite, format_seconds, print_json, print_table, progress_bar
from ortlite.framework.allocator import format_bytes
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.load import load_model
from ortlite.runtime.explain import printable
from ortlite.runtime.session import InferenceSession
from ortlite.tools.decoder import IDS, find_decoder
from ortlite.tools.plot import check_plot

if TYPE_CHECKING:
    from ortlite.compress import Report

_SAMPLES, _PASSAGES = 2000, 32  # that `compare` uses


def configure_compress(parser: argparse.ArgumentParser) -> None:
    options.add_files(parser)
    _add_samples(parser)
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument(
        "--zeros",
        type=_share,
        metavar="SHARE",
        help="make this share (say 0.8) of all prunable weights zero, whatever that loses",
    )
    goal.add_argument(
        "--budget",
        type=_share,
        metavar="LOSS",
        help="the greatest loss on held-out samples (default: 0.01 of accuracy for classes, "
        "0.08 of rank correlation for embeddings, 0.05 of perplexity for a decoder, "
        "and otherwise a relative error of 0.02)",
    )
    parser.add_argument(
        "--int8",
        action=argparse.BooleanOptionalAction,
        help="run MatMul and Gemm in 8-bit integers; alone, it prunes nothing "
        "(default: a search tries it, and --zeros does not)",
    )
    parser.add_argument(
        "--recover",
        action="store_true",
        help="then train the pruned model to imitate the original (needs PyTorch)",
    )
    parser.add_argument(
        "--epochs", type=float, metavar="N", help="how often recovery goes through the samples"
    )
    options.add_exclude(parser)
    parser.add_argument(
        "--seed", type=options.parse_count, default=0, metavar="N", help="orders the samples"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE.png",
        help="draw agreement against speed for the settings tried (needs matplotlib)",
    )


def configure_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", type=Path, metavar="A", help="the original .onnx file")
    parser.add_argument("other", type=Path, metavar="B", help="the one to hold against it")
    _add_samples(parser)
    parser.add_argument(
        "--samples",
        type=options.parse_count,
        metavar="N",
        help="use at most this many, chosen at random "
        f"(default: {_SAMPLES}, or {_PASSAGES} passages for a decoder)",
    )


def _add_samples(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="samples: a sentence a line, or for a decoder, running text",
    )
    source.add_argument(
        "--data",
        type=Path,
        metavar="FILE.npz",
        help="samples: an array for each input, with samples along the first axis",
    )
    source.add_argument("--images", type=Path, metavar="FOLDER", help="samples: pictures")
    for option, needed_by, name in [
        ("--tokenizer", "--text", "tokenizer.json"),
        ("--preprocessor", "--images", "preprocessor_config.json"),
    ]:
        text = f"for {needed_by}, the model's {name} (default: the one beside the model)"
        parser.add_argument(option, type=Path, metavar="FILE.json", help=text)
    parser.add_argument(
        "--outputs",
        choices=["classes", "embeddings", "values"],
        help="what the float outputs are (default: as their names tell, or else values)",
    )


def compress(arguments: argparse.Namespace) -> None:
    """Prune and quantise a model and keep its accuracy, from unlabelled samples.

    Without --zeros, this writes the fastest model that it finds within a budget, measured on
    samples that it held out. If there is none, it writes nothing and fails.
    """
    from ortlite.compress import compress
    from ortlite.compress.compression import FEWEST_SAMPLES
    from ortlite.compress.plot import plot_trials
    from ortlite.compress.storing import check_not_among

    if arguments.plot:
        check_plot(arguments.plot)
    given = arguments.text, arguments.data, arguments.tokenizer, arguments.preprocessor
    check_not_among(arguments.output, filter(None, given), "the samples are read from it")
    passed = "zeros int8 budget outputs recover epochs exclude seed external_data"
    with progress_bar("reading", logged=True) as progress:
        report = compress(
            arguments.model,
            arguments.output,
            _feeds(arguments, arguments.model, arguments.seed, FEWEST_SAMPLES)[0],
            progress=progress,
            **{name: getattr(arguments, name) for name in passed.split()},
        )
    if arguments.json:
        print_json({"output": str(arguments.output) if report.written else None} | _as_json(report))
    else:
        _print_compression(report, arguments)
    if arguments.plot:
        plot_trials(report.trials, arguments.plot)
    if not report.written:
        raise Error(StatusCode.FAIL, _why_nothing(report))


def compare(arguments: argparse.Namespace) -> None:
    """Show how well B agrees with A, and the speed and size of both."""
    from ortlite.compress import compare
    from ortlite.compress.comparison import FEWEST_SAMPLES

    with progress_bar("reading", logged=True) as progress:
        feeds, usual = _feeds(arguments, arguments.original, 0, FEWEST_SAMPLES)
        feeds = itertools.islice(feeds, usual if arguments.samples is None else arguments.samples)
        report = compare(
            arguments.original, arguments.other, feeds, outputs=arguments.outputs, progress=progress
        )
    if arguments.json:
        only_of_compress = ("written", "zeros", "layers", "left_alone", "left_in_float32", "trials")
        print_json({k: v for k, v in _as_json(report).items() if k not in only_of_compress})
    else:
        _print_evidence(report, count(report.samples, "sample"), ("A", "B"))


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.8 or 80%") from None


def _feeds(
    arguments: argparse.Namespace, model: Path, seed: int, fewest: int
) -> tuple[Iterator[dict[str, Any]], int]:
    """And how many of them are enough to compare two models."""
    from ortlite.compress.sources import arrays, files, images, text

    for option, source in [("tokenizer", "text"), ("preprocessor", "images")]:
        if getattr(arguments, option) and not getattr(arguments, source):
            raise invalid_argument(f"--{option} is only for --{source}")
    graph = load_model(model).graph
    decoder = find_decoder(graph, lambda: InferenceSession(model))
    if arguments.text:
        tokenizer = arguments.tokenizer or files.beside(model, "tokenizer.json", "--tokenizer")
        if decoder:
            return text.passage_feeds(arguments.text, tokenizer, graph, seed, fewest), _PASSAGES
        return text.text_feeds(arguments.text, tokenizer, graph, seed), _SAMPLES
    if arguments.images:
        name = "preprocessor_config.json"
        config = arguments.preprocessor or files.beside(model, name, "--preprocessor")
        return images.image_feeds(arguments.images, config, graph, seed), _SAMPLES
    if decoder:
        return arrays.array_feeds(arguments.data, graph, seed, needed=[IDS]), _PASSAGES
    return arrays.array_feeds(arguments.data, graph, seed), _SAMPLES


def _as_json(report: Report) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return finite(value) if isinstance(value, float) else value

    derived = {"speedup": report.speedup, "rebuild_index": report.rebuild_index}
    return dict(plain(dataclasses.asdict(report) | derived))


def _print_compression(report: Report, arguments: argparse.Namespace) -> None:
    is_given = arguments.int8 and arguments.budget is None and not arguments.recover
    if arguments.zeros is None and not is_given and report.trials:
        print_table(
            ["type", ">zeros", ">speed", ">loss", ">budget", ""],
            (
                [
                    "int8" if trial.int8 else "float32",
                    f"{trial.zeros:.1%}",
                    f"{trial.speedup:.2f}x",
                    f"{trial.loss:.4f}",
                    f"{trial.budget:g}",
                    "within" if trial.within_budget else "not safely within",
                ]
                for trial in sorted(report.trials, key=lambda trial: (trial.int8, trial.zeros))
            ),
        )
        print()
    if not report.written:
        return
    weights = count(len(report.layers), "prunable weight")
    print(printable(f"Wrote {arguments.output}, with {report.zeros:.1%} zeros in its {weights}."))
    by_reason = defaultdict(list)
    for how, left in [("unpruned", report.left_alone), ("in float32", report.left_in_float32)]:
        for name, reason in left.items():
            by_reason[how, reason].append(name)
    for (how, reason), (name, *others) in by_reason.items():
        more = f", and {len(others):,} more," if others else ""
        print(printable(f"Left {name!r}{more} {how}: {reason}."))
    print()
    _print_evidence(report, count(report.samples, "held-out sample"), ("before", "after"))


def _print_evidence(report: Report, samples: str, titles: tuple[str, str]) -> None:
    rows = []
    for each in report.agreements:
        figures = (f"{name.replace('_', ' ')} {value:.3f}" for name, value in each.figures.items())
        rows.append([each.output, each.kind, f"{each.loss:.4f}", ", ".join(figures)])
    print_table(["output", "judged as", ">loss", f"agreement on {samples}"], rows)
    print()
    before, after = report.weight_bytes
    work = "prompt and answer" if report.tokens_per_second else "one sample"
    rows = [[work, *map(format_seconds, report.seconds), f"{report.speedup:.2f}x as fast"]]
    if report.first_token_seconds and report.tokens_per_second:
        rows.append(["first token", *map(format_seconds, report.first_token_seconds), ""])
        rows.append(["tokens a second", *(f"{x:,.1f}" for x in report.tokens_per_second), ""])
    rows.append(["weights", *map(format_bytes, (before, after)), f"{after / (before or 1):.0%}"])
    if any(report.int8_weights):
        rows.append(["int8 weights", *map(str, report.int8_weights), ""])
    print_table(["", *(f">{title}" for title in titles), ""], rows)
    print("\nBoth ran in ortlite, on one thread.")
    if report.rebuild_index:
        print("The embeddings have moved: build any index again, and do not mix old and new ones.")


def _why_nothing(report: Report) -> str:
    if not report.trials and report.left_in_float32:
        return "nothing was written: int8 would change every product's results too much"
    if not report.trials:
        return "nothing was written: more zeros would not make it faster"
    remedies = "more samples, --recover, a larger --budget or --zeros"
    if any(each.kind == "values" for each in report.agreements):
        remedies += "; if its outputs are classes or embeddings, say so with --outputs"
    return f"nothing was written: no faster model stayed within the budget. Try {remedies}"
