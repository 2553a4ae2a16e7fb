"""LSTM and GRU with their usual activations: a step is one product and one generated kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.functions import sigmoid, tanh
from ortlite.codegen.jit import generated
from ortlite.codegen.values import Float
from ortlite.framework.arrays import Array, address_of

Vectors = Sequence[Float]


def _lstm(given: Vectors, recalled: Vectors, states: Vectors) -> Vectors:
    admit, output, forget, candidate = (a + b for a, b in zip(given, recalled, strict=True))
    memory = sigmoid(forget) * states[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(output) * tanh(memory), memory


def _gru(given: Vectors, recalled: Vectors, states: Vectors) -> Vectors:
    """With `linear_before_reset`, as PyTorch and Keras have it."""
    update, reset = (sigmoid(given[gate] + recalled[gate]) for gate in range(2))
    return [(1.0 - update) * tanh(given[2] + reset * recalled[2]) + update * states[0]]


# The next states, and how many gates and states there are.
_CELLS: dict[str, tuple[Callable[[Vectors, Vectors, Vectors], Vectors], int, int]] = {
    "LSTM": (_lstm, 4, 2),
    "GRU": (_gru, 3, 1),
}


def histories(
    op_type: str, inputs: Array, recurrence: Array, bias: Array, firsts: Sequence[Array]
) -> Array:
    """Every value of each state, [states, 1 + steps, batch, hidden], in float32.

    `inputs` is the input's share of the gates, [steps, batch, gates * hidden]. `recurrence` is
    [hidden, gates * hidden], and `bias` is added to its product.
    """
    _, gates, states = _CELLS[op_type]
    (steps, batch, width), hidden = inputs.shape, len(recurrence)
    if not width == bias.size == gates * hidden:
        raise ValueError(f"{op_type} needs {gates} gates of {hidden}, not {width} values")
    kernel = _step(op_type)
    inputs, bias = (np.ascontiguousarray(each, np.float32) for each in (inputs, bias))
    if batch > 1:  # BLAS packs it at every step, and faster from this layout
        recurrence = np.ascontiguousarray(recurrence)
    history = np.empty((states, 1 + steps, batch, hidden), np.float32)
    history[:, 0] = firsts
    product = np.empty((batch, width), np.float32)
    fixed = address_of(product), address_of(bias), batch, hidden, history[0].size
    given, state = address_of(inputs), address_of(history)
    for output in history[0, :-1]:
        output.dot(recurrence, product)
        kernel.call(given, state, *fixed)
        given, state = given + product.nbytes, state + output.nbytes
    return history


@generated
def _step(code: Code, op_type: str) -> None:
    given, history, product, bias = code.floats(), code.floats(), code.floats(), code.floats()
    batch, hidden, state_stride = code.integer(), code.integer(), code.integer()
    cell, gates, states = _CELLS[op_type]
    with code.loop(0, batch) as row:
        for offset, mask in code.vectors(hidden):
            here = row * hidden * gates + offset
            inputs, products, biases = (
                [(start + hidden * gate).load(code.lanes, mask) for gate in range(gates)]
                for start in (given + here, product + here, bias + offset)
            )
            places = [history + (state_stride * n + row * hidden + offset) for n in range(states)]
            recalled = [a + b for a, b in zip(products, biases, strict=True)]
            updated = cell(inputs, recalled, [place.load(code.lanes, mask) for place in places])
            for place, value in zip(places, updated, strict=True):
                (place + batch * hidden).store(value, mask)
