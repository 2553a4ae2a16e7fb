"""One kernel source for OpenCL and CUDA.

Private: nothing here is part of the public API.
"""
