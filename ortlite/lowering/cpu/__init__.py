"""Regions of generated kernels, bound to scripts."""
