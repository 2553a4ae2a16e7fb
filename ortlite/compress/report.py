"""The evidence that `compress` and `compare` end with."""

from __future__ import annotations

from dataclasses import dataclass, field

from ortlite.compress.agreement import Agreement

_INTERCHANGEABLE = 0.999  # the cosine from which old and new embeddings may share an index


@dataclass(frozen=True)
class Trial:
    """A setting that was tried. `loss` and `budget` are those of the output that fared worst."""

    zeros: float
    loss: float
    budget: float
    within_budget: bool
    speedup: float
    int8: bool = False


@dataclass(frozen=True)
class Report:
    """A model beside the original, on samples that it was not fitted to.

    Each pair has the original first. `seconds` is for one sample, in ortlite on one thread. For a
    decoder it is for a prompt of about 32 tokens, and as many generated after it.
    """

    samples: int
    agreements: list[Agreement]
    seconds: tuple[float, float]
    weight_bytes: tuple[int, int]
    written: bool = False
    zeros: float | None = None  # the share over all prunable weights
    layers: dict[str, float] = field(default_factory=dict)  # each weight's share
    left_alone: dict[str, str] = field(default_factory=dict)  # weights, and why
    trials: list[Trial] = field(default_factory=list)
    int8_weights: tuple[int, int] = (0, 0)  # how many matrices and filters are 8-bit integers
    left_in_float32: dict[str, str] = field(default_factory=dict)  # weights, and why not in int8
    first_token_seconds: tuple[float, float] | None = None  # of a decoder
    tokens_per_second: tuple[float, float] | None = None  # after the first

    @property
    def speedup(self) -> float:
        """How many times as fast as the original the model is."""
        return self.seconds[0] / self.seconds[1]

    @property
    def rebuild_index(self) -> bool:
        """Whether embeddings have moved, so that stored ones must be computed again."""
        embeddings = (each for each in self.agreements if each.kind == "embeddings")
        return not all(each.figures.get("cosine", 0) >= _INTERCHANGEABLE for each in embeddings)
