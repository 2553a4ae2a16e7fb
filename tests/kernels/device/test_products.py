"""Operands are small integers, so that every result is exact."""

import numpy as np
import pytest

from ortlite.devices.discovery import get_driver
from ortlite.framework.status import Error
from ortlite.kernels.device import products
from ortlite.kernels.device.elementwise import Epilogue, Formula
from ortlite.kernels.device.script import Script
from ortlite.kernels.device.sliced_matrix import SlicedMatrix
from ortlite.kernels.device.sparse_matrix import SparseMatrix, pad_for_warps
from ortlite.plan.expression import Expression, Term
from ortlite.sparse.everyday import to_device
from ortlite.sparse.host import as_bsr, as_csr
from tests.support.devices import fetch, small_integers
from tests.support.models import assert_same

FORMATS = {
    "sliced": lambda weight, there: SlicedMatrix.of(as_csr(weight), weight.shape, there),
    "csr": lambda weight, there: SparseMatrix.of(as_csr(weight), there),
    "padded": lambda weight, there: pad_for_warps(as_csr(weight), there),
    "bsr": lambda weight, there: SparseMatrix.of(as_bsr(weight, (6, 5)), there),
}

OPERANDS = Term("operand"), Term("operand", number=1)
PLUS = Formula(Expression((*OPERANDS, Term("Add", (0, 1))), np.zeros(0, np.float32), 0, None))


def matmul(device, a, b, addend=0):
    """`a @ b + addend`. An array in Fortran order is read on the device as a transposed view."""
    script = Script(device)

    def there(x):
        if not isinstance(x, np.ndarray):
            return x
        if x.ndim == 2 and not x.flags.c_contiguous:
            return there(x.T).matrix_transpose()
        return script.hold(to_device(x, device))

    epilogue = Epilogue(PLUS, [there(np.asarray(addend, np.float32))])
    return fetch(*script.run(products.matmul(script, there(a), there(b), epilogue)))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 1), (1, 1)),
        ((65, 17), (17, 63)),
        ((63, 33), (33, 130)),
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 3, 5), (5, 7)),
        ((3, 5), (2, 5, 7)),
        ((2, 1, 66, 5), (3, 5, 7)),
        ((700, 1, 2), (700, 2, 1)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
        ((0, 2, 3), (0, 3, 4)),
    ],
)
def test_dense_matmul(device, a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, a_shape), small_integers(rng, b_shape)
    assert_same(matmul(device, a, b), a @ b)


@pytest.mark.parametrize("format", FORMATS)
def test_sparse_matmul_on_either_side(device, format):
    rng = np.random.default_rng(1)
    weight = small_integers(rng, (270, 145), density=0.25)
    weight[[0, 7, 269]] = 0
    matrix = FORMATS[format](weight, device)
    for count in 0, 1, 4, 5, 8, 9, 37, 128, 131:
        x = small_integers(rng, (count, 145))
        assert_same(matmul(device, x, matrix), x @ weight.T)
        x = small_integers(rng, (2, 145, count))
        assert_same(matmul(device, matrix, x), weight @ x)
    vector = small_integers(rng, (145,))
    assert_same(matmul(device, vector, matrix), weight @ vector)
    assert_same(matmul(device, matrix, vector), weight @ vector)
    script = Script(device)
    assert_same(fetch(*script.run(matrix.to_dense(script))), weight)


@pytest.mark.parametrize("format", ["csr", "sliced"])
@pytest.mark.parametrize("sparse", ["", "a", "b", "ab"])
def test_every_transposition_and_addend(device, sparse, format):
    rng = np.random.default_rng(2)
    for rows, columns in (3, 11), (11, 3), (13, 9):
        a, b = small_integers(rng, (rows, 7), 0.4), small_integers(rng, (7, columns), 0.4)
        for flip_a, flip_b, c_shape in [
            (False, False, (columns,)),
            (False, True, (rows, 1)),
            (True, False, (rows, columns)),
            (True, True, ()),
            (False, False, (2, 1, columns)),
        ]:
            c = small_integers(rng, c_shape)
            left = np.asfortranarray(a) if flip_a else a
            right = np.asfortranarray(b) if flip_b else b
            left = FORMATS[format](a, device) if "a" in sparse else left
            right = FORMATS[format](b.T, device) if "b" in sparse else right
            assert_same(matmul(device, left, right, c), a @ b + c)


@pytest.mark.parametrize("format", ["csr", "padded"])
@pytest.mark.parametrize("count", [1, 8])
def test_zeros_that_are_not_stored_skip_infinities(device, format, count):
    weight = np.array([[2, 0, 1], [0, 3, 0]], np.float32)
    x = np.tile(np.array([np.inf, 1, 1], np.float32), (count, 1))
    y = matmul(device, x, FORMATS[format](weight, device))
    assert y.tolist() == [[np.inf, 3]] * count


@pytest.mark.parametrize("format", ["csr", "sliced"])
def test_a_matrix_with_no_entries(device, format):
    matrix = FORMATS[format](np.zeros((4, 8), np.float32), device)
    y = matmul(device, np.ones((9, 8), np.float32), matrix)
    assert_same(y, np.zeros((9, 4), np.float32))


@pytest.mark.parametrize("processors", [1, 6, 132])
def test_sliced_products_in_every_tiling(device, monkeypatch, processors):
    """The count of processors decides the rows for a warp, and whether the depth is split."""
    monkeypatch.setattr(get_driver(device), "processors", processors)
    monkeypatch.setattr(get_driver(device), "is_cpu", False)
    rng = np.random.default_rng(processors)
    for _ in range(25):
        rows, count = rng.choice([1, 13, 31, 33, 96, 97, 200]), rng.choice([2, 9, 127, 129, 260])
        depth = rng.choice([1, 4, 63, 64, 65, 68, 320, 449])
        weight = small_integers(rng, (rows, depth), rng.choice([0.02, 0.1, 0.3, 1]))
        x, c = small_integers(rng, (count, depth)), small_integers(rng, (rows,))
        if rng.random() < 0.5:
            x.flat[rng.integers(x.size, size=3)] = np.inf, -np.inf, np.nan
        with np.errstate(invalid="ignore"):
            expected = (x[:, None] * weight).sum(-1) + c
        matrix = FORMATS["sliced"](weight, device)
        assert_same(matmul(device, x, matrix, c), expected)
        assert_same(matmul(device, matrix, x.T.copy(), c[:, None]), expected.T)


def test_operands_that_do_not_fit_are_refused_before_any_launch(device):
    x = np.ones((2, 3), np.float32)
    sparse = SparseMatrix.of(as_csr(np.eye(4, dtype=np.float32)), device)
    for a, b, sizes in (x, x, "3 and 2"), (x, sparse, "3 and 4"), (sparse, x, "4 and 2"):
        with pytest.raises(Error, match=f"inner dimensions differ: {sizes}"):
            matmul(device, a, b)
    with pytest.raises(Error, match=r"\(2, 2\) and \(2, 3\) do not broadcast"):
        matmul(device, x, x.T, x)
