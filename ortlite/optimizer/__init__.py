"""Graph-to-graph passes.

Private: nothing here is part of the public API.
"""
