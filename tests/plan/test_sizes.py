"""Python's own integers are the oracle for sizes and templates."""

import operator
import random

import numpy as np
import pytest

from ortlite.codegen.template import Template
from ortlite.plan.pending import array_of, derive, items_of, variables
from ortlite.plan.sizes import larger, smaller
from ortlite.plan.trace import Trace

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
ORDERS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
CHOICES = [
    max,
    lambda a, b: abs(a) - b,
    lambda a, b: b if a else -b,
    lambda a, b: a * b // b,
    *[lambda a, b, order=order: a + 1 if order(a, b) else b for order in ORDERS],
]
LEAKS = [
    lambda a, b: len(range(a % 7)) + b,
    lambda a, b: int(a * 0.5) + b,
    lambda a, b: b + (a in {2, 3}),
    lambda a, b: int((np.arange(3) * (a % 5)).sum()) + b,
    lambda a, b: np.int64(3) * (a % 1000) + b % 1000,
]


def traced(function, *values):
    trace = Trace()
    return Template(trace, function(*variables(trace, values, [True] * len(values))))


def fill(template, *values):
    return template.fill(np.array(values, np.int64))


def random_function(seed):
    rng = random.Random(seed)
    operations = [*ARITHMETIC * 6, larger, smaller, *CHOICES, *LEAKS * (seed % 4 == 0)]
    constants = [rng.randint(-4, 9), rng.choice([2, 16, 2**31, 2**62, -(2**63)])]
    steps = [(rng.choice(operations), rng.randrange(n), rng.randrange(n)) for n in range(5, 13)]

    def function(*sizes):
        values = [*sizes, *constants]
        for operation, a, b in steps:
            values.append(operation(values[a], values[b]))
        return values

    return function


def test_a_template_gives_what_the_function_would_or_nothing():
    rng, filled = random.Random(0), 0
    for seed in range(1500):
        function, first = random_function(seed), [rng.randint(-3, 12) for _ in range(3)]
        try:
            template = traced(function, *first)
        except (ZeroDivisionError, OverflowError):
            continue
        assert fill(template, *first) == function(*first)
        for _ in range(20):
            others = [n + rng.choice([0, 0, 1, -1, 5, -9, 2**33]) for n in first]
            if (result := fill(template, *others)) is not None:
                assert result == function(*others), (seed, first, others)
                filled += others != first
    assert filled > 3000


@pytest.mark.parametrize(("length", "holds"), [(9, False), (10, True), (21, True), (22, False)])
def test_comparisons_give_the_exact_range(length, holds):
    template = traced(lambda n: [n >= 10 and 3 * n < 64 and n * n], 12)
    assert fill(template, length) == ([length**2] if holds else None)


def test_arrays_are_made_again_and_measured():
    def function(n):
        ramp = derive(np.arange, n // 2)
        last = items_of(derive(operator.getitem, ramp, slice(-1, None)))[0]
        return {"ramp": ramp, "sizes": array_of([ramp.size * n, 7, last])}

    result = fill(traced(function, 9), 21)
    assert result["ramp"].tolist() == list(range(10))
    assert result["sizes"].tolist() == [210, 7, 9]
