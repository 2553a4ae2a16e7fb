"""A picture of the settings that were tried."""

from collections.abc import Sequence
from pathlib import Path

from ortlite.compress.report import Trial
from ortlite.tools.atomic import atomic_write


def plot_trials(trials: Sequence[Trial], path: Path) -> None:
    """Draw each setting's agreement with the original against its speed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    points = [(1.0, 1.0, "original")] + [
        (trial.speedup, 1 - min(trial.loss, 1), f"{trial.zeros:.0%} zeros{', int8' * trial.int8}")
        for trial in sorted(trials, key=lambda trial: (trial.int8, trial.zeros))
    ]
    axes.plot([point[0] for point in points], [point[1] for point in points], "o-", color="#0072b2")
    for speedup, agreement, label in points:
        axes.annotate(label, (speedup, agreement), xytext=(5, 5), textcoords="offset points")
    if trials:
        axes.axhline(1 - trials[-1].budget, color="#e69f00", linestyle="--", label="budget")
        axes.legend(frameon=False)
    axes.set(xlabel="speed, as a multiple of the original's", ylabel="agreement (1 - loss)")
    axes.margins(0.15)
    axes.spines[["top", "right"]].set_visible(False)
    with atomic_write(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=110)
