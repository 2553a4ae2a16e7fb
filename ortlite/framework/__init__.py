"""Status, errors, element types, devices, allocators and tensors.

Private: nothing here is part of the public API.
"""
