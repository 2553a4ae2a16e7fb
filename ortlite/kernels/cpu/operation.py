"""What a generated kernel looks like from the graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from ortlite.graph.fused import FusedNode
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.plan.views import UnbindableError, View

# One for each input, counted from the end. None: the input is needed whole.
InputAxes: TypeAlias = Sequence[int | None]


class Pattern(NamedTuple):
    """Operations of one `form` bind alike, apart from the `addresses` that they give slots."""

    form: Hashable
    addresses: Sequence[int] = ()

    def including(self, part: Pattern) -> Pattern:
        return Pattern((self.form, part.form), [*self.addresses, *part.addresses])


class Operation(ABC):
    """Work with one result, for any shapes and strides."""

    reason = "generated vector kernel"  # for explain()

    @abstractmethod
    def bind(self, binder: Binder, inputs: Sequence[View], *, leaves: bool) -> View:
        """Add the stages, and return the result in whatever layout is quickest.

        A result that `leaves` the region is copied unless it is contiguous. Shapes that do not fit
        raise UnbindableError. No input is empty, and none may be written.
        """

    def input_axes(self, ranks: Sequence[int], axis: int) -> InputAxes:
        """Where to cut inputs of these ranks, to get a piece of the result along `axis` (< 0).

        An input may lack the axis, or broadcast along it. Raises UnbindableError if positions
        along `axis` depend on each other.
        """
        raise UnbindableError("the operation cannot be cut into pieces")

    def input_type(self, position: int) -> npt.DTypeLike:
        return np.float32

    def pattern(self) -> Pattern | None:
        """Lets a model's later layers reuse the first one's stages. None: bind each afresh."""
        return None

    def weight_pattern(self, inputs: Sequence[View]) -> Pattern:
        """The rest of the pattern: the packings that these inputs would meet."""
        return Pattern(None)

    def weights(self) -> dict[str, PackedWeight]:
        """The packed weights, by their names in the model."""
        return {}

    def unpacked(self) -> dict[str, Constant]:
        """Those weights as the model's nodes take them."""
        return {}


@dataclass(eq=False, kw_only=True)
class KernelNode(FusedNode):
    """A fused node with its operation. The nodes in `origin` remain as its NumPy twin.

    Its inputs no longer list the weights that the operation has packed.
    """

    operation: Operation
