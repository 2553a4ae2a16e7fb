"""Sessions: planning, execution and explanation.

Private: nothing here is part of the public API.
"""
