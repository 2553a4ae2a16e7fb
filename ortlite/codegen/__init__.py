"""The vector builder, the JIT compiler and the thread team.

Private: nothing here is part of the public API.
"""
