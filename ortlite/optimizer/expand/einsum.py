"""An Einsum of two operands as a MatMul between transposes and reshapes."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from ortlite.graph.facts import require
from ortlite.optimizer.expand.spelling import Speller

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_EQUATION = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")
_UNNAMED = "9876543210"  # labels for the axes under an ellipsis, which line up at its end


def einsum(emit: Speller, *operands: str, equation: str) -> str:
    """Diagonals, sums over one operand alone and products with no sum are left to NumPy."""
    require(len(operands) == 2)
    emit.require_float32(*operands)
    *terms, result = _labels(equation, [len(emit.shape(name)) for name in operands])
    step = -1 if operands[0] in emit.graph.constants else 1  # A weight goes on the right.
    (a, b), (a_labels, b_labels) = operands[::step], terms[::step]
    batch = [label for label in a_labels if label in b_labels and label in result]
    summed = [label for label in a_labels if label in b_labels and label not in result]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]
    kept = batch + rows + columns
    require(summed and sorted(kept) == sorted(result))
    for label in summed:  # Einsum would broadcast these, and MatMul does not.
        sizes = {emit.shape(a)[a_labels.index(label)], emit.shape(b)[b_labels.index(label)]}
        require(len(sizes) == 1 or (len(summed) == 1 and 1 not in sizes))

    row_groups = [[label] for label in rows] if rows and not batch else [rows]
    batch_groups = [[label] for label in batch]
    product = emit(
        "MatMul",
        _grouped(emit, a, a_labels, [*batch_groups, *row_groups, summed]),
        _grouped(emit, b, b_labels, [*batch_groups, summed, columns]),
    )
    row_sizes = [emit.size(a, a_labels.index(label)) for label in rows]
    column_sizes = [emit.size(b, b_labels.index(label)) for label in columns]
    if not kept:
        return emit("Squeeze", product)
    if any(len(group) != 1 for group in [*row_groups, columns]):
        product = emit.reshape(product, *[0] * len(batch), *row_sizes, *column_sizes)
    return _transposed(emit, product, kept, result)


def _labels(equation: str, ranks: Sequence[int]) -> list[str]:
    """One label for each axis of the two operands and of the result."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    require(match)
    assert match is not None
    *terms, result = match.groups()
    if result is None:
        letters = "".join(terms).replace(".", "")
        result = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    require("..." in result or not any(counts))
    labels = [
        term.replace("...", _UNNAMED[len(_UNNAMED) - count :])
        for term, count in zip([*terms, result], [*counts, max(counts)], strict=True)
    ]
    require([len(each) for each in labels[:2]] == ranks)
    require(all(len(set(each)) == len(each) for each in labels))
    return labels


def _grouped(emit: Speller, x: str, labels: str, groups: list[list[str]]) -> str:
    """One axis for each group of labels."""
    ordered = _transposed(emit, x, labels, [label for group in groups for label in group])
    if all(len(group) == 1 for group in groups):
        return ordered
    sizes = [[emit.size(x, labels.index(label)) for label in group] for group in groups]
    multiply = functools.partial(emit, "Mul")
    return emit.reshape(ordered, *(functools.reduce(multiply, s) if s else 1 for s in sizes))


def _transposed(emit: Speller, x: str, labels: Sequence[str], wanted: Sequence[str]) -> str:
    order = [labels.index(label) for label in wanted]
    return x if order == sorted(order) else emit("Transpose", x, perm=order)
