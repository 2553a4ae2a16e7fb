"""Matrix Market text, checked line by line before scipy reads it.

scipy's reader takes "4,5" for 4 and ignores the rest of a line. It crashes on a NUL, on an
unfinished last line, and on some sizes. It does not count a symmetric array's values.
"""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.framework.sparse_tensor import SparseTensor


class _Field(NamedTuple):
    name: str
    kind: str
    pattern: str


def _integer(name: str) -> _Field:
    return _Field(name, "an integer", r"[-+]?\d++")


def _real(name: str) -> _Field:
    pattern = r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|inf(?:inity)?|nan)"
    return _Field(name, "a number such as -1.5e3", pattern)


_SIZES = {
    "coordinate": [_integer("rows"), _integer("columns"), _integer("entries")],
    "array": [_integer("rows"), _integer("columns")],
}
_PLACES = {"coordinate": [_integer("row"), _integer("column")], "array": []}
_VALUES = {
    "real": [_real("value")],
    "double": [_real("value")],
    "integer": [_integer("value")],
    "unsigned-integer": [_integer("value")],
    "complex": [_real("real part"), _real("imaginary part")],
    "pattern": [],
}
_FILLED_LINE = re.compile(r"^[ \t]*+(?=[^\n])", re.MULTILINE)
_BANNER = re.compile(
    rf"\s*+%%matrixmarket[ \t]+matrix[ \t]+({'|'.join(_SIZES)})[ \t]+({'|'.join(_VALUES)})"
    r"[ \t]+(general|symmetric|skew-symmetric|hermitian)[ \t]*\n",
    re.IGNORECASE | re.ASCII,
)


def read_matrix_market(path: Path) -> Array | SparseTensor:
    """Raises ValueError for a malformed file."""
    import scipy.io

    text = path.read_text("utf-8-sig", "replace") + "\n"
    if not (banner := _BANNER.match(text)):
        first = text.lstrip().partition("\n")[0]
        raise ValueError(
            f"it starts with {first[:80]!r}, but needs a line such as "
            "'%%MatrixMarket matrix coordinate real general'"
        )
    layout, values, symmetry = (word.lower() for word in banner.groups())
    if layout == "array" and values == "pattern":
        raise ValueError("its first line says both array and pattern, but an array needs values")
    # Comments go and their lines stay, so that every message has the file's own line numbers.
    text = re.sub(r"%.*", "", text)
    if not (sizes := re.search(r"[^ \t\n].*\n", text)):
        raise ValueError("it has no line with the matrix's size")
    _check_lines(text, 0, sizes.end(), _SIZES[layout])
    _check_lines(text, sizes.end(), len(text), _PLACES[layout] + _VALUES[values])

    rows, columns, *entries = map(int, sizes[0].split())
    if min(rows, columns, *entries) < 0:
        raise ValueError(f"its size is {sizes[0].strip()[:60]!r}, but no count can be negative")
    if symmetry != "general" and rows != columns:
        raise ValueError(f"it is {symmetry}, but {rows} by {columns} is not square")
    promised = entries[0] if entries else _array_entries(rows, columns, symmetry)
    if (found := len(_FILLED_LINE.findall(text, sizes.end()))) != promised:
        raise ValueError(f"its size calls for {promised} lines of entries, but it has {found}")
    if layout == "array" and rows == 0:
        return np.zeros((0, columns))
    comments = "%\n" * (text.count("\n", 0, sizes.start()) - 1)
    head = f"%%MatrixMarket matrix {layout} {values} {symmetry}\n{comments}"
    body = text[sizes.start() :].replace("+", "")  # scipy refuses a sign that says nothing
    matrix = scipy.io.mmread(io.BytesIO((head + body).encode()))
    if isinstance(matrix, np.ndarray):
        return matrix
    if symmetry != "general":
        _check_one_triangle(matrix.row, matrix.col, promised, symmetry)
    if symmetry == "skew-symmetric":
        _check_empty_diagonal(matrix.row[(matrix.row == matrix.col) & (matrix.data != 0)])
    return SparseTensor.from_scipy(matrix)


def _array_entries(rows: int, columns: int, symmetry: str) -> int:
    if symmetry == "general":
        return rows * columns
    return rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2


def _check_lines(text: str, start: int, end: int, fields: list[_Field]) -> None:
    flags = re.ASCII | re.IGNORECASE | re.MULTILINE
    entry = r"[ \t]++".join(field.pattern for field in fields)
    if not (
        bad := re.compile(rf"^(?![ \t]*+(?:{entry}[ \t]*+)?$).+", flags).search(text, start, end)
    ):
        return
    line, words = text.count("\n", 0, bad.start()) + 1, re.findall(r"[^ \t]+", bad[0])
    for word, field in zip(words, fields, strict=False):
        if not re.fullmatch(field.pattern, word, flags):
            raise ValueError(f"line {line} has {word[:40]!r}, which is not {field.kind}")
    raise ValueError(
        f"line {line} is {bad[0].strip()[:60]!r}, but must hold "
        f"exactly: {', '.join(field.name for field in fields)}"
    )


def _check_one_triangle(rows: Array, columns: Array, count: int, symmetry: str) -> None:
    """scipy appends each entry's mirror image, which would double one that is listed too."""
    places = np.stack([rows, columns], axis=1)
    listed, mirrored = np.unique(places[:count], axis=0), np.unique(places[count:], axis=0)
    both, counts = np.unique(np.concatenate([listed, mirrored]), axis=0, return_counts=True)
    if (counts > 1).any():
        row, column = (both[counts.argmax()] + 1).tolist()
        raise ValueError(
            f"it is {symmetry}, but lists both {row} {column} and {column} {row}; "
            "keep one triangle, or call it general"
        )


def _check_empty_diagonal(filled: Array) -> None:
    if filled.size:
        place = filled[0] + 1
        raise ValueError(f"it is skew-symmetric, but {place} {place} on its diagonal is not 0")
