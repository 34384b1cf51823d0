"""The weights of sources, evened out by a temperature, as exact shares."""

from __future__ import annotations

import decimal
import functools
from collections.abc import Sequence

from gpusampler.checks import Number

_DIGITS = 30


def shares(weights: Sequence[Number], temperature: Number) -> list[int]:
    """Return ints in proportion to `weights ** (1 / temperature)`, the same on every platform."""
    if temperature == 1:
        ratios = [weight.as_integer_ratio() for weight in weights]
        scale = max(denominator for _, denominator in ratios)  # all are powers of two
        return [numerator * (scale // denominator) for numerator, denominator in ratios]
    # Unlike pow, decimal's ln and exp are correctly rounded.
    exact, number = (
        decimal.Context(_DIGITS, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[]),
        decimal.Decimal,
    )
    largest, heat = number.from_float(max(weights)), number.from_float(temperature)

    @functools.cache
    def share(weight: Number) -> int:
        logarithm = exact.ln(exact.divide(number.from_float(weight), largest))
        return max(1, int(exact.scaleb(exact.exp(exact.divide(logarithm, heat)), _DIGITS)))

    return [share(weight) if weight else 0 for weight in weights]
