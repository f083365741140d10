"""flash-attn's attention functions. Callers inspect their signatures, so each is spelled out.

They return out, or with `return_attn_probs` (out, lse, S_dmask). Results repeat bit for bit
whatever `deterministic` is, and no kernel relies on a `max_seqlen`.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from treadle._errors import UnsupportedError, refuse_options
from treadle._frameworks import Array
from treadle.compat.flash_attn._calls import Length, attend, attend_as_version_1, unstack, window_of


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
    """q is [Tq, H, D], and k and v are [Tk, Hk, D]. `block_table` is refused."""
    if block_table is not None:
        refuse_options("flash_attn_varlen_func", block_table=True)
    return attend(
        (q, k, v),
        dropout_p,
        return_attn_probs,
        (max_seqlen_q, max_seqlen_k),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        scale=softmax_scale,
        causal=causal,
        window=window_of(window_size),
        softcap=softcap or None,
        alibi_slopes=alibi_slopes,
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


def flash_attn_with_kvcache(*_: object, **__: object) -> NoReturn:
    """Is refused. The name exists because programs import it whether or not they call it."""
    raise UnsupportedError("flash_attn_with_kvcache: appending to a KV cache is not supported")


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
