"""Transposed convolution, by phase.

Outputs whose positions agree modulo the stride use the same few taps, so together they are an
ordinary convolution with stride 1. One product computes all phases as extra channels, and a second
stage weaves them together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortlite.codegen.builder import Code
from ortlite.codegen.jit import generated
from ortlite.codegen.memory import Pointer
from ortlite.codegen.script import Call, Stage
from ortlite.codegen.values import Float, Int
from ortlite.framework.arrays import Array, Shape
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.binder import Binder
from ortlite.kernels.cpu.elementwise.operation import Epilogue
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.packing import PackedWeight
from ortlite.kernels.cpu.spatial.convolution import Lowering
from ortlite.kernels.cpu.spatial.operation import AddStages, SpatialOperation
from ortlite.kernels.cpu.spatial.patches import multiply_patches, pack_groups
from ortlite.kernels.cpu.spatial.planes import MAX_TAPS, Reach
from ortlite.kernels.cpu.spatial.taps import planes_for
from ortlite.kernels.cpu.tiling import Tiling
from ortlite.kernels.onnx_convolution import Ints
from ortlite.kernels.windows import Axis
from ortlite.plan.pending import derive
from ortlite.plan.sizes import larger
from ortlite.plan.views import View, contiguous_strides
from ortlite.sparse.host import from_unsorted, linear_entries

_WOVEN_ELEMENTS = 8192  # in one task
_VECTOR_STRIDES = (1, 2, 4, 8, 16)
_MAX_GROWTH = 8  # of the weight, which gets a zero for each tap that a phase does not use


class Phases(NamedTuple):
    """Along one axis: tap `t` takes input `i` to output `(i + shift) * stride + phase`."""

    stride: int
    shifts: list[int]  # each once
    shift_of_tap: Array  # as a place in `shifts`
    phase_of_tap: Array


def phases_of(filter: Shape, strides: Ints, dilations: Ints) -> list[Phases] | None:
    """None for bad attributes, and where most phases would be empty."""
    strides, dilations = (given or [1] * len(filter) for given in (strides, dilations))
    if {len(strides), len(dilations)} != {len(filter)}:
        return None
    if not all(1 <= step <= MAX_TAPS for step in (*strides, *dilations)):
        return None
    axes = []
    for taps, stride, dilation in zip(filter, strides, dilations, strict=True):
        shifts, phases = np.divmod(np.arange(taps) * dilation, stride)
        distinct, places = np.unique(shifts, return_inverse=True)
        axes.append(Phases(stride, distinct.tolist(), places, phases))
    slots = math.prod(axis.stride * len(axis.shifts) for axis in axes)
    return axes if slots <= _MAX_GROWTH * math.prod(filter) else None


class TransposedConvolution(SpatialOperation):
    """`weight` is the forward convolution's, KCYX: its K counts this operation's input channels.

    It must be finite, since the phases pad their input with zeros that the operator does not have.
    """

    def __init__(
        self,
        name: str,
        weight: Constant,
        groups: int,
        phases: Sequence[Phases],
        lower: Lowering,
        *,
        sparse: bool = True,
        zeros: Zeros = Zeros.PRUNED,
    ) -> None:
        self._name, self._original, self._phases, self._lower = name, weight, phases, lower
        matrix = _by_phase(weight, groups, phases)
        if zeros is Zeros.PRUNED and matrix.size > weight.size:  # taps that a phase does not use
            zeros = Zeros.MIXED
        self._weight = pack_groups(matrix, groups, sparse=sparse, zeros=zeros)
        self._weight.density *= math.prod(matrix.shape) / math.prod(weight.shape)
        self.reason = f"by phase; {self._weight.reason}"

    def weights(self) -> dict[str, PackedWeight]:
        return {self._name: self._weight}

    def unpacked(self) -> dict[str, Constant]:
        return {self._name: self._original}

    def plan(self, x: Shape) -> tuple[Shape, AddStages]:
        counts = self._lower(x, self._original.shape)

        def add_stages(binder: Binder, x: View, epilogue: Epilogue, result: View) -> None:
            reaches = list(map(_reach, counts.axes, self._phases))
            planes = planes_for(reaches)
            sums = binder.allocate((x.shape[0], self._weight.rows, planes.positions), lane_axes=1)
            multiply_patches(binder, self._weight, counts.groups, planes, x, Epilogue(), sums)
            _add_weave(binder, counts.axes, reaches, sums, epilogue, result)

        return counts.input_shape, add_stages


def _by_phase(weight: Constant, groups: int, axes: Sequence[Phases]) -> Constant:
    """The matrix from (input channel of a group, *shifts) to (output channel, *phases)."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    rows = (groups, outputs, *(axis.stride for axis in axes))
    columns = (inputs, *(len(axis.shifts) for axis in axes))
    shape = (math.prod(rows), math.prod(columns))

    def places(coordinates: Sequence[Array]) -> Array:
        source, result, *taps = coordinates
        phases = (axis.phase_of_tap[tap] for axis, tap in zip(axes, taps, strict=True))
        shifts = (axis.shift_of_tap[tap] for axis, tap in zip(axes, taps, strict=True))
        position = (source // inputs, result, *phases, source % inputs, *shifts)
        return np.asarray(np.ravel_multi_index(position, rows + columns))

    if isinstance(weight, np.ndarray):
        matrix = np.zeros(shape, weight.dtype)
        matrix.reshape(-1)[places(np.indices(weight.shape, sparse=True))] = weight
        return matrix
    positions, values = linear_entries(weight)
    moved = places(np.unravel_index(positions, weight.shape))
    return from_unsorted(moved, values, shape)


def _reach(axis: Axis, phases: Phases) -> Reach:
    """Each phase's windows, over just the stretch that the padding does not crop."""
    first, last = (at // axis.stride for at in (axis.pad_start, axis.pad_start + axis.input - 1))
    return Reach(axis.output, last - first + 1, 1, tuple(first - each for each in phases.shifts))


def _add_weave(
    binder: Binder,
    axes: Sequence[Axis],
    reaches: Sequence[Reach],
    sums: View,
    epilogue: Epilogue,
    result: View,
) -> None:
    *outer, last = axes
    steps = contiguous_strides(tuple(reach.output for reach in reaches))
    phase_steps = [
        step * sums.strides[1] for step in contiguous_strides(tuple(a.stride for a in axes))
    ]
    lines = derive(_line_starts, outer, phase_steps[:-1], steps[:-1])

    _, channels, positions = result.shape
    by_channel = binder.reshape(
        sums, (sums.shape[0], channels, sums.shape[1] // channels, sums.shape[2])
    )
    tiling = Tiling(result.shape, larger(_WOVEN_ELEMENTS // positions, 1), positions)
    source, woven = tiling.tile(by_channel.transpose([0, 1, 3])), tiling.tile(result)
    arguments = [
        *source[:2],
        *woven[:2],
        tiling.rows,
        binder.table(lines),
        math.prod(axis.input for axis in outer),
    ]
    arguments += [sums.strides[1], last.stride, last.pad_start % last.stride, last.input]
    kernel = _weave(last.stride if last.stride in _VECTOR_STRIDES else None)
    calls = [Call(kernel, arguments), *epilogue.calls(binder, tiling, woven, woven)]
    binder.stages.append(Stage(tiling.grid, calls))


def _line_starts(outer: Sequence[Axis], phase_steps: Sequence[int], steps: Shape) -> Array:
    """Where each line of the result finds its first phase."""
    lines = np.zeros((), np.int64)
    for axis, phase_step, step in zip(outer, phase_steps, steps, strict=True):
        at, phase = np.divmod(np.arange(axis.input) + axis.pad_start % axis.stride, axis.stride)
        lines = np.add.outer(lines, phase * phase_step + at * step)
    return np.ascontiguousarray(lines)


@generated
def _weave(code: Code, known_stride: int | None) -> None:
    """Element `i` of a line is element `(i + crop) // stride` of phase `(i + crop) % stride`."""
    source, source_channel = code.floats(), code.integer()
    result, result_channel = code.floats(), code.integer()
    channels, lines, line_count = code.integer(), code.integers(), code.integer()
    phase_step, stride, crop, length = (code.integer() for _ in range(4))

    with code.loop(0, channels) as channel, code.loop(0, line_count) as line:
        phases = source + (channel * source_channel + lines[line])
        woven = result + (channel * result_channel + line * length)
        if known_stride is not None:
            starts = [phases + phase_step * phase for phase in range(known_stride)]
            _weave_vectors(code, starts, woven, crop, length)
        else:
            with code.loop(0, stride) as first:
                wraps = first + crop >= stride
                phase = first + crop - stride.where(wraps, 0)
                at = code.variable(phases + phase * phase_step + code.constant(1).where(wraps, 0))
                with code.loop(first, length, stride) as position:
                    woven[position] = at.get()[0]
                    at.set(at.get() + 1)


def _weave_vectors(
    code: Code, phases: Sequence[Pointer[Float]], woven: Pointer[Float], crop: Int, length: Int
) -> None:
    lanes, stride = code.lanes, len(phases)
    count = (crop + length + (stride - 1)) // stride
    with code.loop(0, count, lanes) as at:
        start = at * stride - crop
        whole = (start >= 0) & (start + lanes * stride <= length)
        with code.when(whole):
            for n, vector in enumerate(_woven([(phase + at).load(lanes) for phase in phases])):
                (woven + start + lanes * n).store(vector)
        with code.when(~whole):
            present = code.first_lanes(count - at)
            for n, vector in enumerate(_woven([(p + at).load(lanes, present) for p in phases])):
                here = start + lanes * n
                (woven + here).store(
                    vector, code.first_lanes(length - here) & ~code.first_lanes(0 - here)
                )


def _woven(streams: list[Float]) -> list[Float]:
    """One lane of each stream in turn. Their count is a power of two."""
    if len(streams) == 1:
        return streams
    lanes = streams[0].lanes
    turns = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    pairs = zip(_woven(streams[::2]), _woven(streams[1::2]), strict=True)
    return [a.shuffle(b, half) for a, b in pairs for half in (turns[:lanes], turns[lanes:])]
