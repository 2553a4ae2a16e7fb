import ml_dtypes
import numpy as np
import pytest

from ortlite.tools.pruning import prune_by_magnitude
from tests.support.models import assert_same, prune


@pytest.mark.parametrize("sparsity", [0, 0.3, 0.9, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_the_smallest_go_and_ties_do_not_overshoot(sparsity, dtype):
    weight = np.random.default_rng(0).choice([-3, -2, -1, 1, 2, 3], (7, 5, 3)).astype(dtype)
    assert_same(prune_by_magnitude(weight, sparsity), prune(weight, sparsity))


def test_an_edge_block_competes_by_its_mean():
    weight = np.array([[1, 1, 3], [1, -1, 3], [2, 2, 4]], np.float32)
    assert prune_by_magnitude(weight, 0.5, (2, 2)).tolist() == [[0, 0, 3], [0, 0, 3], [0, 0, 4]]


def test_a_filter_is_cut_into_blocks_of_channels_at_each_position():
    weight = np.array([[[1, 8], [7, 2]], [[1, 8], [7, 2]]], np.float32)
    assert prune_by_magnitude(weight, 0.5, (2, 1)).tolist() == [[[0, 8], [7, 0]]] * 2


def test_nan_is_kept():
    weight = np.array([[np.nan, 1], [2, 3]], np.float32)
    assert_same(prune_by_magnitude(weight, 0.5), np.array([[np.nan, 0], [0, 3]], np.float32))
