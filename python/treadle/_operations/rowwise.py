"""What works on each token alone: gates, norms, rotary embedding and writes to a cache."""

from collections.abc import Sequence
from typing import Any

from treadle._calls import call
from treadle._frameworks import Array
from treadle._operations.arguments import as_outputs
from treadle._quantized import QuantizedKV


def glu(
    x: Array,
    dim: int = -1,
    *,
    activation: str = "sigmoid",
    gate: str = "second",
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`gated` of the two parts of axis `dim`. By default it equals torch.nn.functional.glu.

    The gate is the "first" or the "second" half, or the "even" entries.
    """
    return call("glu", x, dim, activation, gate, alpha, limit, out, kernel)


def glu_backward(
    d_out: Array,
    x: Array,
    dim: int = -1,
    *,
    activation: str = "sigmoid",
    gate: str = "second",
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `glu`'s x."""
    return call("glu_backward", x, dim, activation, gate, alpha, limit, d_out, out, kernel)


def gated(
    gate: Array,
    value: Array,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """activation(gate) * value. `out` may be either input.

    `activation` is "sigmoid", "silu", "gelu", "gelu_tanh", "gelu_quick", "relu" or "swiglu_oai".
    The last gives g * sigmoid(alpha * g) * (clamp(value, -limit, limit) + 1), g = min(gate, limit).
    """
    return call("gated", gate, value, activation, alpha, limit, out, kernel)


def gated_backward(
    d_out: Array,
    gate: Array,
    value: Array | None = None,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    into: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(d_gate, d_value) of `gated`. Without `value`, the one gradient of activation(gate)."""
    outputs = as_outputs("gated_backward", into, 1 if value is None else 2)
    d_value = None if value is None else outputs[1]
    return call(
        "gated_backward", d_out, gate, value, activation, alpha, limit, outputs[0], d_value, kernel
    )


def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    weight_offset: float = 0.0,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """(weight + weight_offset) * x / sqrt(mean(x^2) + eps), for x [..., N] and weight [N].

    With `residual`, which has x's dtype or float32, x is first added to it in place, and the sum as
    stored there is normalised. The result has x's dtype, and `out` may be x itself. Gemma's norms
    have a `weight_offset` of 1.
    """
    return call("rms_norm", x, weight, eps, residual, weight_offset, out, kernel)


def rms_norm_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    d_residual: Array | None = None,
    return_d_weight: bool = True,
    into: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(dx, d_weight) of `rms_norm`, or dx alone. d_weight is float32, and repeats bit for bit.

    x is what was normalised, in d_out's dtype or float32. After a call with a residual that is the
    residual as the call left it, and dx is the gradient of both terms of its sum. `d_residual`, the
    gradient from that sum's other uses, is like x and is added to dx.
    """
    outputs = as_outputs("rms_norm_backward", into, 2 if return_d_weight else 1)
    dx, d_weight = outputs[0], outputs[1] if return_d_weight else None
    return call(
        "rms_norm_backward",
        d_out,
        x,
        weight,
        eps,
        weight_offset,
        d_residual,
        return_d_weight,
        dx,
        d_weight,
        kernel,
    )


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """Rotary embedding of x [B, S, H, D] or [S, H, D], for cos and sin [positions, pairs].

    Each pair of channels (a, b) becomes (a cos - b sin, a sin + b cos). Pair p is channels p and
    p + pairs, or if `interleaved` 2p and 2p + 1. Channels from 2 * pairs on are unchanged.

    `positions` is int32, broadcasts to [B, S] and defaults to 0, 1, 2, ... `out` may be x itself.
    """
    return call("rope", x, cos, sin, positions, interleaved, out, kernel)


def rope_backward(
    d_out: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `rope`'s x: d_out turned by the opposite angles. `out` may be d_out."""
    return call("rope_backward", d_out, cos, sin, positions, interleaved, out, kernel)


def cache_append(
    k: Array,
    v: Array,
    k_cache: Array | QuantizedKV,
    v_cache: Array | QuantizedKV,
    slots: Array,
    *,
    q: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    interleaved: bool = False,
    kernel: str | None = None,
) -> None:
    """Writes k and v, [B, S, Hk, D] or [S, Hk, D], to caches [pages, page_size, Hk, D].

    `slots` is int32 or int64, [B, S] or [S], and holds page * page_size + row for each token. A
    negative slot is skipped. A `QuantizedKV` is quantized on the way, and rotated if it says so.

    Given `cos` and `sin`, k is turned on the way and `q` in place, as `rope` would with these
    `positions`.
    """
    return call(  # type: ignore[no-any-return]  # None, or the plan that `explain` asks for
        "cache_append", k, v, k_cache, v_cache, slots, q, cos, sin, positions, interleaved, kernel
    )
