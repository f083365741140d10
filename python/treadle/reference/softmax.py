"""Attention as its definition reads: each sequence's weights, times its values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from treadle._quantized import QuantizedKV

from .accuracy import FLOAT32_TOLERANCE, RELATIVE_ROUNDING, Expected, Rounding, expect
from .arrays import Array, by_groups, dtype_name, float64, moved, namespace, to_numpy
from .caches import head_dim, is_rotated, rotate, stored
from .scoring import Part, Scoring

Cache = Array | QuantizedKV

_SCORES_AT_ONCE = 1 << 23  # bounds the memory of long cases


@dataclass(frozen=True)
class _Group:
    """Sequences with the same lengths, and where they lie in a q that has a batch axis."""

    sequences: Array
    batch: slice
    queries: range
    keys: range  # those from `kv_starts` on, counted from the sequence's first
    key_count: int
    key_index: Any  # picks those keys from k or v, as [B, keys, Hk, D]


def _groups(
    q: Array,
    k: Cache,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    q_lengths: Array,
    kv_lengths: Array,
    kv_starts: Array,
    page_table: Array = None,
) -> Iterator[_Group]:
    k = k.values if isinstance(k, QuantizedKV) else k
    tokens = k.shape[-3]
    packed = cu_seqlens_q is not None
    if not packed and q_lengths is kv_lengths is kv_starts is None:
        yield _Group(np.arange(len(q)), slice(None), range(q.shape[1]), range(tokens), tokens, ...)
        return
    if packed:
        both = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        spans = [[range(*pair) for pair in pairwise(to_numpy(x).tolist())] for x in both]
    else:
        spans = [[range(count)] * len(q) for count in (q.shape[1], tokens)]
    if page_table is not None:
        page_table = to_numpy(page_table).astype(np.int64)
        spans[1] = [range(page_table.shape[1] * tokens)] * len(page_table)

    q_ends, k_ends, starts = (
        [None] * len(spans[0]) if x is None else to_numpy(x).tolist()
        for x in (q_lengths, kv_lengths, kv_starts)
    )
    for b, (queries, span) in enumerate(zip(*spans, strict=True)):
        count = len(span[: k_ends[b]])
        keys = range(count)[starts[b] :]
        batch = slice(None) if packed else slice(b, b + 1)
        index: Any
        if page_table is not None:
            entries, places = np.divmod(np.arange(keys.start, keys.stop), tokens)
            index = tuple(moved(np.stack([page_table[b, entries], places])[:, None], k))
        else:
            index = None if packed else batch, slice(span.start + keys.start, span.start + count)
        yield _Group(np.array([b]), batch, queries[: q_ends[b]], keys, count, index)


def _operands(
    q: Array, caches: list[Cache], rows: Array, group: _Group
) -> tuple[Part, Array, list[Array]]:
    """The given rows of a group's q, and its k or v, as [B, heads, tokens, D]."""
    keys = np.arange(group.keys.start, group.keys.stop)
    return (
        Part(
            group.sequences, rows - group.queries.start, keys, len(group.queries), group.key_count
        ),
        float64(q[group.batch][:, moved(rows, q)]).swapaxes(1, 2),
        [stored(cache, group.key_index).swapaxes(1, 2) for cache in caches],
    )


def _score_noise(q: Array, k: Array, scale: float | None, dtype: str) -> Array:
    """For each row of q, how far its scores may move when q and k are rounded to `dtype`.

    A product moves by at most two roundings. Twice that is allowed of their root sum of squares,
    which for independent roundings is over six standard deviations.
    """
    xp = namespace(q)
    squares = by_groups(q**2, xp.where(xp.isfinite(k), k, 0.0).swapaxes(-1, -2) ** 2)
    largest = xp.amax(squares, -1) if k.shape[-2] else squares.sum(-1)
    factor = q.shape[-1] ** -0.5 if scale is None else abs(scale)
    return 4 * RELATIVE_ROUNDING[dtype] * factor * xp.sqrt(largest)


