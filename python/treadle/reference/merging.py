"""Joining attention's results over disjoint sets of keys, as its definition reads."""

import math
from collections.abc import Sequence

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, namespace


def merge_attention(
    outs: Sequence[Array], lses: Sequence[Array], *, out_dtype: object = None
) -> tuple[Expected, Expected]:
    """What to expect of (out, lse). lse is held to the float32 tolerance times (1 + its size)."""
    xp = namespace(outs[0])
    dtypes = {dtype_name(out.dtype) for out in outs}
    dtype = dtype_name(out_dtype or (dtypes.pop() if len(dtypes) == 1 else "float32"))
    values = xp.stack([float64(out).swapaxes(-2, -3) for out in outs])  # [parts, ..., H, Sq, Dv]
    logs = xp.stack([float64(lse) for lse in lses])
    with np.errstate(all="ignore"):
        top = xp.amax(logs, 0)
        top = xp.where(top == -math.inf, 0.0, top)
        sums = xp.exp(logs - top)
        lse = top + xp.log(sums.sum(0))
        weights = (sums / sums.sum(0))[..., None]

    def formula(step: Rounding) -> Array:
        terms = xp.where(logs[..., None] == -math.inf, 0.0, step(weights * values))
        return step(terms.sum(0))

    heads = expect(formula, dtype)
    allowed = FLOAT32_TOLERANCE * (1 + xp.where(xp.isfinite(lse), abs(lse), 0.0))
    return (
        Expected(heads.exact.swapaxes(-2, -3), heads.allowed.swapaxes(-1, -2), dtype),
        Expected(lse, allowed, "float32"),
    )
