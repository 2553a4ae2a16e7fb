import numpy as np
import pytest
import scipy.sparse

from ortlite import SparseTensor
from ortlite.codegen.team import Team
from ortlite.framework.sparse_tensor import from_parts
from ortlite.framework.tensor import wrap
from ortlite.kernels.cpu.products import csr
from tests.support.devices import small_integers
from tests.support.guards import guarded, target  # noqa: F401
from tests.support.models import assert_same


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(
    ("side", "index_type", "cached_bytes"), [("end", np.int32, 0), ("start", np.int64, 1 << 30)]
)
def test_every_width_stays_inside_its_buffers(monkeypatch, side, index_type, cached_bytes):
    monkeypatch.setattr(csr, "CACHED_BYTES", cached_bytes)
    monkeypatch.setattr(
        csr, "aligned_empty", lambda *like: guarded(np.full(like[0], np.nan, like[1]), side)
    )
    rng = np.random.default_rng(3)
    for width in (1, 2, 15, 16, 17, 64, 129, 257):
        rows, depth = rng.integers(1, 40, 2)
        a = small_integers(rng, (rows, depth), rng.choice([0.0, 0.1, 0.5, 1.0]))
        a[rng.random(rows) < 0.2] = 0
        b = small_integers(rng, (depth, width))
        source = scipy.sparse.csr_array(a)
        parts = source.data, source.indices.astype(index_type), source.indptr.astype(index_type)
        matrix = from_parts("csr", a.shape, *(wrap(guarded(part, side)) for part in parts))
        assert_same(csr.csr_times_dense(matrix, guarded(b, side))[0], a @ b)


def test_threads_cover_uneven_rows(monkeypatch):
    monkeypatch.setattr(csr, "TASK_WORK", 1)
    rng = np.random.default_rng(4)
    a, b = small_integers(rng, (200, 300), 0.02), small_integers(rng, (300, 150))
    a[:7], a[50], a[-9:] = 0, 1, 0
    with Team(3).activate():
        result, suspect = csr.csr_times_dense(SparseTensor.from_scipy(scipy.sparse.csr_array(a)), b)
    assert_same(result, a @ b)
    assert not suspect


def test_strided_and_unaligned_operands():
    rng = np.random.default_rng(5)
    a, b = small_integers(rng, (9, 11), 0.4), small_integers(rng, (11, 21))
    matrix = SparseTensor.from_scipy(scipy.sparse.csr_array(a))
    unaligned = np.frombuffer(b"\0" + b.tobytes(), np.float32, offset=1).reshape(b.shape)
    assert_same(csr.csr_times_dense(matrix, unaligned)[0], a @ b)
    assert_same(csr.csr_times_dense(matrix, b[::-1, ::2])[0], a @ b[::-1, ::2])
    with pytest.raises(ValueError, match="cannot multiply"):
        csr.csr_times_dense(matrix, b[:10])
