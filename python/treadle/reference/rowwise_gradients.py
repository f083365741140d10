"""The gradients of gates, normalisation, rotary embedding and merging, as calculus gives them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, Expected, Rounding, expect
from .arrays import Array, dtype_name, erfc, float64, namespace
from .formulas import activated, glu_parts, rope

_FEW_FLOAT32_ROUNDINGS = 2.0**-20
_SMALLEST_FLOAT32 = 2.0**-126  # that is normal


def _share_slope(z: Array, stretch: Array) -> Array:
    """The slope of x * sigmoid(z), where `stretch` is x times z's own."""
    share = activated(z, "sigmoid")
    return share + stretch * share * activated(-z, "sigmoid")


def _slope(x: Array, activation: str) -> Array:
    xp = namespace(x)
    if activation == "sigmoid":
        return activated(x, "sigmoid") * activated(-x, "sigmoid")
    if activation == "gelu":
        return erfc(-x / math.sqrt(2)) / 2 + x * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if activation == "gelu_tanh":
        scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715 * x**3
        return _share_slope(scale * (x + cubic), scale * (x + 3 * cubic))
    if activation == "relu":
        return xp.where(x > 0, 1.0, x.clip(0, None))
    z = x * {"silu": 1, "gelu_quick": 1.702}[activation]
    return _share_slope(z, z)


def _gating_gradients(
    step: Rounding,
    d_out: Array,
    gate: Array,
    value: Array,
    activation: str,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> tuple[Array, Array]:
    xp = namespace(gate)
    if activation == "swiglu_oai":
        capped = gate.clip(None, limit)
        z = alpha * capped
        slope = xp.where(gate > limit, 0.0, _share_slope(z, z))
        height = xp.where(abs(value) > limit, 0.0, capped * activated(z, "sigmoid"))
        value = step(value.clip(-limit, limit) + 1)
    else:
        slope, height = _slope(gate, activation), activated(gate, activation)
    return step(step(d_out * value) * slope), step(d_out * step(height))


def gated_backward(
    d_out: Array, gate: Array, value: Array = None, *, activation: str = "silu", **options: float
) -> Any:
    """What to expect of (d_gate, d_value), or without `value` of d_gate."""
    g = float64(gate)
    inputs = float64(d_out), g, namespace(g).ones_like(g) if value is None else float64(value)

    def gradient(which: int) -> Expected:
        return expect(
            lambda step: _gating_gradients(step, *inputs, activation, **options)[which],
            dtype_name(gate.dtype),
        )

    return gradient(0) if value is None else (gradient(0), gradient(1))


def glu_backward(
    d_out: Array,
    x: Array,
    dim: int = -1,
    *,
    activation: str = "sigmoid",
    gate: str = "second",
    **options: float,
) -> Expected:
    """`gated_backward` of the two parts of axis `dim`, each in its place."""
    gates, values = glu_parts(x, dim, gate)

    def formula(step: Rounding) -> Array:
        dx = float64(x)
        inputs = float64(d_out), dx[gates], dx[values]
        dx[gates], dx[values] = _gating_gradients(step, *inputs, activation, **options)
        return dx

    return expect(formula, dtype_name(x.dtype))


def rms_norm_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    d_residual: Array = None,
) -> tuple[Expected, Expected]:
    """What to expect of (dx, d_weight).

    dx is a difference, which in a row of one element cancels almost wholly. So it is also allowed a
    few float32 roundings of its first term.
    """
    xp, columns = namespace(x), x.shape[-1]
    values, arriving = float64(x), float64(d_out)
    d_normal = arriving * (float64(weight, x) + weight_offset)
    bypass = 0.0 if d_residual is None else float64(d_residual)
    with np.errstate(all="ignore"):
        factor = 1 / xp.sqrt((values**2).sum(-1)[..., None] / max(columns, 1) + eps)
        normal = values * factor
        cancelled = _FEW_FLOAT32_ROUNDINGS * xp.sqrt(((factor * d_normal) ** 2).sum(-1))

    def formula(step: Rounding) -> Array:
        along = (step(d_normal) * normal).sum(-1)[..., None] / max(columns, 1)
        return step(step(factor * (step(d_normal) - normal * along)) + bypass)

    dx = expect(formula, dtype_name(x.dtype))
    rows = math.prod(x.shape[:-1])
    d_weight = expect(lambda _: (arriving * normal).reshape(rows, columns).sum(0), "float32")
    return Expected(dx.exact, dx.allowed + cancelled, dx.dtype), d_weight


def rope_backward(d_out: Array, cos: Array, sin: Array, **options: Any) -> Expected:
    """`rope` by the opposite angles."""
    return rope(d_out, cos, -float64(sin), **options)


def merge_attention_backward(
    d_out: Array, outs: Sequence[Array], lses: Sequence[Array], *, d_lse: Array = None
) -> tuple[list[Expected], list[Expected]]:
    """What to expect of (d_outs, d_lses).

    Each element of d_lses is held to the float32 tolerance times the sizes of its terms.
    """
    xp = namespace(d_out)
    arriving = float64(d_out).swapaxes(-2, -3)  # [..., H, Sq, Dv]
    values = xp.stack([float64(out).swapaxes(-2, -3) for out in outs])
    logs = xp.stack([float64(lse) for lse in lses])
    empty = logs == -math.inf
    direct = 0.0 if d_lse is None else float64(d_lse)
    with np.errstate(all="ignore"):
        shares = xp.where(empty, 0.0, xp.exp(logs - xp.amax(logs, 0)))
        weights = xp.where(empty, 0.0, shares / shares.sum(0))
        terms = xp.where(empty[..., None], 0.0, arriving * values)
        products, sizes = terms.sum(-1), abs(terms).sum(-1)
        d_lses = xp.where(empty, 0.0, weights * (products - (weights * products).sum(0) + direct))
        sizes = xp.where(empty, 0.0, sizes + (weights * sizes).sum(0) + abs(direct))
    allowed = (FLOAT32_TOLERANCE * weights + _SMALLEST_FLOAT32) * sizes

    def d_part(at: int) -> Expected:
        is_empty, weight = empty[at][..., None], weights[at][..., None]
        heads = expect(
            lambda step: step(xp.where(is_empty, 0.0, weight * arriving)),
            dtype_name(outs[at].dtype),
        )
        return Expected(heads.exact.swapaxes(-2, -3), heads.allowed.swapaxes(-1, -2), heads.dtype)

    parts = range(len(outs))
    return [d_part(at) for at in parts], [Expected(d_lses[n], allowed[n], "float32") for n in parts]
