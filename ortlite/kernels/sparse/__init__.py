"""Kernels that take a SparseTensor operand and keep it sparse.

Private: nothing here is part of the public API.
"""
