"""Finding the processor's instruction sets."""

from unittest import mock

import numpy as np
import pytest
from llvmlite import binding

from ortlite.codegen import target
from ortlite.codegen.quads import Dot


@pytest.mark.parametrize("from_llvm", [[{"neon": True, "lse": True}], RuntimeError])
@pytest.mark.parametrize(("has_it", "dot"), [(True, Dot.NEON), (False, Dot.PORTABLE)])
def test_the_dot_product_of_arm_is_found_though_llvm_omits_it(from_llvm, has_it, dot):
    with (
        mock.patch.object(binding, "get_host_cpu_features", side_effect=from_llvm),
        mock.patch.dict(np._core._multiarray_umath.__cpu_features__, ASIMDDP=has_it),
    ):
        features = target.host_features.__wrapped__()
    with mock.patch.object(target, "host_features", return_value=features):
        assert Dot.current() is dot
