"""RNN, GRU and LSTM. Each supplies its cell; `_unroll` does directions, layouts and lengths."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from ortlite.framework.arrays import Array
from ortlite.kernels.numpy import activations as library
from ortlite.kernels.numpy.common import WORTH_COMPILING, widened
from ortlite.kernels.numpy.indexing import reversed_steps
from ortlite.kernels.numpy.linear_algebra import matmul
from ortlite.kernels.registry import kernel

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Array], Array]

_LONG = 16  # steps that repay a generated kernel, however small each is

# Each function, and the parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "relu": (library.relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (library.sigmoid, ()),
    "softsign": (library.softsign, ()),
    "softplus": (library.softplus, ()),
    "leakyrelu": (library.leaky_relu, ("alpha",)),
    "thresholdedrelu": (library.thresholded_relu, ("alpha",)),
    "elu": (library.elu, ("alpha",)),
    "hardsigmoid": (library.hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x), ("alpha", "beta")),
}


@dataclass(frozen=True)
class _Pass:
    """What a cell needs for one direction."""

    index: int
    recurrence: Array  # [hidden, gates * hidden]
    bias: Array  # of the recurrence
    activations: list[Activation]


# From the input's share of the gates and the states, to the next states. The first is the output.
Cell = Callable[[_Pass, Array, list[Array]], list[Array]]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    unused = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
        function, parameters = _ACTIVATIONS[name.lower()]
        taken = {
            parameter: unused[parameter].pop(0) for parameter in parameters if unused[parameter]
        }
        functions.append(partial(function, **taken))
    return functions


def _clipped(x: Array, clip: float | None) -> Array:
    return x if clip is None else x.clip(-clip, clip)


def _unroll(
    cell: Cell,
    gates: int,
    operands: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    activations: list[Activation],
    direction: Direction,
    layout: int,
    hidden_size: int | None,
    generated_cell: str | None = None,
) -> tuple[Array, ...]:
    """`generated_cell` names one that does what `cell` does, if there is one."""
    x, w, r, b, lengths = operands
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError("X, W and R must have rank 3")
    x = x.swapaxes(0, layout)
    steps, batch, features = x.shape
    passes, hidden = 2 if direction == "bidirectional" else 1, r.shape[2]
    if hidden_size not in (None, hidden):
        raise ValueError(f"hidden_size is {hidden_size}, but R's is {hidden}")
    b = np.zeros((passes, 2 * gates * hidden), x.dtype) if b is None else b
    lengths = np.full(batch, steps) if lengths is None else lengths
    zeros = np.zeros((passes, batch, hidden), x.dtype)
    firsts = [zeros if state is None else state.swapaxes(0, layout) for state in initial]
    for name, operand, shape in (
        ("W", w, (passes, gates * hidden, features)),
        ("R", r, (passes, gates * hidden, hidden)),
        ("B", b, (passes, 2 * gates * hidden)),
        ("sequence_lens", lengths, (batch,)),
        *(("an initial state, direction first,", first, zeros.shape) for first in firsts),
    ):
        if operand.shape != shape:
            raise ValueError(f"{name} must have shape {shape}")

    backward = (reversed_steps(lengths, steps), np.arange(batch))
    longest, each = lengths.max(initial=0), len(activations) // passes
    y = np.zeros((steps, passes, batch, hidden), x.dtype)
    lasts = np.empty((len(firsts), *zeros.shape), x.dtype)
    for index in range(passes):
        reverses = direction == "reverse" or index == 1
        input_bias, bias = b[index].reshape(2, gates * hidden)
        this = _Pass(index, r[index].T, bias, activations[index * each : (index + 1) * each])
        inputs = matmul((x[backward] if reverses else x)[:longest], w[index].T)
        inputs += input_bias
        states = [first[index] for first in firsts]
        # A sequence that has ended runs on over its padding, and those steps are then dropped.
        history = _histories(cell, generated_cell, this, inputs, states)
        y[:longest, index] = history[0, 1:]
        y[:, index][np.arange(steps)[:, None] >= lengths] = 0
        if reverses:
            y[:, index] = y[:, index][backward]
        lasts[:, index] = history[:, lengths, np.arange(batch)]
    lasts[:, :, lengths == 0] = 0  # as in ONNX Runtime; the standard is silent
    return y.transpose(2, 0, 1, 3) if layout else y, *lasts.swapaxes(1, 1 + layout)


def _histories(
    cell: Cell, generated_cell: str | None, this: _Pass, inputs: Array, states: list[Array]
) -> Array:
    """Every value of each state: [states, 1 + steps, batch, hidden]."""
    is_large = len(inputs) >= _LONG or inputs.size >= WORTH_COMPILING
    if generated_cell and is_large and inputs.dtype == np.float32:
        from ortlite.codegen.jit import ExecutionForbiddenError
        from ortlite.kernels.cpu.elementwise.cells import histories

        with contextlib.suppress(ExecutionForbiddenError):
            return histories(generated_cell, inputs, this.recurrence, this.bias, states)
    history = np.empty((len(states), 1 + len(inputs), *states[0].shape), inputs.dtype)
    history[:, 0] = states
    for step, given in enumerate(inputs, 1):
        history[:, step] = states = cell(this, given, states)
    return history


def _are_usual(names: Sequence[str], defaults: list[str]) -> bool:
    return all(a.lower() == b.lower() for a, b in zip(names, itertools.cycle(defaults)))


def _names(given: Sequence[str], defaults: list[str], direction: Direction) -> Sequence[str]:
    defaults = defaults * (2 if direction == "bidirectional" else 1)
    if 0 < len(given) < len(defaults):
        raise ValueError(f"{len(given)} activations are given, but {len(defaults)} are needed")
    return given[: len(defaults)] or defaults


@kernel("RNN", since=7)
@widened
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Array, ...]:
    def cell(this: _Pass, inputs: Array, states: list[Array]) -> list[Array]:
        (f,) = this.activations
        return [f(_clipped(inputs + states[0] @ this.recurrence + this.bias, clip))]

    names = _names(activations, ["Tanh"], direction)
    functions = _activations(names, activation_alpha, activation_beta)
    operands = (x, w, r, b, lengths)
    return _unroll(cell, 1, operands, [initial_h], functions, direction, layout, hidden_size)


@kernel("GRU", since=7)
@widened
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    def cell(this: _Pass, inputs: Array, states: list[Array]) -> list[Array]:
        (f, g), (h,) = this.activations, states
        size = h.shape[1]
        gating, rest = slice(2 * size), slice(2 * size, None)
        gates = inputs[:, gating] + h @ this.recurrence[:, gating] + this.bias[gating]
        gates = f(_clipped(gates, clip))
        update, reset = gates[:, :size], gates[:, size:]
        if linear_before_reset:
            recalled = reset * (h @ this.recurrence[:, rest] + this.bias[rest])
        else:
            recalled = (reset * h) @ this.recurrence[:, rest] + this.bias[rest]
        return [(1 - update) * g(_clipped(inputs[:, rest] + recalled, clip)) + update * h]

    defaults = ["Sigmoid", "Tanh"]
    names = _names(activations, defaults, direction)
    is_usual = _are_usual(names, defaults) and clip is None and linear_before_reset
    functions = _activations(names, activation_alpha, activation_beta)
    operands = (x, w, r, b, lengths)
    generated = "GRU" if is_usual else None
    return _unroll(
        cell, 3, operands, [initial_h], functions, direction, layout, hidden_size, generated
    )


@kernel("LSTM", since=7)
@widened
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    input_forget: int = 0,
) -> tuple[Array, ...]:
    def cell(this: _Pass, inputs: Array, states: list[Array]) -> list[Array]:
        (f, g, squash), (h, c) = this.activations, states
        batch, size = h.shape
        # The gates are input, output, forget and cell, in that order.
        gates = (inputs + h @ this.recurrence + this.bias).reshape(batch, 4, size).swapaxes(0, 1)
        peeps = None if peepholes is None else peepholes[this.index].reshape(3, 1, size)
        if peeps is not None:
            gates[0:3:2] += peeps[0:3:2] * c
        admit, forget = f(_clipped(gates[0:3:2], clip))
        c = (1 - admit if input_forget else forget) * c + admit * g(_clipped(gates[3], clip))
        output = gates[1] if peeps is None else gates[1] + peeps[1] * c
        return [f(_clipped(output, clip)) * squash(c), c]

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    names = _names(activations, defaults, direction)
    is_plain = clip is None and peepholes is None and not input_forget
    functions = _activations(names, activation_alpha, activation_beta)
    operands, initial = (x, w, r, b, lengths), [initial_h, initial_c]
    generated = "LSTM" if is_plain and _are_usual(names, defaults) else None
    return _unroll(cell, 4, operands, initial, functions, direction, layout, hidden_size, generated)
