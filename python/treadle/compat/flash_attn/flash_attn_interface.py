"""flash-attn's attention functions. Callers inspect their signatures, so each is spelled out.

They return out, or with `return_attn_probs` (out, lse, S_dmask). Results repeat bit for bit, and
with `deterministic` their gradients do too. No kernel relies on a `max_seqlen`.
"""

from collections.abc import Sequence
from typing import Any

import treadle
from treadle._errors import InvalidValueError, UnsupportedError
from treadle._frameworks import Array
from treadle.compat.flash_attn._caches import lengths_of, page_table_of, positions_after, slots_of
from treadle.compat.flash_attn._calls import (
    Length,
    attend,
    attend_as_version_1,
    mark_empty_rows,
    unstack,
    window_of,
)


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [B, Sq, H, D], and k and v are [B, Sk, Hk, D]. Masks are aligned bottom right."""
    return attend(
        (q, k, v),
        dropout_p,
        return_attn_probs,
        scale=softmax_scale,
        causal=causal,
        window=window_of(window_size),
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D]."""
    q, k, v = unstack(qkv, "qkv", 3)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [B, Sk, 2, Hk, D]."""
    k, v = unstack(kv, "kv", 2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """q is [Tq, H, D], and k and v are [Tk, Hk, D], or with `block_table` pages of any size."""
    keys = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        if dropout_p and return_attn_probs:
            raise UnsupportedError("flash_attn_varlen_func: S_dmask of pages is not supported")
        keys = {"page_table": block_table, "kv_lengths": cu_seqlens_k[1:] - cu_seqlens_k[:-1]}
    return attend(
        (q, k, v),
        dropout_p,
        return_attn_probs,
        (max_seqlen_q, max_seqlen_k),
        cu_seqlens_q=cu_seqlens_q,
        **keys,
        scale=softmax_scale,
        causal=causal,
        window=window_of(window_size),
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [T, 3, H, D]."""
    q, k, v = unstack(qkv, "qkv", 3)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [Tk, 2, Hk, D]."""
    k, v = unstack(kv, "kv", 2)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Length | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v to the caches from `cache_seqlens` on, and attends to all that they then hold.

    The caches are [B or more, S, Hk, D], or with `block_table` pages of any size. Returns out, or
    (out, lse). q and `cache_seqlens` are left as they are.
    """
    window, lengths = window_of(window_size), lengths_of(cache_seqlens, q)
    table = page_table_of(cache_batch_idx, block_table)
    if table is None:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]

    if any(x is not None for x in (k, v, rotary_cos, rotary_sin)):
        if k is None or v is None or lengths is None:
            raise InvalidValueError(
                "flash_attn_with_kvcache: appending, and rotary embedding, need all of k, v and "
                "cache_seqlens"
            )
        positions = positions_after(lengths, k.shape[1])
        rotary: dict[str, Any] = {}
        if rotary_cos is not None or rotary_sin is not None:
            rotary = {"cos": rotary_cos, "sin": rotary_sin, "interleaved": rotary_interleaved}
            steps = q.shape[1] if causal or window else 1
            q_positions = positions if steps == k.shape[1] else positions_after(lengths, steps)
            q = treadle.rope(q, positions=q_positions, **rotary)
            rotary["positions"] = positions
        treadle.cache_append(k, v, k_cache, v_cache, slots_of(positions, table, k_cache), **rotary)
        lengths = lengths + k.shape[1]
    elif lengths is None and table is not None:
        lengths = lengths_of(table.shape[-1] * k_cache.shape[1], q)

    results = treadle.attention(
        q,
        k_cache,
        v_cache,
        scale=softmax_scale,
        causal=causal,
        window=window,
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
        kv_lengths=lengths,
        kv_starts=cache_leftpad,
        page_table=table,
        num_splits=num_splits or None,
        return_lse=return_softmax_lse,
    )
    return (results[0], mark_empty_rows(results[1])) if return_softmax_lse else results


# ---- flash-attn 1, whose causal mask is aligned top left ----


def flash_attn_unpadded_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """q is [Tq, H, D], and k and v are [Tk, H, D]."""
    return attend_as_version_1(
        (q, k, v),
        dropout_p,
        return_attn_probs,
        (max_seqlen_q, max_seqlen_k),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        scale=softmax_scale,
        causal=causal,
        deterministic=deterministic,
    )


def flash_attn_unpadded_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: Length,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """qkv is [T, 3, H, D]."""
    q, k, v = unstack(qkv, "qkv", 3)
    return flash_attn_unpadded_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        return_attn_probs,
        deterministic,
    )


def flash_attn_unpadded_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """kv is [Tk, 2, H, D]."""
    k, v = unstack(kv, "kv", 2)
    return flash_attn_unpadded_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        return_attn_probs,
        deterministic,
    )
