"""An Expression as C. Only text from these tables enters it: numbers are kernel arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ortlite.framework.element_types import HALF_FLOATS
from ortlite.plan.expression import Expression, Term

_LIBRARY = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Sin Sinh Sqrt Tan Tanh"

# Arguments by position, and float attributes by name. A condition is 0 or 1.
FORMULAS: dict[str, str] = {name: name.lower() + "({0})" for name in _LIBRARY.split()} | {
    "Abs": "fabs({0})",
    "Add": "{0} + {1}",
    "And": "{0} != 0 && {1} != 0",
    "Celu": "{0} > 0 ? {0} : {alpha} * expm1({0} / {alpha})",
    "Div": "{0} / {1}",
    "Elu": "{0} < 0 ? {alpha} * expm1({0}) : {0}",
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "HardSigmoid": "HARD_SIGMOID({0}, {alpha}, {beta})",
    "HardSwish": "{0} * HARD_SIGMOID({0}, 1.0f / 6.0f, 0.5f)",
    "IsNaN": "{0} != {0}",
    "LeakyRelu": "{0} < 0 ? {alpha} * {0} : {0}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Mish": "{0} * tanh(SOFTPLUS({0}))",
    "Mul": "rounded_product({0}, {1})",
    "Neg": "-{0}",
    "Not": "{0} == 0",
    "Or": "{0} != 0 || {1} != 0",
    "Pow": "{1} == 2.0f ? {0} * {0} : pow({0}, {1})",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Reciprocal": "1.0f / {0}",
    "Relu": "at_least({0}, 0.0f)",
    "Round": "rint({0})",
    "Selu": "{gamma} * ({0} > 0 ? {0} : {alpha} * expm1({0}))",
    "Sigmoid": "SIGMOID({0})",
    "Sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
    "Softplus": "SOFTPLUS({0})",
    "Softsign": "{0} / (1.0f + fabs({0}))",
    "Sub": "{0} - {1}",
    "Swish": "{0} * SIGMOID({alpha} * {0})",
    "ThresholdedRelu": "{0} > {alpha} ? {0} : 0.0f",
    "Where": "{0} != 0 ? {1} : {2}",
    "at_least": "at_least({0}, {1})",
    "at_most": "at_most({0}, {1})",
    "is_nonzero": "{0} != 0",
    "product": "{0} * {1}",
    "to_float": "{0} != 0 ? {1} : 0.0f",
}
_DEFAULTS: dict[str, dict[str, float]] = {
    "Celu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    "Swish": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}

# Those of any number of arguments, two at a time.
FOLDS = {"Sum": "({} + {})", "Max": "maximum({}, {})", "Min": "minimum({}, {})"}

_SQUARE = "rounded_product({0}, {0})"
_POWERS = {
    0.5: "ROOT({0})",
    1.0: "{0}",
    2.0: _SQUARE,
    3.0: f"rounded_product({_SQUARE}, {{0}})",
    4.0: f"rounded_product(rounded_product({_SQUARE}, {{0}}), {{0}})",
}
_GELU = "{0} * (0.5f + 0.5f * erf({0} * 0.70710678f))"
_GELU_TANH = "{0} * (0.5f + 0.5f * tanh(0.79788456f * {0} * (1.0f + 0.044715f * {0} * {0})))"

# Those whose attributes choose the formula.
CHOICES: dict[tuple[str, tuple[tuple[str, Any], ...]], str] = {
    ("Gelu", ()): _GELU,
    ("Gelu", (("approximate", "none"),)): _GELU,
    ("Gelu", (("approximate", "tanh"),)): _GELU_TANH,
    **{("power", (("exponent", n),)): text for n, text in _POWERS.items()},
    **{("power", (("exponent", -n),)): f"1.0f / {text}" for n, text in _POWERS.items()},
    **{("rounded", (("to", t),)): f"from_{t.name}(to_{t.name}({{0}}))" for t in HALF_FLOATS},
}

# Where each starts, and how it takes in a term.
REDUCTIONS = {
    "ReduceSum": ("0", "pair_sum"),
    "ReduceMean": ("0", "pair_sum"),
    "ReduceMax": ("-INFINITY", "pair_maximum"),
    "ReduceMin": ("INFINITY", "pair_minimum"),
    "peak": ("-INFINITY", "pair_peak"),
}


class Code(NamedTuple):
    """The C of an expression, and the floats that follow its operands among the arguments."""

    text: str
    numbers: tuple[np.float32, ...]
    operands: int


def knows(expression: Expression) -> bool:
    """Whether there is C for every term."""
    return all(map(_knows, expression.terms))


def _knows(term: Term) -> bool:
    if term.name in FORMULAS:
        return dict(term.attributes).keys() <= _DEFAULTS.get(term.name, {}).keys()
    if term.name in ("operand", "literal", *FOLDS, *REDUCTIONS):
        return not term.attributes
    return any(term.name == name and term.attributes == given for name, given in CHOICES)


def formula(expression: Expression) -> Code:
    """FORMULA and its FORMULA_PARAMETERS, for source/finish.c. It has no reductions."""
    writer = _Writer(expression, "c", "x{}".format)
    body = writer.statements(last := len(expression.terms) - 1)
    others = range(1, writer.operands)
    scalars = ["ELEMENT x0", *(f"float x{n}" for n in others), *writer.parameters]
    loads = [f"AS(const float, x{n})[place.at[{n + 1}]]" for n in others]
    lines = [
        _parameters("FORMULA", [*(f"BUFFER(x{n})" for n in others), *writer.parameters]),
        f"#define FORMULA(first, place) formula({', '.join(['first', *loads, *writer.numbers])})",
        f"FUNCTION ELEMENT formula({', '.join(scalars)}) {{",
        *(f"    {line}" for line in [*body, f"return t{last};"]),
        "}",
    ]
    return Code("\n".join(lines), tuple(writer.numbers.values()), writer.operands)


def passes(expression: Expression) -> Code:
    """PASSES and its PASS_PARAMETERS, for source/teams.h.

    After the numbers come the length of what each reduction takes in, and that of the result.
    """
    writer = _Writer(expression, "d", "LOAD({})".format)
    lines, lengths = [], []
    for n, term in enumerate(expression.terms):
        if term.name in REDUCTIONS:
            (start, combine), (source,) = REDUCTIONS[term.name], term.arguments
            lengths.append(f"int length{n}")
            lines += [f"Pair r{n} = pair_of({start});", f"ALONG(length{n}) {{"]
            lines += [*writer.statements(source), f"r{n} = {combine}(r{n}, pair_of(t{source})); }}"]
            lines.append(f"REDUCE(r{n}, {combine})")
            if term.name == "ReduceMean":
                lines.append(f"r{n} = pair_mean(r{n}, length{n});")
    last = len(expression.terms) - 1
    lines += ["ALONG(length) {", *writer.statements(last), f"STORE(t{last}); }}"]
    buffers = [f"BUFFER(x{n})" for n in range(1, writer.operands)]
    parameters = _parameters("PASS", [*buffers, *writer.parameters, *lengths, "int length"])
    text = " \\\n    ".join([f"{parameters}\n#define PASSES", *lines])
    return Code(text, tuple(writer.numbers.values()), writer.operands)


def _parameters(macro: str, declarations: Iterable[str]) -> str:
    return f"#define {macro}_PARAMETERS " + "".join(f", {each}" for each in declarations)


class _Writer:
    """Term n is the variable tn, and a reduction that has been made is the Pair rn."""

    def __init__(self, expression: Expression, prefix: str, load: Callable[[int], str]) -> None:
        self._expression, self._prefix, self._load = expression, prefix, load
        self.numbers: dict[str, np.float32] = {}
        self.operands = 1 + max(t.number for t in expression.terms if t.name == "operand")

    @property
    def parameters(self) -> list[str]:
        return [f"float {name}" for name in self.numbers]

    def statements(self, last: int) -> list[str]:
        """Those that lead to a term from operands and finished reductions."""
        terms, needed = self._expression.terms, {last}
        for n in range(last, -1, -1):
            if n in needed and terms[n].name not in REDUCTIONS:
                needed.update(terms[n].arguments)
        return [f"const ELEMENT t{n} = {self._value(n)};" for n in sorted(needed)]

    def _number(self, name: str, value: float) -> str:
        self.numbers[self._prefix + name] = np.float32(value)
        return self._prefix + name

    def _value(self, n: int) -> str:
        terms = self._expression.terms
        name, sources, attributes, number = terms[n]
        arguments = [f"t{source}" for source in sources]
        if name == "operand":
            return self._load(number)
        if name == "literal":
            return self._number(str(n), self._expression.literals[number])
        if name in REDUCTIONS:
            return f"r{n}.high"
        if name == "Sub" and terms[sources[1]].name == "ReduceMean":
            # Far from zero, what rounding took from a mean is much of what a normalization sees.
            return f"({arguments[0]} - r{sources[1]}.high) - r{sources[1]}.low"
        if name in FOLDS:
            return functools.reduce(FOLDS[name].format, arguments)
        if name not in FORMULAS:
            return CHOICES[name, attributes].format(*arguments)
        given, defaults = dict(attributes), _DEFAULTS.get(name, {})
        named = {key: self._number(f"{n}{key}", given.get(key, defaults[key])) for key in defaults}
        return FORMULAS[name].format(*arguments, **named)
