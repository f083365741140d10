"""The operations. They leave checking their arguments to the C library.

Every one takes `kernel=`, a name from `treadle.kernels` to run instead of the best that serves the
call. Those that return an array take `out=`, one to write instead of a new one.
`attention_backward`, whose `out` is an input, calls it `into=`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle._calls import call
from treadle._errors import DTypeError, InvalidValueError
from treadle._frameworks import Array, dtype_name
from treadle._quantized import QuantizedKV
from treadle._weights import QuantizedWeight, parts_of_pair

_BLOCK_SIZE = (128, 128)
_NEITHER = (None, None)


def _pair(operation: str, name: str, value: object, of: str = "arrays or None") -> Sequence[Any]:
    if value is None:
        return _NEITHER
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidValueError(f"{operation}: {name} must be a pair, of {of}")
    return value


def attention(
    q: Array,
    k: Array | QuantizedKV,
    v: Array | QuantizedKV,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_size: tuple[int, int] = _BLOCK_SIZE,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    kv_starts: Array | None = None,
    page_table: Array | None = None,
    q_offset: int = 0,
    k_offset: int = 0,
    out_dtype: object = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """softmax(scale * q . k) v, for q [B, Sq, H, D], k [B, Sk, Hk, D] and v [B, Sk, Hk, Dv].

    Head h reads KV head h // (H / Hk), and `scale` defaults to D^-0.5. With `causal`, query i sees
    the keys up to i + Sk - Sq, or up to i if `align` is "top_left". A row that sees no key gives 0.

    With `cu_seqlens_q` (int32 [B + 1]) the batch is packed: the arrays lose their first axis, and
    sequence b is rows cu_seqlens[b] up to cu_seqlens[b + 1]. `cu_seqlens_k` defaults to it.

    With `return_lse` the result is (out, lse), and `out=` may be such a pair. lse is the log of
    each row's sum, float32 [B, H, Sq] or packed [H, Tq].

    These may be combined freely. With c the key on query i's diagonal, and j a key:

    - `window=(left, right)` hides the keys outside [c - left, c + right]; None leaves a side open.
    - `softcap` turns a score s into softcap * tanh(s / softcap).
    - `alibi_slopes`, [H] or [B, H], subtracts slope * |c - j|. `bias` is added.
    - `mask` hides where it is false, and `block_mask` does so for blocks of `block_size`. Like
      `bias` they broadcast to [B, H, Sq, Sk].
    - `sinks`, [H] or [B, H], adds exp(sink) to each row's sum.
    - `dropout` drops that share of the weights. `seed` is an int, or one int64 on the device.
    - `q_lengths` and `kv_lengths` (int32 [B]) are each sequence's Sq and Sk, and `kv_starts` hides
      the keys before it.
    - `q_offset` and `k_offset` are added to i and j, for a shard of a longer sequence.

    With `page_table` (int32 [B, P]), k and v are [pages, page_size, Hk, D], and key j of sequence b
    lies in page page_table[b, j // page_size]. It needs `kv_lengths`, and q may be packed. Paged or
    not, k and v may each be a `QuantizedKV` if q has 16 bits.

    `num_splits`, at most 128, is into how many pieces a sequence's keys may be cut to work on them
    at once. With `batch_invariant` a sequence's bits depend on neither its batch nor its pages.
    Results always repeat bit for bit. With `deterministic` their gradients do too.
    """
    # This test is the quick one that every call pays for.
    options = None
    if (
        not None is window is alibi_slopes is softcap is sinks is bias is mask is block_mask
        or not None is seed is q_lengths is kv_lengths is kv_starts is page_table is num_splits
        or block_size != _BLOCK_SIZE
        or dropout
        or q_offset
        or k_offset
        or batch_invariant
        or deterministic
    ):
        options = (
            *_pair("attention", "window", window, "integers or None"),
            *_pair("attention", "block_size", block_size, "integers"),
            softcap,
            alibi_slopes,
            sinks,
            bias,
            mask,
            block_mask,
            dropout,
            seed,
            q_lengths,
            kv_lengths,
            kv_starts,
            q_offset,
            k_offset,
            page_table,
            num_splits,
            batch_invariant,
            deterministic,
        )
    lse = None
    if return_lse and isinstance(out, tuple | list):
        out, lse = _pair("attention", "out", out)
    return call(
        "attention",
        q,
        k,
        v,
        scale,
        causal,
        align,
        cu_seqlens_q,
        cu_seqlens_k,
        options,
        out_dtype if out_dtype is None else dtype_name(out_dtype),
        return_lse,
        out,
        lse,
        kernel,
    )


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_size: tuple[int, int] = _BLOCK_SIZE,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    kv_starts: Array | None = None,
    page_table: Array | None = None,
    q_offset: int = 0,
    k_offset: int = 0,
    out_dtype: object = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_d_bias: bool = False,
    return_d_sinks: bool = False,
    into: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(dq, dk, dv), from the (out, lse) that `attention` gave with the same options and seed.

    `d_out` has the shape and dtype of `out`, and `d_lse` those of `lse`. With `return_d_bias` and
    `return_d_sinks` those gradients follow, in float32 and with their inputs' shapes. `into` has
    an array to write, or None, for each result: views of one fused array will do.

    The weights are exp(s - lse). So given the merged (out, lse) of a longer sequence, a shard of
    its keys gets their dk and dv, and their term of dq. With `deterministic` the results repeat
    bit for bit, as they always do on the CPU. A `QuantizedKV` and `page_table` are refused.
    """
    name = "attention_backward"
    if dropout and seed is None:
        raise InvalidValueError(f"{name}: dropout needs the seed that the forward pass had")
    count = 3 + bool(return_d_bias) + bool(return_d_sinks)
    if into is None:
        into = (None,) * count
    elif not isinstance(into, tuple | list) or len(into) != count:
        raise InvalidValueError(f"{name}: into must be a tuple of {count} arrays or None")
    options = (
        *_pair(name, "window", window, "integers or None"),
        *_pair(name, "block_size", block_size, "integers"),
        *(softcap, alibi_slopes, sinks, bias, mask, block_mask, dropout, seed),
        *(q_lengths, kv_lengths, kv_starts, q_offset, k_offset),
        *(page_table, num_splits, batch_invariant, deterministic),
    )
    return call(
        "attention_backward",
        *(q, k, v, scale, causal, align, cu_seqlens_q, cu_seqlens_k, options),
        None if out_dtype is None else dtype_name(out_dtype),
        *(d_out, out, lse, d_lse, *into[:3]),
        *(return_d_bias, into[3] if return_d_bias else None),
        *(return_d_sinks, into[-1] if return_d_sinks else None),
        kernel,
    )


def attention_probs(
    q: Array,
    k: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_size: tuple[int, int] = _BLOCK_SIZE,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    kv_starts: Array | None = None,
    page_table: Array | None = None,
    q_offset: int = 0,
    k_offset: int = 0,
    out_dtype: object = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The [B, H, Sq, Sk] weights that `attention` applies to its values, after dropout.

    Hidden weights, and those outside a sequence, are 0. A packed batch needs `out=`, whose last two
    sizes hold its longest sequence. A `QuantizedKV`, `page_table`, `num_splits` and
    `batch_invariant` are refused.
    """
    name = "attention_probs"
    options = (
        *_pair(name, "window", window, "integers or None"),
        *_pair(name, "block_size", block_size, "integers"),
        *(softcap, alibi_slopes, sinks, bias, mask, block_mask, dropout, seed),
        *(q_lengths, kv_lengths, kv_starts, q_offset, k_offset),
        *(page_table, num_splits, batch_invariant, deterministic),
    )
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    return call(
        "attention_probs",
        q,
        k,
        scale,
        causal,
        align,
        cu_seqlens_q,
        cu_seqlens_k,
        options,
        dtype,
        out,
        kernel,
    )


def matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Array | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """activation(alpha * a @ b + bias) + beta * out, for a [..., M, K], b [..., K, N] and bias [N].

    On each batch axis one size must divide the other, and the smaller side repeats in runs: sizes
    2 and 6 use matrices 0, 0, 0, 1, 1, 1. `activation` is one of `gated`'s, except "swiglu_oai".
    A `beta` other than 0 needs `out=`.

    Sums are float32. A float32 operand beside a 16-bit one gives float32, and is used as it is
    unless `precision` lets it be rounded: to "tf32", or with "narrow" to its partner's dtype.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    return call("matmul", a, b, alpha, beta, bias, activation, dtype, precision, out, kernel)


def linear(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """x @ weight.T + bias, for x [..., K], weight [N, K] and bias [N]. The rest is `matmul`'s.

    The weight may be a `GgufWeight` or an `Exl3Weight`. The result then has x's dtype, or float32.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if isinstance(weight, QuantizedWeight):
        return call("quantized_linear", x, *weight._parts, bias, dtype, precision, out, kernel)
    return call("linear", x, weight, bias, dtype, precision, out, kernel)


def gated_linear(
    x: Array,
    w_gate: Array | QuantizedWeight,
    w_up: Array | QuantizedWeight,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`gated` of x @ w_gate.T and x @ w_up.T, for x [..., K] and weights [N, K].

    The weights may be halves of one array, or its even and odd rows, or be two quantized weights
    of one format. `out_dtype` and `precision` are `matmul`'s.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if isinstance(w_gate, QuantizedWeight) or isinstance(w_up, QuantizedWeight):
        options = activation, alpha, limit, dtype, precision, out, kernel
        return call("quantized_gated_linear", x, *parts_of_pair(w_gate, w_up), *options)
    return call(
        "gated_linear", x, w_gate, w_up, activation, alpha, limit, dtype, precision, out, kernel
    )


def hadamard(
    x: Array,
    *,
    block: int | None = None,
    scale: float = 1.0,
    pre: Array | None = None,
    post: Array | None = None,
    transpose: bool = False,
    base: Array | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """post * (scale / sqrt(block)) * H (pre * x), for each run of `block` along the last axis.

    `block` defaults to the whole axis, and `pre` and `post` are as long as that axis. `out` may be
    x itself.

    A `block` of m times a power of two takes the Kronecker product of an m x m matrix with
    Sylvester's: `base`, or a built-in one if m is 12, 20 or 28. `transpose` applies H's transpose,
    which undoes H.
    """
    return call("hadamard", x, block, scale, pre, post, transpose, base, out, kernel)


def hadamard_pair(
    x1: Array,
    x2: Array,
    *,
    block: int | None = None,
    scale: float = 1.0,
    pre: Sequence[Array | None] = _NEITHER,
    post: Sequence[Array | None] = _NEITHER,
    transpose: bool = False,
    base: Array | None = None,
    out: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> tuple[Array, Array]:
    """`hadamard` of two arrays in one launch. `pre`, `post` and `out` are pairs."""
    pre1, pre2 = _pair("hadamard_pair", "pre", pre)
    post1, post2 = _pair("hadamard_pair", "post", post)
    out1, out2 = _pair("hadamard_pair", "out", out)
    results: tuple[Array, Array] = call(
        "hadamard_pair",
        x1,
        x2,
        block,
        scale,
        pre1,
        pre2,
        post1,
        post2,
        transpose,
        base,
        out1,
        out2,
        kernel,
    )
    return results


def hadamard_quantize(
    x: Array,
    dtype: object,
    *,
    block: int | None = None,
    pre: Array | None = None,
    out: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> tuple[Array, Array]:
    """`hadamard` of x [..., N], quantized in the same pass, as (values, scales).

    `dtype` is int8 or float8_e4m3fn (also "fp8"). `scales` is float32 [..., N / block], and each
    block of the transform is its values times its scale. `out` is a pair.
    """
    values, scales = _pair("hadamard_quantize", "out", out)
    results: tuple[Array, Array] = call(
        "hadamard_quantize", x, dtype_name(dtype), block, pre, values, scales, kernel
    )
    return results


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


def merge_attention(
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    out_dtype: object = None,
    out: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> tuple[Array, Array]:
    """(out, lse) of attention over all keys, from its results over up to 32 disjoint sets of them.

    `outs` and `lses` are lists, or arrays stacked on a new first axis. A row of a part whose lse is
    -inf is not read. Parts of different dtypes give float32. `out` is a pair.
    """
    parts = _parts("merge_attention", "outs", outs), _parts("merge_attention", "lses", lses)
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    results: tuple[Array, Array] = call(
        "merge_attention", *parts, dtype, *_pair("merge_attention", "out", out), kernel
    )
    return results


def _parts(operation: str, name: str, arrays: Iterable[Array]) -> tuple[Array, ...]:
    try:
        return tuple(arrays)
    except TypeError as error:
        raise DTypeError(f"{operation}: {name} must be a sequence of arrays: {error}") from None
