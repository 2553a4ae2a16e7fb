"""Measure speed against sparsity, and draw the plot for docs/performance.md."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.figures import beside_ort
from benchmarks.models import bert, minilm, token_feeds
from benchmarks.suites.sparsity import SHAPE, SPARSITIES, sweep
from benchmarks.suites.transformers import PRUNED_BERT_TOLERANCE

MODEL_SPARSITIES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)


def draw_product(axes) -> None:
    percents = [100 * sparsity for sparsity in SPARSITIES]
    for label, rows, block in [
        ("sparse kernel, 128 rows", 128, (1, 1)),
        ("sparse kernel, 128 rows, 4×4 blocks", 128, (4, 4)),
        ("sparse kernel, 1 row", 1, (1, 1)),
    ]:
        speedups, _, error = sweep(rows, block)
        print(label, speedups.round(2), f"error {error:.1e}", flush=True)
        axes.plot(percents, speedups, "o-", label=label, markersize=4)
    axes.axhline(sweep(128, (1, 1))[1], color="gray", label="dense kernel, 128 rows")
    axes.set(title=f"One MatMul, {SHAPE[0]}×{SHAPE[1]}", ylabel="speed, times ONNX Runtime's")


def draw_models(axes) -> None:
    for label, model, color in [("BERT-base", bert, "C3"), ("MiniLM", minilm, "C4")]:
        speedups = []
        for sparsity in MODEL_SPARSITIES:
            figure = beside_ort(
                model(sparsity), token_feeds(1, 128), tolerance=PRUNED_BERT_TOLERANCE
            )
            print(
                f"{label} {sparsity:.0%}: {figure.value:.2f}, error {figure.error:.1e}", flush=True
            )
            speedups.append(figure.value)
        percents = [100 * sparsity for sparsity in MODEL_SPARSITIES]
        axes.plot(percents, speedups, "o-", color=color, label=label, markersize=4)
    axes.set(title="Whole models, 1×128 tokens")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("file", type=Path, help="the image to write, such as docs/sparsity.png")
    path = parser.parse_args().file

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    draw_product(panels[0])
    draw_models(panels[1])
    for axes in panels:
        axes.axhline(1, color="black", linestyle=":", linewidth=1, label="ONNX Runtime")
        axes.set(xlabel="zeros in the weights (%)", xlim=(-2, 100))
        axes.set_ylim(bottom=0)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="upper left")
    figure.suptitle("float32 on one thread; higher is better", fontsize=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
