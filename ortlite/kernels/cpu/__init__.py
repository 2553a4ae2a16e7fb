"""Generated vector kernels and their weight packing.

Private: nothing here is part of the public API.
"""
