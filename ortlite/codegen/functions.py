"""Elementary functions of float32 vectors, good to a few units in the last place.

The coefficients are minimax fits of relative error, lowest power first. NaN and the infinities
give what NumPy gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ortlite.codegen.values import Float

EXP_IS_ZERO = -87.5  # and below
MOST_HALVINGS = 2.0**15  # beyond it, the constants' own errors would show

_LN2_HIGH = 0.693359375  # Few bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding 1.5 * 2**23 rounds to an integer n, and leaves it in the low bits. With 126 added as well,
# those are the exponent of 2**(n - 1).
_ROUNDER = 1.5 * 2**23 + 126
_SQRT_HALF_BITS = 0x3F3504F3
# 1 / 2 pi, in pieces of 28 bits.
_TURNS_PER_RADIAN = [
    int(digits, 16) / 2 ** (28 * place)
    for place, digits in enumerate(
        ["28BE60D", "B939105", "4A7F09D", "5F47D4D", "377036D", "8A5664F", "10E4107"], 1
    )
]

_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979311, 0.00829031476)  # ±ln(2)/2
_ERF_TOP = (1.12837914, 0.193545495, 0.0531018076, 0.00388336438, 0.000284566674, 1.98678286e-06)
_ERF_BOTTOM = (1.0, 0.504857785, 0.115350183, 0.0152072909, 0.00118557672, 3.74202213e-05)
_TANH_TOP = (0.999999979, 0.13381027, 0.00349558971, 2.06091068e-05, 1.33546921e-08)
_TANH_BOTTOM = (1.0, 0.467143426, 0.0258769883, 0.000328563734, 7.77657153e-07)


def exp(x: Float) -> Float:
    """Results under 1.7e-38 are 0: subnormal numbers would slow a masked Softmax many times."""
    x = x.at_least(EXP_IS_ZERO).at_most(89.0)
    n, half_power = _power_of_two(x, _ROUNDER)
    return _polynomial(x - n * _LN2_HIGH - n * _LN2_LOW, [2 * c for c in _EXP]) * half_power


def exp_of_negative(x: Float) -> Float:
    """Quicker, for x up to 0. Its error is at most what one more rounding of x would make."""
    return _quick_exp(x.at_least(EXP_IS_ZERO), _ROUNDER, 2.0)


def scaled_exp(halvings: Float) -> Callable[[Float], Float]:
    """`0.94 * exp(x) / 2**halvings`, quicker still, for results up to 1. Those under 1e-36 are 0.

    `halvings` is whole, and at most MOST_HALVINGS either way. Results that share it have ratios as
    exact as those of `exp_of_negative`.
    """
    # With 1 for the highest power, a step is a plain sum. That gives 60 times too much.
    halvings, factor = halvings + 6.0, 1 / _EXP[-1]
    least, rounder = halvings * math.log(2) + EXP_IS_ZERO, _ROUNDER - halvings
    return lambda x: _quick_exp(x.at_least(least), rounder, factor)


def _quick_exp(x: Float, rounder: Float | float, factor: float) -> Float:
    n, half_power = _power_of_two(x, rounder)
    return _polynomial(x - n * math.log(2), [factor * c for c in _EXP]) * half_power


def _power_of_two(x: Float, rounder: Float | float) -> tuple[Float, Float]:
    """The n for which 2**n is nearest to exp(x), and 2**(n - 1), which is finite even for 128."""
    shifted = x * math.log2(math.e) + rounder
    return shifted - rounder, (shifted.as_bits() << 23).as_float()


def log(x: Float) -> Float:
    is_tiny = x < 2.0**-126
    bits = (x * 2.0**23).where(is_tiny, x).as_bits() - _SQRT_HALF_BITS
    exponent = (bits >> 23).to_float() - x.filled(23.0).where(is_tiny, 0.0)
    mantissa = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).as_float()
    result = exponent * _LN2_HIGH + (exponent * _LN2_LOW + _log1p(mantissa - 1.0, terms=5))
    special = x.filled(-math.inf).where(x.equals(0.0), x.where(x > 0.0, math.nan))
    return result.where((x > 0.0) & (x < math.inf), special)


def erf(x: Float) -> Float:
    return _saturating(x, 3.92, _ERF_TOP, _ERF_BOTTOM)


def tanh(x: Float) -> Float:
    return _saturating(x, 9.0, _TANH_TOP, _TANH_BOTTOM)


def sigmoid(x: Float) -> Float:
    return 1.0 / (1.0 + exp(-x))


def softplus(x: Float) -> Float:
    return x.at_least(0.0) + _log1p(exp(-abs(x)), terms=7)


def sin(x: Float) -> Float:
    turns = _turns(x)
    reflected = turns.filled(0.5).where(turns > 0.0, -0.5) - turns
    return x.where(x.equals(0.0), _sine_of_turns(reflected.where(abs(turns) > 0.25, turns)))


def cos(x: Float) -> Float:
    return _sine_of_turns(0.25 - abs(_turns(x)))


def _turns(x: Float) -> Float:
    """x / 2 pi less the nearest integer, in float64, however large x is. Each product is exact."""
    wide = x.widened()
    products = [wide * piece for piece in _TURNS_PER_RADIAN]
    total: Float = products[0] - products[0].round()
    for product in products[1:]:
        total += product - product.round()
    return total - total.round()


def _sine_of_turns(turns: Float) -> Float:
    """By its series, up to a quarter of a turn."""
    series = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]
    return (turns * _polynomial(turns * turns, series)).narrowed()


def _log1p(x: Float, terms: int) -> Float:
    """By the series of 2 atanh(x / (2 + x)), for x between -0.3 and 1."""
    ratio = x / (x + 2.0)
    return ratio * _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(terms)])


def _saturating(x: Float, edge: float, top: Sequence[float], bottom: Sequence[float]) -> Float:
    """An odd function that stays within ±1, and is exactly that far out, where GELU must be 0.

    From `edge` on, the fit is a line through the origin, which passes ±1 at once.
    """
    square = (x * x).at_most(edge * edge)
    ratio = x * _polynomial(square, top) / _polynomial(square, bottom)
    return ratio.at_least(-1.0).at_most(1.0)


def _polynomial(x: Float, coefficients: Sequence[float]) -> Float:
    total = x.filled(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
