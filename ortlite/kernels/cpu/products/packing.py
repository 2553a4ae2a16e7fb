"""A weight, in the formats that are cheapest for the tokens that come."""

from __future__ import annotations

import functools
import math
import os
import threading
from typing import Literal

import numpy as np

from ortlite.codegen.target import Target, current_target
from ortlite.framework.sparse_tensor import SparseTensor
from ortlite.framework.status import not_implemented
from ortlite.graph.ir import Constant
from ortlite.kernels.cpu.products.format import INTEGERS, Packing, Traits
from ortlite.kernels.cpu.products.formats import all_formats
from ortlite.kernels.cpu.products.formats.groups import BREAK_EVEN_DENSITY as BREAK_EVEN_DENSITY
from ortlite.kernels.cpu.products.non_finite import Zeros
from ortlite.kernels.cpu.products.tiles import BLOCK
from ortlite.sparse.host import count_nonzeros, with_values

# A second packing takes memory and time, so it must save this share, and this many cycles a run.
_LEAST_GAIN, _LEAST_CYCLES = 0.15, 5000

# One for all weights, so that only one is being packed again, and none while the process forks.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
all_formats()  # A child that was forked during their import would wait for it for ever.


class PackedWeight:
    """A matrix of `rows` outputs by `depth` inputs.

    It starts out packed for many tokens. If a single token has a better format, that is packed
    when first asked for, and takes the place of a packing that nothing has asked for. One that was
    handed out stays, since bindings hold its addresses.
    """

    def __init__(self, packing: Packing, for_one_token: type[Packing], *, sparse: bool) -> None:
        self._traits, self._sparse = packing.traits, sparse
        self.rows, self.depth, self.density = *packing.traits[:2], packing.traits.density
        self._formats = {False: type(packing), True: for_one_token}
        self._latest = packing
        self._in_use: dict[type[Packing], Packing] = {}

    def packing(self, *, one_token: bool = False) -> Packing:
        wanted = self._formats[one_token]
        with _lock:
            packing = self._in_use.get(wanted, self._latest)
            if type(packing) is not wanted:
                packing = wanted(packing.unpack(), False, self._traits)
            self._latest = self._in_use[wanted] = packing
        return packing

    def packing_for(self, tokens: int) -> Packing:
        return self.packing(one_token=tokens <= self._formats[True].few_tokens(self._traits))

    @property
    def has_one_format(self) -> bool:
        return self._formats[False] is self._formats[True]

    @property
    def kind(self) -> Literal["sparse", "dense"]:
        """That of the packing which was asked for last."""
        return self._latest.kind

    @property
    def nbytes(self) -> int:
        """Of the packings that exist now."""
        return sum(packing.nbytes for packing in {self._latest, *self._in_use.copy().values()})

    @property
    def reason(self) -> str:
        if not self._sparse:
            return "sparse_kernels is 'off'"
        reason = f"{1 - self._traits.density:.0%} zeros"
        if self._formats[False].kind == "sparse":
            reason += ", which the sparse kernel skips"
        else:
            density = _break_even_density(self._traits._replace(density=1.0), current_target())
            reason += f"; the sparse kernel is quicker from {1 - density:.0%}"
        if not self.has_one_format:
            second = self._formats[True]
            most = second.few_tokens(self._traits)
            rows = "a single row" if most == 1 else f"up to {most} rows"
            reason += f"; for {rows}, it is packed again as {second.name}"
        return reason

    def unpack(self) -> Constant:
        """The matrix again, rows by depth: integers as they came, and floats in float32."""
        matrix = self._latest.unpack()
        if matrix.dtype in INTEGERS:
            return matrix
        if isinstance(matrix, SparseTensor):
            return with_values(matrix, matrix.values.numpy().astype(np.float32, copy=False))
        return matrix.astype(np.float32, copy=False)


def pack(
    matrix: Constant,
    *,
    transposed: bool,
    sparse: bool = True,
    zeros: Zeros = Zeros.PRUNED,
    chunk: int = 0,
    cached: bool = False,
) -> PackedWeight:
    """Pack a matrix that is rows by depth, or depth by rows if `transposed`, in its own type.

    It may be packed sparse if `sparse` allows that. `chunk` is at most 768.
    """
    if (
        isinstance(matrix, np.ndarray)
        and not matrix.flags.c_contiguous
        and matrix.T.flags.c_contiguous
    ):
        matrix, transposed = matrix.T, not transposed
    rows, depth = matrix.shape[::-1] if transposed else matrix.shape
    density = count_nonzeros(matrix) / (rows * depth)
    traits = Traits(rows, depth, matrix.dtype, density, zeros, chunk, cached)
    for_many, for_one = cheapest_formats(traits) if sparse else [_dense_format(traits)] * 2
    return PackedWeight(for_many(matrix, transposed, traits), for_one, sparse=sparse)


def cheapest_formats(traits: Traits) -> tuple[type[Packing], type[Packing]]:
    """For many tokens, and for one."""

    def costs(one_token: bool) -> dict[type[Packing], float]:
        takers = [each for each in all_formats() if each.takes(traits, one_token=one_token)]
        if not takers:
            raise not_implemented(f"no weight format takes a matrix of {traits.dtype}")
        return {each: each.cost(traits, one_token=one_token) for each in takers}

    many, one = costs(False), costs(True)
    for_many, for_one = min(many, key=many.__getitem__), min(one, key=one.__getitem__)
    gain = one.get(for_many, math.inf) - one[for_one]
    pays = gain >= max(_LEAST_GAIN * one[for_one], _LEAST_CYCLES / (traits.rows * traits.depth))
    return for_many, for_one if pays else for_many


def _dense_format(traits: Traits) -> type[Packing]:
    plain = traits._replace(zeros=Zeros.PRUNED)
    takers = (each for each in all_formats() if each.takes(plain, one_token=False))
    return next(each for each in takers if each.kind == "dense")


@functools.lru_cache(maxsize=64)  # Layers repeat. The costs depend on the target.
def _break_even_density(traits: Traits, _: Target) -> float:
    if traits.dtype not in INTEGERS:
        return BREAK_EVEN_DENSITY
    choices = (traits._replace(density=percent / 100) for percent in range(100, 0, -5))
    return next((t.density for t in choices if cheapest_formats(t)[0].kind == "sparse"), 0.0)


def suits_blocks(matrix: Constant) -> bool:
    """False for a huge, nearly empty matrix, where the blocks would outweigh the entries."""
    visits = math.prod(matrix.shape) // BLOCK
    return not isinstance(matrix, SparseTensor) or visits <= max(8 * matrix.nnz, 1 << 18)
