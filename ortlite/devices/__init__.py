"""Thin OpenCL and CUDA drivers.

Private: nothing here is part of the public API.
"""
