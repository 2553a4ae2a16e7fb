"""Several nodes as one piece of work, in terms that any back end can lower."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ortlite.graph.ir import Constant, Node
from ortlite.plan.expression import Expression


class Work(enum.Enum):
    """What a FusedNode does with its inputs."""

    PRODUCT = enum.auto()  # `head`, a MatMul or a bare Gemm, of two; then `epilogue`
    CONVOLUTION = enum.auto()  # `head`, a Conv or ConvTranspose with no bias, of two; `epilogue`
    WINDOW = enum.auto()  # `head`, a pooling or a nearest Resize, of one; then `epilogue`
    PLANES = enum.auto()  # `expression`, which reduces each channel's plane as if it were one axis
    ELEMENTWISE = enum.auto()  # `expression`
    ATTENTION = enum.auto()  # as PRODUCT; `expression` of that; its product with the last input
    LOOKUP = enum.auto()  # the rows of a constant table at the second input's indices, as float32
    CONVERSION = enum.auto()  # the input in the result's element type
    DYNAMIC_SCALE = enum.auto()  # `head`: the scale and zero point that fit the input to uint8
    # `head`, a MatMulInteger or ConvInteger of codes, a constant weight and the codes' zero point,
    # with any Add of int32 biases that follows it in `origin`; as float32, `epilogue`. A float32
    # input stands for its Cast to the head's type.
    INTEGER_PRODUCT = enum.auto()


@dataclass(eq=False, kw_only=True)
class FusedNode(Node):
    """One result in place of the nodes in `origin`, which read its inputs and `literals`.

    Arithmetic is in float32. The weight of a product or convolution may be a 16-bit constant.

    Attributes:
        head: The node in `origin` whose operator and attributes say what the work starts with.
        epilogue: Its first operand is the head's result, and its others are the inputs that
            follow the head's own.
    """

    work: Work
    head: Node
    origin: list[Node]
    literals: dict[str, Constant] = field(default_factory=dict)
    epilogue: Expression | None = None
    expression: Expression | None = None

    @property
    def takes_epilogue(self) -> bool:
        heads = (Work.PRODUCT, Work.CONVOLUTION, Work.WINDOW, Work.INTEGER_PRODUCT)
        return self.epilogue is None and self.work in heads
