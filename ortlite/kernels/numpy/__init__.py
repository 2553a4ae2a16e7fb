"""Plain kernels for every operator and element type: the oracle for the other families.

Private: nothing here is part of the public API.
"""
