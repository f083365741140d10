"""RMS normalisation, as its definition reads."""

import numpy as np

from .accuracy import Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, namespace, rounded


def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    residual: Array = None,
    weight_offset: float = 0.0,
) -> Expected:
    """(weight + weight_offset) * x / sqrt(mean(x^2) + eps), along the last axis.

    Give it `residual` as it was before the call. It is left unchanged.
    """
    values = float64(x)
    if residual is not None:
        with np.errstate(all="ignore"):
            values = rounded(values + float64(residual, x), dtype_name(residual.dtype))

    def formula(step: Rounding) -> Array:
        mean = (values**2).sum(-1)[..., None] / max(x.shape[-1], 1)
        normalised = step(values / namespace(x).sqrt(mean + eps))
        return step(normalised * (float64(weight, x) + weight_offset))

    return expect(formula, dtype_name(x.dtype))
