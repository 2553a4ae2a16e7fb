"""Kernels that compute an expression over a tile."""
