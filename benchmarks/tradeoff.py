"""Draw accuracy against speed for ortlite and ONNX Runtime, from the accuracy suite's cases.

Only settings whose models are in the cache are drawn: run their `-loss` cases first.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compressed import compressed, is_compressed, quantized, score
from benchmarks.suites.accuracy import SETTINGS, int8_speed, speed
from benchmarks.tasks import DISTILBERT, MINILM, Task
from ortlite.tools.bench.engines import ONNX_RUNTIME, ORTLITE

TASKS = [
    (MINILM, "all-MiniLM-L6-v2", "Spearman on STS-B"),
    (DISTILBERT, "DistilBERT", "accuracy on SST-2 (%)"),
]
STYLES = {
    "ONNX Runtime": {"color": "#555555", "marker": "s"},
    "ortlite, float32": {"color": "#e69f00", "marker": "^"},
    "ortlite, int8": {"color": "#0072b2", "marker": "o"},
}

Point = tuple[float, float, str]  # speed, score and label


def points(task: Task) -> dict[str, list[Point]]:
    series: dict[str, list[Point]] = {name: [] for name in STYLES}
    series["ONNX Runtime"] = [
        (1.0, score(task, task.model(), ONNX_RUNTIME), "original"),
        (int8_speed(task).value, score(task, quantized(task), ONNX_RUNTIME), "int8"),
    ]
    for options in (how for each, how, _ in SETTINGS if each is task and is_compressed(task, how)):
        model, report = compressed(task, options)
        label = f"{report['zeros']:.0%}" if report["zeros"] > 0.05 else "dense"
        label += "r" * ("--recover" in options) + " (default)" * (not options)
        kind = "int8" if any(report.get("int8_weights", ())) else "float32"
        point = speed(task, options).value, score(task, model, ORTLITE), label
        series[f"ortlite, {kind}"].append(point)
    return series


def draw(axes, series: dict[str, list[Point]]) -> None:
    original = series["ONNX Runtime"][0][1]
    axes.axhline(original, color="black", linestyle=":", linewidth=1)
    for name, found in series.items():
        if found:
            axes.scatter(*list(zip(*found, strict=True))[:2], label=name, **STYLES[name])
        for *place, label in found:
            axes.annotate(label, place, xytext=(5, 4), textcoords="offset points", fontsize=8)
    axes.margins(0.15)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=min(axes.get_ylim()[0], original - 3))
    axes.set_xlabel("speed, times ONNX Runtime's on the original")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tradeoff", description=__doc__)
    parser.add_argument("file", type=Path, help="the image to write, such as docs/accuracy.png")
    path = parser.parse_args().file

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (task, title, metric) in zip(figure.subplots(1, 2), TASKS, strict=True):
        series = points(task)
        for name, found in series.items():
            for times, points_scored, label in found:
                print(f"{title}, {name}, {label}: {points_scored:.2f} at {times:.2f}×", flush=True)
        draw(axes, series)
        axes.set(title=title, ylabel=metric)
    figure.suptitle(
        "One thread, one sentence a run. Labels give the share of zeros; r is --recover",
        fontsize=10,
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
