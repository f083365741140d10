"""Attention as its definition reads: scores, a mask, a softmax, a weighted sum."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, moved, namespace, to_numpy

_SCORES_AT_ONCE = 1 << 23  # bounds the memory of long cases


@dataclass(frozen=True)
class _Scoring:
    scale: float
    causal: bool
    align: str
    dtype: str

    def last_keys(self, rows: Array, queries: int, keys: int) -> Array:
        """The last key that each of the given query rows sees."""
        if not self.causal:
            return np.full(len(rows), keys - 1)
        return rows + {"bottom_right": keys - queries, "top_left": 0}[self.align]


def _attend(
    q: Array, k: Array, v: Array, last_keys: Array, scale: float, step: Rounding
) -> tuple[Array, Array]:
    """(out, lse) for q [..., Sq, D], k [..., Sk, D] and v [..., Sk, Dv]."""
    xp = namespace(q)
    visible = moved(np.arange(k.shape[-2]), q) <= moved(last_keys, q)[:, None]
    scores = xp.where(visible, step(step(q @ k.swapaxes(-1, -2)) * scale), -math.inf)
    top = xp.amax(scores, -1) if k.shape[-2] else scores.sum(-1)
    top = xp.where(top == -math.inf, 0.0, top)
    weights = xp.exp(scores - top[..., None])
    total = weights.sum(-1)
    weights = step(weights / xp.where(total == 0, 1.0, total)[..., None])
    return step(weights @ v), top + xp.log(total)


def _dense(q: Array, k: Array, v: Array, rows: Array, scoring: _Scoring) -> tuple[Expected, Array]:
    """The given query rows of a dense batch: out as [B, rows, H, Dv], lse as [B, H, rows]."""
    xp = namespace(q)
    batch, queries, heads, _ = q.shape
    last_keys = scoring.last_keys(rows, queries, k.shape[1])
    kv_heads = moved(np.arange(heads) * k.shape[2] // max(heads, 1), q)
    q = float64(q[:, moved(rows, q)]).swapaxes(1, 2)
    k, v = (float64(x).swapaxes(1, 2)[:, kv_heads] for x in (k, v))
    stride = max(1, _SCORES_AT_ONCE // max(1, batch * heads * k.shape[2]))
    chunks = [slice(start, start + stride) for start in range(0, max(1, len(rows)), stride)]
    lses = []

    def formula(step: Rounding) -> Array:
        parts = [_attend(q[:, :, c], k, v, last_keys[c], scoring.scale, step) for c in chunks]
        lses.append(xp.concatenate([lse for _, lse in parts], 2))
        return xp.concatenate([out for out, _ in parts], 2)

    out = expect(formula, scoring.dtype)
    # The first evaluation is the exact one.
    return Expected(out.exact.swapaxes(1, 2), out.allowed.swapaxes(1, 2), out.dtype), lses[0]


def _packed(
    q: Array, k: Array, v: Array, rows: Array, scoring: _Scoring, offsets: list[list[int]]
) -> tuple[Expected, Array]:
    """The given query rows of a packed batch: out as [rows, H, Dv], lse as [H, rows]."""
    exact = moved(np.zeros((len(rows), q.shape[1], v.shape[2])), q)
    allowed = moved(np.zeros((len(rows), q.shape[1])), q)
    lse = moved(np.full((q.shape[1], len(rows)), -math.inf), q)
    for (start, stop), key_range in zip(*map(pairwise, offsets), strict=True):
        inside = np.flatnonzero((start <= rows) & (rows < stop))
        if len(inside) == 0:
            continue
        keys = slice(*key_range)
        sequence = q[None, start:stop], k[None, keys], v[None, keys]
        out, sums = _dense(*sequence, rows[inside] - start, scoring)
        places = moved(inside, q)
        exact[places], allowed[places], lse[:, places] = out.exact[0], out.allowed[0], sums[0]
    return Expected(exact, allowed, scoring.dtype), lse


def attention_with_lse(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    out_dtype: object = None,
    rows: Array = None,
) -> tuple[Expected, Expected]:
    """What to expect of (out, lse); with `rows`, of only those indices along the query axis.

    Each lse is held to the float32 tolerance times (1 + its magnitude + its head's mean magnitude).
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scoring = _Scoring(scale, causal, align, dtype_name(out_dtype or q.dtype))
    rows = np.arange(q.shape[-3]) if rows is None else to_numpy(rows).astype(np.int64)
    if cu_seqlens_q is None:
        out, lse = _dense(q, k, v, rows, scoring)
    else:
        both = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        out, lse = _packed(q, k, v, rows, scoring, [to_numpy(x).tolist() for x in both])

    xp = namespace(lse)
    sizes = xp.where(xp.isfinite(lse), abs(lse), 0.0)
    mean = sizes.sum(-1)[..., None] / max(1, len(rows))
    return out, Expected(lse, FLOAT32_TOLERANCE * (1 + sizes + mean), "float32")


def attention(q: Array, k: Array, v: Array, **options: Any) -> Expected:
    """What to expect of out. Takes the options of `attention_with_lse`."""
    return attention_with_lse(q, k, v, **options)[0]
