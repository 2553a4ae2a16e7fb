"""Change how a model file stores its weights."""

from ortlite.tools.attachment import attach
from ortlite.tools.conversion import WeightChange, densify, sparsify

__all__ = ["WeightChange", "attach", "densify", "sparsify"]
