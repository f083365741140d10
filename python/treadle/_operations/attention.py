"""Attention, its gradients and weights, and the merging of its results."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle._calls import call
from treadle._errors import InvalidValueError
from treadle._frameworks import Array, dtype_name
from treadle._operations.arguments import as_outputs, as_pair, as_parts
from treadle._quantized import QuantizedKV

_BLOCK_SIZE = (128, 128)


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
        options = _options(
            "attention", window, block_size, softcap, alibi_slopes, sinks, bias, mask, block_mask,
            dropout, seed, q_lengths, kv_lengths, kv_starts, q_offset, k_offset, page_table,
            num_splits, batch_invariant, deterministic,
        )  # fmt: skip
    lse = None
    if return_lse and isinstance(out, tuple | list):
        out, lse = as_pair("attention", "out", out)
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
    into = as_outputs(name, into, 3 + bool(return_d_bias) + bool(return_d_sinks))
    options = _options(
        name, window, block_size, softcap, alibi_slopes, sinks, bias, mask, block_mask, dropout,
        seed, q_lengths, kv_lengths, kv_starts, q_offset, k_offset, page_table, num_splits,
        batch_invariant, deterministic,
    )  # fmt: skip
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
    options = _options(
        name, window, block_size, softcap, alibi_slopes, sinks, bias, mask, block_mask, dropout,
        seed, q_lengths, kv_lengths, kv_starts, q_offset, k_offset, page_table, num_splits,
        batch_invariant, deterministic,
    )  # fmt: skip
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


def _options(
    operation: str, window: object, block_size: object, *others: object
) -> tuple[Any, ...]:
    """The rarer options, as `read_attention_options` in the extension module takes them."""
    left, right = as_pair(operation, "window", window, "integers or None")
    return left, right, *as_pair(operation, "block_size", block_size, "integers"), *others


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
    parts = as_parts("merge_attention", "outs", outs), as_parts("merge_attention", "lses", lses)
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    results: tuple[Array, Array] = call(
        "merge_attention", *parts, dtype, *as_pair("merge_attention", "out", out), kernel
    )
    return results


def merge_attention_backward(
    d_out: Array,
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    d_lse: Array | None = None,
    into: Sequence[Sequence[Array | None] | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(d_outs, d_lses) of `merge_attention`: two tuples, with an array like each part's.

    A row of a part whose lse is -inf is not read, and gets zeros. `into` is a pair of such tuples.
    """
    name = "merge_attention_backward"
    parts, sums = as_parts(name, "outs", outs), as_parts(name, "lses", lses)
    count = len(parts)
    d_outs, d_lses = as_pair(name, "into", into, "tuples or None")
    outputs = (
        *as_outputs(name, d_outs, count, "into[0]"),
        *as_outputs(name, d_lses, count, "into[1]"),
    )
    results = call("merge_attention_backward", d_out, parts, sums, d_lse, outputs, kernel)
    is_plan = isinstance(kernel, tuple)  # for `explain`
    return results if is_plan else (results[:count], results[count:])