def _attend(
    q: Array, keys: Cache, values: Cache, rows: Array, group: _Group, scoring: Scoring
) -> tuple[Expected, Array, Array | None]:
    """The given rows of a group: out as [B, H, rows, Dv], then lse and its noise as [B, H, rows].

    For a quantized cache the plain formula also rounds the rotated q and the decoded k and v.
    """
    xp = namespace(q)
    dtype, heads = dtype_name(q.dtype), q.shape[2]
    part, q, (k, v) = _operands(q, [keys, values], rows, group)
    q = rotate(q) if is_rotated(keys) else q
    stride = max(1, _SCORES_AT_ONCE // max(1, len(q) * heads * k.shape[2]))
    chunks = [slice(start, start + stride) for start in range(0, len(rows), stride)]
    lses = []

    def formula(step: Rounding) -> Array:
        queries = step(q) if is_rotated(keys) else q
        decoded_k = step(k) if isinstance(keys, QuantizedKV) else k
        decoded_v = step(v) if isinstance(values, QuantizedKV) else v
        outs, sums = [], []
        for chunk in chunks:
            some = replace(part, queries=part.queries[chunk])
            weights, lse = scoring.weights(queries[:, :, chunk], decoded_k, some, step)
            out = by_groups(weights, decoded_v)
            outs.append(step(rotate(out) if is_rotated(values) else out))
            sums.append(lse)
        lses.append(xp.concatenate(sums, 2))
        return xp.concatenate(outs, 2)

    noise = None
    if isinstance(keys, QuantizedKV):
        noises = [_score_noise(q[:, :, chunk], k, scoring.scale, dtype) for chunk in chunks]
        noise = xp.concatenate(noises, 2)

    # The first evaluation is the exact one.
    return expect(formula, dtype), lses[0], noise


def attention_with_lse(
    q: Array,
    k: Cache,
    v: Cache,
    *,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    q_lengths: Array = None,
    kv_lengths: Array = None,
    kv_starts: Array = None,
    page_table: Array = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    out_dtype: object = None,
    rows: Array = None,
    **options: Any,
) -> tuple[Expected, Expected]:
    """What to expect of (out, lse); with `rows`, of only those indices along the query axis.

    Each lse is held to the float32 tolerance times (1 + its magnitude + its head's mean magnitude).
    With a quantized k it may also move as far as rounding q and k to 16 bits moves a score.
    """
    xp = namespace(q)
    scoring = Scoring(**options)
    rows = np.arange(q.shape[-3]) if rows is None else to_numpy(rows).astype(np.int64)
    if cu_seqlens_q is not None:
        q = q[None]

    shape = len(q), q.shape[2], len(rows)
    exact, allowed = moved(np.zeros((*shape, head_dim(v))), q), moved(np.zeros(shape), q)
    lse, slack = moved(np.full(shape, -math.inf), q), xp.zeros_like(allowed)
    layout = cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts, page_table
    for group in _groups(q, k, *layout):
        inside = np.flatnonzero((group.queries.start <= rows) & (rows < group.queries.stop))
        if len(inside) > 0:
            result, sums, noise = _attend(q, k, v, rows[inside], group, scoring)
            places = group.batch, slice(None), moved(inside, q)
            exact[places], allowed[places], lse[places] = result.exact, result.allowed, sums
            if noise is not None:
                slack[places] = noise

    exact, allowed = exact.swapaxes(1, 2), allowed.swapaxes(1, 2)
    if cu_seqlens_q is not None:
        exact, allowed, lse, slack = exact[0], allowed[0], lse[0], slack[0]
    out = Expected(exact, allowed, dtype_name(q.dtype)).stored_as(dtype_name(out_dtype or q.dtype))
    sizes = xp.where(xp.isfinite(lse), abs(lse), 0.0)
    mean = sizes.sum(-1)[..., None] / max(1, len(rows))
    return out, Expected(lse, FLOAT32_TOLERANCE * (1 + sizes + mean) + slack, "float32")


def attention(q: Array, k: Cache, v: Cache, **options: Any) -> Expected:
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
        q = q[None]
    exact = moved(np.zeros((batch, q.shape[2], *(sizes or (q.shape[1], k.shape[-3])))), q)
    for group in _groups(q, k, cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts):
        rows = np.arange(group.queries.start, group.queries.stop)
        part, queries, (keys,) = _operands(q, [k], rows, group)
        with np.errstate(all="ignore"):
            weights, _ = scoring.weights(queries, keys, part, lambda x: x)
        inside = slice(len(rows)), slice(group.keys.start, group.keys.stop)
        exact[moved(group.sequences, q), :, *inside] = weights
    return expect(lambda _: exact, "float32").stored_as(dtype_name(out_dtype or q.dtype))
