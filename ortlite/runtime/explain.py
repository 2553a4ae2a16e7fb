"""What `explain()` returns: how each step runs, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["sparse", "dense", "numpy", "reference"]

_MAX_NAME_WIDTH = 48


@dataclass(frozen=True)
class ExplainRow:
    """One step of a session.

    Attributes:
        name: The node's name; for fused nodes, the main one's.
        op_type: The node's operator.
        kind: "sparse" skips zeros, "dense" is a generated or device kernel that does not,
            "numpy" is ortlite's NumPy kernel, and "reference" is onnx's slow evaluator.
        device: Where it runs, such as "cpu" or "opencl:0".
        weights: The names of the weights that it uses.
        density: The share of its main weight that is not zero, or None without one.
        weight_bytes: The memory that its weights take, as they are stored.
        reason: Why it runs this way.
    """

    name: str
    op_type: str
    kind: Kind
    device: str = "cpu"
    weights: tuple[str, ...] = ()
    density: float | None = None
    weight_bytes: int = 0
    reason: str = ""


class Explanation(tuple[ExplainRow, ...]):
    """The rows of a session's steps, in running order. Prints as a table."""

    __slots__ = ()

    def __repr__(self) -> str:
        header = ["name", "op_type", "kind", "device", "weights", "density", "bytes", "reason"]
        table = [header, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        lines = [
            "  ".join(
                cell.rjust(width) if title in ("density", "bytes") else cell.ljust(width)
                for title, cell, width in zip(header, cells, widths, strict=True)
            ).rstrip()
            for cells in table
        ]
        return "\n".join([*lines, self._summary()])

    def _summary(self) -> str:
        counts = Counter(row.kind for row in self)
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        steps = "1 step" if len(self) == 1 else f"{len(self)} steps"
        return f"{steps}: {kinds}" if kinds else steps


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal cannot act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cells(row: ExplainRow) -> list[str]:
    others = f" +{len(row.weights) - 1}" if len(row.weights) > 1 else ""
    return [
        _short(row.name),
        _short(row.op_type),
        row.kind,
        row.device,
        _short(row.weights[0]) + others if row.weights else "",
        "" if row.density is None else f"{row.density:.1%}",
        f"{row.weight_bytes:,}" if row.weights else "",
        printable(row.reason),
    ]


def _short(name: str) -> str:
    # Exporters put the distinctive part of a name last.
    text = printable(name)
    return text if len(text) <= _MAX_NAME_WIDTH else "..." + text[3 - _MAX_NAME_WIDTH :]
