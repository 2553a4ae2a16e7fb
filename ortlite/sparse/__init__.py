"""Conversions between dense tensors and the sparse formats, from any device to any device."""

from ortlite.sparse.conversions import (
    dense_tensor_to_sparse_bsr,
    dense_tensor_to_sparse_coo,
    dense_tensor_to_sparse_csr,
    sparse_bsr_to_dense_tensor,
    sparse_coo_to_dense_tensor,
    sparse_csr_to_dense_tensor,
    sparse_tensor_to_sparse_bsr,
    sparse_tensor_to_sparse_coo,
    sparse_tensor_to_sparse_csr,
)
from ortlite.sparse.padding import pad_rows

__all__ = [
    "dense_tensor_to_sparse_bsr",
    "dense_tensor_to_sparse_coo",
    "dense_tensor_to_sparse_csr",
    "pad_rows",
    "sparse_bsr_to_dense_tensor",
    "sparse_coo_to_dense_tensor",
    "sparse_csr_to_dense_tensor",
    "sparse_tensor_to_sparse_bsr",
    "sparse_tensor_to_sparse_coo",
    "sparse_tensor_to_sparse_csr",
]
