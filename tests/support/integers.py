"""8-bit operands, and every form of the integer tiles."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

import ortlite
from ortlite.codegen.quads import Dot
from ortlite.codegen.target import AVX2, AVX512, NEON, use_target
from ortlite.runtime.steps.region import Region
from tests.support.models import assert_same


def _without(target, *features):
    return dataclasses.replace(target, features=target.features - set(features))


FORMS = {
    "avx512-vnni": (AVX512, Dot.VNNI),
    "avx512-pairs": (_without(AVX512, "avx512vnni", "avxvnni"), Dot.PAIRS),
    "avx-vnni": (AVX2, Dot.VNNI),
    "avx2": (_without(AVX2, "avxvnni"), Dot.PAIRS),
    "neon-dot": (NEON, Dot.NEON),
    "portable-16": (_without(AVX512, *AVX512.features), Dot.PORTABLE),
    "portable-4": (_without(NEON, "dotprod"), Dot.PORTABLE),
}


@pytest.fixture(params=FORMS)
def form(request):
    """Runs a test once for each form that this processor has."""
    target, dot = FORMS[request.param]
    with use_target(target):
        if Dot.current() is not dot:
            pytest.skip(f"this processor lacks the instructions of {request.param}")
        yield


def check_exactly(model, feeds, expected, *, threads=1, **tolerance):
    """Generated kernels give the `expected` result for each of `feeds`. Returns their rows."""
    options = ortlite.SessionOptions()
    options.intra_op_num_threads = threads
    session = ortlite.InferenceSession(model, options)
    with mock.patch.object(Region, "_fall_back", side_effect=AssertionError("it fell back")):
        for each, result in zip(feeds, expected, strict=True):
            assert_same(session.run(None, each)[0], result, **tolerance)
    return session.explain()


def codes(rng, shape, dtype, zero_point=0, pruned=0.0):
    """Over the type's whole range, with its ends more often than their share."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min - 20, limits.max + 21, shape).clip(limits.min, limits.max)
    return np.where(rng.random(shape) < pruned, zero_point, values).astype(dtype)
