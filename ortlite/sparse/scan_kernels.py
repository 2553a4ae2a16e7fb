"""Generated code for dense to CSR. Elements are moved as bits, so one kernel serves each width."""

from __future__ import annotations

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.target import CACHE_LINE
from ortlite.codegen.values import Int

_GROUP = 64  # elements whose tests make one word
_VECTOR = 16  # every target turns this many comparisons into bits in a few instructions
_PREFETCH_BYTES = 2048

# Columns are written this many at a time, wanted or not, so that the branch is mostly predicted.
BURST = 8


@generated
def compress(code: Code, itemsize: int, significant: int) -> None:
    """Append rows to CSR arrays, until the matrix ends or the next row might not fit.

    An element is non-zero if it has any of the bits `significant`. `progress` holds the next row.
    """
    bits = np.dtype(f"u{itemsize}")
    matrix, rows, columns = code.integers(bits), code.integer(), code.integer()
    values, indices, indptr = code.integers(bits), code.integers(np.int32), code.integers()
    capacity, progress = code.integer(), code.integers()

    whole = columns & -_GROUP
    with code.repeat() as stop:
        row = progress[0]
        first = indptr[row]
        stop((row >= rows) | (first + columns + BURST > capacity))
        elements, count = matrix + row * columns, code.variable(first)
        with code.loop(0, whole, _GROUP) as column:
            found = _nonzero_bits(code, elements + column, significant)
            end = count.get() + found.count_bits()
            _list_bits(code, found, column, indices + count.get())
            count.set(end)
        with code.loop(whole, columns) as column:
            indices[count.get()] = column
            is_zero = (elements[column] & significant).equals(0)
            count.set(count.get().where(is_zero, count.get() + 1))
        with code.loop(first, count.get()) as entry:
            values[entry] = elements[indices[entry]]
        indptr[row + 1] = count.get()
        progress[0] = row + 1


def _nonzero_bits(code: Code, group: Pointer[Int], significant: int) -> Int:
    size = group.dtype.itemsize
    for offset in range(0, _GROUP * size, CACHE_LINE):
        (group + (offset + _PREFETCH_BYTES) // size).prefetch()
    found = code.constant(0)
    for start in range(0, _GROUP, _VECTOR):
        nonzero = ~((group + start).load(_VECTOR) & significant).equals(0)
        found |= nonzero.bits() << start
    return found


def _list_bits(code: Code, word: Int, base: Int, target: Pointer[Int]) -> None:
    """Write `base` plus the number of each set bit, and then up to BURST entries of rubbish."""
    rest, written = code.variable(word), code.variable(code.constant(0))
    with code.repeat() as stop:
        word = rest.get()
        for slot in range(BURST):
            (target + written.get())[slot] = base + word.lowest_bit()
            word &= word - 1
        stop(word.equals(0))
        rest.set(word)
        written.set(written.get() + BURST)


@generated
def transpose(code: Code, itemsize: int) -> None:
    """A counting sort of CSR entries by column. `new_indptr` holds `columns + 2` zeros."""
    bits = np.dtype(f"u{itemsize}")
    values, indices, indptr = code.integers(bits), code.integers(np.int32), code.integers()
    rows, columns = code.integer(), code.integer()
    new_values, new_indices = code.integers(bits), code.integers(np.int32)
    new_indptr = code.integers()

    # Counts two places on, summed, are starts one place on; filling moves each to its end.
    counts, cursors = new_indptr + 2, new_indptr + 1
    with code.loop(0, indptr[rows]) as entry:
        column = indices[entry]
        counts[column] += 1
    with code.loop(0, columns) as column:
        counts[column] += cursors[column]
    with code.loop(0, rows) as row, code.loop(indptr[row], indptr[row + 1]) as entry:
        column = indices[entry]
        place = cursors[column]
        cursors[column] = place + 1
        new_values[place], new_indices[place] = values[entry], row
        (new_values + place + CACHE_LINE // itemsize).prefetch(2)
        (new_indices + place + CACHE_LINE // 4).prefetch(2)
