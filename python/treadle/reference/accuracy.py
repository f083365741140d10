"""The accuracy rule, applied row by row so that a few wrong elements cannot hide.

A row lies along the last axis, and its error is the Euclidean norm of its difference from float64.

- In 16 bits it may be twice that of the worst row, in the same head or matrix, of the plain formula
  (the one that rounds to the dtype after every step), plus one rounding of the result.
- In float32 it may be 5e-5 x (the row's norm + the mean row norm of that head or matrix).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arrays import Array, float64, namespace, rounded

FLOAT32_TOLERANCE = 5e-5

# The most that one rounding changes a value: relatively, and among the subnormal numbers.
RELATIVE_ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
_ABSOLUTE_ROUNDING = {"float16": 2.0**-25, "bfloat16": 2.0**-134, "float32": 2.0**-150}

Rounding = Callable[[Array], Array]


def _row_norms(x: Array) -> Array:
    """Euclidean norms along the last axis, leaving out what is not finite."""
    xp = namespace(x)
    return xp.sqrt((xp.where(xp.isfinite(x), x, 0.0) ** 2).sum(-1))


@dataclass(frozen=True)
class Expected:
    """A float64 result, and how far a result in `dtype` may lie from it."""

    exact: Array
    allowed: Array  # the error allowed: of each row, or with the shape of `exact` of each element
    dtype: str

    def stored_as(self, dtype: str) -> "Expected":
        """The same result in another dtype, whose one rounding of each row is allowed too."""
        if dtype in (self.dtype, "float32"):
            return Expected(self.exact, self.allowed, dtype)
        rounding = RELATIVE_ROUNDING[dtype] * _row_norms(self.exact)
        rounding += _ABSOLUTE_ROUNDING[dtype] * math.sqrt(self.exact.shape[-1])
        return Expected(self.exact, self.allowed + rounding, dtype)

    def allowing(self, others: list[Array]) -> "Expected":
        """The same result, where each element may also move as far as in any of `others`."""
        xp = namespace(self.exact)
        moves = xp.stack([abs(other - self.exact) for other in others])
        return Expected(self.exact, self.allowed + _row_norms(xp.amax(moves, 0)), self.dtype)

    def shares(self, result: Array) -> Array:
        """Each row's error as a share of what it is allowed. A stray NaN counts as infinite."""
        xp = namespace(self.exact)
        result = float64(result, self.exact)
        if result.shape != self.exact.shape:
            raise ValueError(
                f"the result has shape {tuple(result.shape)}, not {tuple(self.exact.shape)}"
            )
        with np.errstate(all="ignore"):
            nearest = rounded(self.exact, self.dtype)
            same = (result == nearest) | (xp.isnan(result) & xp.isnan(nearest))
            error = xp.where(same & ~xp.isfinite(nearest), 0.0, abs(result - self.exact))
            if self.allowed.ndim < error.ndim:
                error = xp.sqrt((error**2).sum(-1))
            shares = xp.where(error == 0, 0.0, error / self.allowed)
            return xp.where(xp.isnan(shares), math.inf, shares)

    def error(self, result: Array) -> float:
        """The worst row's share of its allowed error: at most 1 for an accurate result."""
        shares = self.shares(result)
        return float(shares.max()) if math.prod(shares.shape) else 0.0


def expect(formula: Callable[[Rounding], Array], dtype: str) -> Expected:
    """Applies the rule to a formula whose result's last two axes are a head or a matrix.

    `formula` is given a function to apply after each of its steps.
    """
    with np.errstate(all="ignore"):
        exact = formula(lambda x: x)
        xp = namespace(exact)
        norms = _row_norms(exact)
        if math.prod(exact.shape) == 0:
            return Expected(exact, norms, dtype)

        allowed = _ABSOLUTE_ROUNDING[dtype] * math.sqrt(exact.shape[-1])
        if dtype == "float32":
            mean = norms.mean(-1)[..., None] if norms.ndim else norms
            return Expected(exact, allowed + FLOAT32_TOLERANCE * (norms + mean), dtype)

        # Where the plain formula overflows it earns no allowance, rather than an infinite one.
        plain = _row_norms(formula(lambda x: rounded(x, dtype)) - exact)
        worst = xp.amax(plain, -1)[..., None] if plain.ndim else plain
        return Expected(exact, allowed + 2 * worst + RELATIVE_ROUNDING[dtype] * norms, dtype)
