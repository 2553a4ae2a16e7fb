"""Running reductions whose error does not grow with their length.

A float32 sum drifts as it outgrows its terms, so sums are kept in float64. Widening every term
would slow a Softmax, so terms may first be added up in float32, a short run at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ortlite.codegen.builder import Code
from ortlite.codegen.values import Float, Int
from ortlite.kernels.cpu.elementwise.formulas import Reduction

RUN = 32  # terms, whose float32 sum is off by at most 1e-6 of their magnitudes' sum


class Total:
    """A float32 reduction in each lane of a vector like `start`."""

    def __init__(self, code: Code, reduction: Reduction, start: Float) -> None:
        self._reduction, self._start = reduction, start
        self._running = code.variable(start)

    def add(self, term: Float) -> None:
        self._running.set(self._reduction.combine(self._running.get(), term))

    def end_run(self) -> None:
        """Called after at most RUN terms."""

    def result(self) -> Float:
        return self._running.get()


class LongSum(Total):
    """Its result is float64. It is `exact` if every term is widened.

    That is for terms that may cancel, and for a mean that is taken off them again: one wrong bit
    there would be all that a normalization sees of a constant row.
    """

    def __init__(self, code: Code, reduction: Reduction, start: Float, *, exact: bool) -> None:
        assert reduction.is_sum
        super().__init__(code, reduction, start)
        self._exact, self._wide = exact, code.variable(start.widened())

    def add(self, term: Float) -> None:
        if self._exact:
            self._wide.set(self._wide.get() + term.widened())
        else:
            super().add(term)

    def end_run(self) -> None:
        self._wide.set(self.result())
        self._running.set(self._start)

    def result(self) -> Float:
        wide = self._wide.get()
        return wide if self._exact else wide + self._running.get().widened()


def in_runs(code: Code, totals: Iterable[Total], stop: Int, step: int = 1) -> Iterator[Int]:
    """Write a loop over `range(0, stop, step)`, whose body adds one term to each of `totals`."""
    sums = [total for total in totals if isinstance(total, LongSum)]
    if not sums:
        with code.loop(0, stop, step) as index:
            yield index
        return
    with code.loop(0, stop, RUN * step) as first:
        with code.loop(first, (first + RUN * step).at_most(stop), step) as index:
            yield index
        for total in sums:
            total.end_run()
