"""The kernel registry and the kernel families.

Private: nothing here is part of the public API.
"""
