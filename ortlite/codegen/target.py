"""The one description of the processor that tile sizes come from."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """A tiling. Any of them runs on any host, since LLVM splits vectors that are too wide."""

    name: str
    lanes: int  # float32 values in a vector register
    registers: int
    dense_rows: int  # the dense register tile is dense_rows by dense_vectors
    dense_vectors: int
    features: frozenset[str] = frozenset()  # the instruction sets that kernels may ask for

    def has(self, feature: str) -> bool:
        """Whether to use an instruction set, by LLVM's name. If not, a portable form stands in."""
        return feature in self.features and host_features().get(feature, False)


_AVX2_FEATURES = frozenset({"avx2", "avxvnni", "f16c"})
_AVX512_FEATURES = _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512vbmi", "avx512vnni"}

AVX512 = Target("avx512", 16, 32, dense_rows=6, dense_vectors=4, features=_AVX512_FEATURES)
AVX2 = Target("avx2", 8, 16, dense_rows=6, dense_vectors=2, features=_AVX2_FEATURES)
NEON = Target("neon", 4, 32, dense_rows=6, dense_vectors=4, features=frozenset({"dotprod"}))
TARGETS = (AVX512, AVX2, NEON)

_override: Target | None = None


@functools.cache
def host_features() -> dict[str, bool]:
    """The processor's instruction sets, by LLVM's names, as far as they can be found."""
    from llvmlite import binding

    try:
        features = dict(binding.get_host_cpu_features())
    except RuntimeError:
        features = {}
    # On Linux, LLVM does not look for Arm's dot product. NumPy does, though not in public.
    return features | {"dotprod": True} if _numpy_features().get("ASIMDDP") else features


def _numpy_features() -> dict[str, bool]:
    try:
        return dict(importlib.import_module("numpy._core._multiarray_umath").__cpu_features__)
    except (ImportError, AttributeError):
        return {}


@functools.cache
def host_triple() -> str:
    """LLVM's name for what this process runs as, which under emulation is not the machine."""
    from llvmlite import binding

    return str(binding.get_process_triple())


@functools.cache
def host_processor() -> str:
    """LLVM's name for its model."""
    from llvmlite import binding

    return str(binding.get_host_cpu_name())


def current_target() -> Target:
    if _override is not None:
        return _override
    features = host_features()
    return AVX512 if features.get("avx512f") else AVX2 if features.get("avx") else NEON


@contextlib.contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Tile for another processor. Weights packed inside must also be used inside."""
    global _override
    previous, _override = _override, target
    try:
        yield
    finally:
        _override = previous
