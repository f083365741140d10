"""Rotary embedding and gates, as their definitions read."""

import math
from collections.abc import Callable

import numpy as np

from .accuracy import Expected, Rounding, expect
from .arrays import Array, dtype_name, erfc, float64, moved, namespace, to_numpy


def rope(
    x: Array, cos: Array, sin: Array, *, positions: Array = None, interleaved: bool = False
) -> Expected:
    """Each pair of channels (a, b) as (a cos - b sin, a sin + b cos)."""
    rows = np.arange(x.shape[-3]) if positions is None else to_numpy(positions).astype(np.int64)
    c, s = (float64(table, x)[moved(rows, x)][..., None, :] for table in (cos, sin))
    pairs = cos.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = float64(x)[..., first], float64(x)[..., second]

    def formula(step: Rounding) -> Array:
        y = float64(x)
        y[..., first] = step(step(a * c) - step(b * s))
        y[..., second] = step(step(a * s) + step(b * c))
        return y.swapaxes(-2, -3)

    heads = expect(formula, dtype_name(x.dtype))
    return Expected(heads.exact.swapaxes(-2, -3), heads.allowed.swapaxes(-1, -2), heads.dtype)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + namespace(x).exp(-x))


_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * erfc(-x / math.sqrt(2)) / 2,
    # (1 + tanh(y)) / 2 is sigmoid(2 y), which does not cancel for negative y.
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "gelu_quick": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: x.clip(0, None),
}
ACTIVATIONS = (*_FUNCTIONS, "swiglu_oai")


def activated(x: Array, activation: str) -> Array:
    """Any activation but "swiglu_oai", of a float64 array."""
    return _FUNCTIONS[activation](x)


def gating(
    step: Rounding, gate: Array, value: Array, activation: str, alpha: float, limit: float
) -> Array:
    """The formula of `gated`, for float64 arrays."""
    if activation != "swiglu_oai":
        return step(step(activated(gate, activation)) * value)
    capped = gate.clip(None, limit)
    return step(step(capped * _sigmoid(alpha * capped)) * step(value.clip(-limit, limit) + 1))


def gated(
    gate: Array, value: Array, *, activation: str = "silu", alpha: float = 1.702, limit: float = 7.0
) -> Expected:
    """activation(gate) * value."""
    g, v = float64(gate), float64(value)
    return expect(lambda step: gating(step, g, v, activation, alpha, limit), dtype_name(gate.dtype))


def glu_parts(x: Array, dim: int, gate: str) -> list[tuple[slice, ...]]:
    """The indices of `glu`'s gates and of its values."""
    half = x.shape[dim] // 2
    parts = {
        "first": (slice(None, half), slice(half, None)),
        "second": (slice(half, None), slice(None, half)),
        "even": (slice(0, None, 2), slice(1, None, 2)),
    }[gate]
    return [(slice(None),) * (dim % x.ndim) + (part,) for part in parts]


def glu(
    x: Array, dim: int = -1, *, activation: str = "sigmoid", gate: str = "second", **options: float
) -> Expected:
    """`gated` of the two parts of axis `dim`."""
    gates, values = (x[part] for part in glu_parts(x, dim, gate))
    return gated(gates, values, activation=activation, **options)
