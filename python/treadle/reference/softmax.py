"""Attention as its definition reads: each sequence's weights, times its values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, moved, namespace, to_numpy
from .scoring import Part, Scoring

_SCORES_AT_ONCE = 1 << 23  # bounds the memory of long cases


@dataclass(frozen=True)
class _Group:
    """Sequences with the same lengths, and where they lie in tensors that have a batch axis."""

    sequences: Array
    batch: slice
    queries: range
    keys: range
    kv_start: int = 0


def _groups(
    q: Array,
    k: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    q_lengths: Array,
    kv_lengths: Array,
    kv_starts: Array,
) -> Iterator[_Group]:
    if cu_seqlens_q is not None:
        both = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        spans = [[range(*pair) for pair in pairwise(to_numpy(x).tolist())] for x in both]
    elif q_lengths is kv_lengths is kv_starts is None:
        yield _Group(np.arange(len(q)), slice(None), range(q.shape[1]), range(k.shape[1]))
        return
    else:
        spans = [[range(x.shape[1])] * len(q) for x in (q, k)]

    q_ends, k_ends, starts = (
        [None] * len(spans[0]) if x is None else to_numpy(x).tolist()
        for x in (q_lengths, kv_lengths, kv_starts)
    )
    for b, (queries, keys) in enumerate(zip(*spans, strict=True)):
        batch = slice(b, b + 1) if cu_seqlens_q is None else slice(None)
        yield _Group(np.array([b]), batch, queries[: q_ends[b]], keys[: k_ends[b]], starts[b] or 0)


def _operands(
    q: Array, keyed: list[Array], rows: Array, group: _Group
) -> tuple[Part, Array, list[Array]]:
    """The given rows of a group's q, and its k or v for each of q's heads, as [B, H, tokens, D]."""
    heads = q.shape[2]
    kv_heads = moved(np.arange(heads) * keyed[0].shape[2] // max(heads, 1), q)
    keys = slice(group.keys.start + group.kv_start, group.keys.stop)
    counts = len(group.queries), len(group.keys)
    return (
        Part(
            group.sequences,
            rows - group.queries.start,
            np.arange(group.kv_start, counts[1]),
            *counts,
        ),
        float64(q[group.batch][:, moved(rows, q)]).swapaxes(1, 2),
        [float64(x[group.batch, keys]).swapaxes(1, 2)[:, kv_heads] for x in keyed],
    )


def _attend(
    q: Array, k: Array, v: Array, rows: Array, group: _Group, scoring: Scoring
) -> tuple[Expected, Array]:
    """The given rows of a group: out as [B, H, rows, Dv], and lse as [B, H, rows]."""
    xp = namespace(q)
    dtype, heads = dtype_name(q.dtype), q.shape[2]
    part, q, (k, v) = _operands(q, [k, v], rows, group)
    stride = max(1, _SCORES_AT_ONCE // max(1, len(q) * heads * k.shape[2]))
    lses = []

    def formula(step: Rounding) -> Array:
        outs, sums = [], []
        for start in range(0, len(rows), stride):
            chunk = slice(start, start + stride)
            some = replace(part, queries=part.queries[chunk])
            weights, lse = scoring.weights(q[:, :, chunk], k, some, step)
            outs.append(step(weights @ v))
            sums.append(lse)
        lses.append(xp.concatenate(sums, 2))
        return xp.concatenate(outs, 2)

    # The first evaluation is the exact one.
    return expect(formula, dtype), lses[0]


def attention_with_lse(
    q: Array,
    k: Array,
    v: Array,
    *,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    q_lengths: Array = None,
    kv_lengths: Array = None,
    kv_starts: Array = None,
    out_dtype: object = None,
    rows: Array = None,
    **options: Any,
) -> tuple[Expected, Expected]:
    """What to expect of (out, lse); with `rows`, of only those indices along the query axis.

    Each lse is held to the float32 tolerance times (1 + its magnitude + its head's mean magnitude).
    """
    xp = namespace(q)
    scoring = Scoring(**options)
    rows = np.arange(q.shape[-3]) if rows is None else to_numpy(rows).astype(np.int64)
    if cu_seqlens_q is not None:
        q, k, v = q[None], k[None], v[None]

    shape = len(q), q.shape[2], len(rows)
    exact, allowed = moved(np.zeros((*shape, v.shape[3])), q), moved(np.zeros(shape), q)
    lse = moved(np.full(shape, -math.inf), q)
    for group in _groups(q, k, cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts):
        inside = np.flatnonzero((group.queries.start <= rows) & (rows < group.queries.stop))
        if len(inside) > 0:
            result, sums = _attend(q, k, v, rows[inside], group, scoring)
            places = group.batch, slice(None), moved(inside, q)
            exact[places], allowed[places], lse[places] = result.exact, result.allowed, sums

    exact, allowed = exact.swapaxes(1, 2), allowed.swapaxes(1, 2)
    if cu_seqlens_q is not None:
        exact, allowed, lse = exact[0], allowed[0], lse[0]
    out = Expected(exact, allowed, dtype_name(q.dtype)).stored_as(dtype_name(out_dtype or q.dtype))
    sizes = xp.where(xp.isfinite(lse), abs(lse), 0.0)
    mean = sizes.sum(-1)[..., None] / max(1, len(rows))
    return out, Expected(lse, FLOAT32_TOLERANCE * (1 + sizes + mean), "float32")


def attention(q: Array, k: Array, v: Array, **options: Any) -> Expected:
    """What to expect of out. Takes the options of `attention_with_lse`."""
    return attention_with_lse(q, k, v, **options)[0]


def attention_probs(
    q: Array,
    k: Array,
    *,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    q_lengths: Array = None,
    kv_lengths: Array = None,
    kv_starts: Array = None,
    out_dtype: object = None,
    sizes: tuple[int, int] | None = None,
    **options: Any,
) -> Expected:
    """What to expect of the weights. `sizes` are their last two, if not q's and k's tokens.

    No weight feeds a product, so they are held to the float32 rule, plus one rounding.
    """
    scoring = Scoring(**options)
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if cu_seqlens_q is not None:
        q, k = q[None], k[None]
    exact = moved(np.zeros((batch, q.shape[2], *(sizes or (q.shape[1], k.shape[1])))), q)
    for group in _groups(q, k, cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts):
        rows = np.arange(group.queries.start, group.queries.stop)
        part, queries, (keys,) = _operands(q, [k], rows, group)
        with np.errstate(all="ignore"):
            weights, _ = scoring.weights(queries, keys, part, lambda x: x)
        inside = slice(len(rows)), slice(group.kv_start, len(group.keys))
        exact[moved(group.sequences, q), :, *inside] = weights
    return expect(lambda _: exact, "float32").stored_as(dtype_name(out_dtype or q.dtype))
