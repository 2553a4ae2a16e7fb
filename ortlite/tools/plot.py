"""A picture of a model's sparsity."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.rounding import divide_up
from ortlite.framework.status import Error, StatusCode, invalid_argument
from ortlite.graph.ir import Constant
from ortlite.runtime.explain import printable
from ortlite.sparse.host import linear_entries
from ortlite.tools.atomic import atomic_write, check_destination
from ortlite.tools.inspection import WeightReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

_FORMATS = (".png", ".svg", ".pdf")
_COLORS = {"sparse": "#0072b2", "dense": "#e69f00"}
_OTHER_COLOR = "#999999"
_PATTERNS = 12
_PATTERNS_IN_A_ROW = 6
_CELLS = 96  # along a pattern's side


def check_plot(path: Path) -> None:
    """Refuse, before any long work, a plot that could not be drawn."""
    if check_destination(path).suffix.lower() not in _FORMATS:
        raise invalid_argument(f"cannot draw {path}: its name must end in {', '.join(_FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        message = f"cannot draw {path} without matplotlib; run pip install matplotlib"
        raise Error(StatusCode.FAIL, message) from None


def plot_weights(weights: Sequence[WeightReport], title: str, path: Path) -> None:
    """Draw the share of zeros in every weight, and where the non-zeros of some of them lie."""
    import matplotlib
    from matplotlib.figure import Figure

    if not weights:
        raise invalid_argument(f"cannot draw {path}: the model has no weights")
    count = min(len(weights), _PATTERNS)
    shown = np.linspace(0, len(weights) - 1, count).round().astype(int).tolist()
    rows = divide_up(count, _PATTERNS_IN_A_ROW)
    # A name is text, also with $ in it or with letters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(12, 3.6 + 2.2 * rows), layout="constrained")
        grid = figure.add_gridspec(2, 1, height_ratios=[3.2, 0.4 + 2.2 * rows])
        top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        _draw_bars(top.subplots(), weights, printable(title))
        _draw_patterns(bottom, {index + 1: weights[index] for index in shown}, rows)
        with atomic_write(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=110)


def _draw_bars(axes: Axes, weights: Sequence[WeightReport], title: str) -> None:
    numbers = np.arange(1, len(weights) + 1)
    zeros = np.array([100 * weight.zeros for weight in weights])
    kernels = np.array([weight.kernel for weight in weights])
    for kernel in dict.fromkeys(kernels.tolist()):
        chosen, color = kernels == kernel, _COLORS.get(kernel, _OTHER_COLOR)
        # The outline keeps a weight without zeros visible.
        bars = axes.bar(numbers[chosen], zeros[chosen], color=color, edgecolor=color, label=kernel)
        for bar in bars:
            bar.set(clip_on=False, zorder=3, linewidth=2 if bar.get_height() < 1 else 0)
    axes.set(title=title, xlabel="weight, in running order", ylabel="zeros (%)", ylim=(0, 100))
    axes.set_xlim(0.4, len(weights) + 0.6)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="kernel", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _draw_patterns(figure: SubFigure, weights: dict[int, WeightReport], rows: int) -> None:
    figure.suptitle("Where the non-zeros are: white is empty, black is the weight's densest part")
    columns = min(len(weights), _PATTERNS_IN_A_ROW)
    for place, (number, weight) in enumerate(weights.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[], box_aspect=1)
        axes.imshow(pattern(weight.value), "gray_r", aspect="auto", interpolation="nearest", vmin=0)
        name = printable(weight.name)
        shape = "×".join(map(str, weight.value.shape))
        label = f"{number}. {name if len(name) <= 24 else '…' + name[-23:]}"
        axes.set_title(f"{label}\n{shape}, {weight.zeros:.0%} zeros", fontsize=8)


def pattern(value: Constant) -> Array:
    """The density of each cell of a grid over the first axis and the others, flattened."""
    height = value.shape[0] if value.ndim > 1 else 1
    width = value.size // height
    steps = [divide_up(size, _CELLS) for size in (height, width)]
    heights, widths = (
        np.diff(np.arange(0, size, step), append=size).astype(float)
        for size, step in zip((height, width), steps, strict=True)
    )
    rows, columns = np.divmod(linear_entries(value)[0], width)
    cells = rows // steps[0] * len(widths) + columns // steps[1]
    counts = np.bincount(cells, minlength=len(heights) * len(widths))
    return np.asarray(counts.reshape(len(heights), len(widths)) / np.outer(heights, widths))
