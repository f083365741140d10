"""Attention's gradients, by the chain rule on each sequence's weights.

`out` and `lse` are inputs like the others, and are taken as they are given.

Each score's gradient has the factor d_out . v - d_out . out, which for a row with one large weight
is a difference of nearly equal sums. So beyond the accuracy rule, that factor may be off by a few
float32 roundings of |d_out| |v|: where the exact gradient is 0, the rule alone would allow nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, RELATIVE_ROUNDING, Expected, Rounding, expect
from .arrays import Array, by_groups, dtype_name, float64, moved, namespace, rounded, to_numpy
from .scoring import Part, Scoring, _per_head, dropout_keeps
from .softmax import _SCORES_AT_ONCE, _Group, _groups, _operands

_CANCELLATION = 2.0**-21


def _norms(x: Array) -> Array:
    return namespace(x).sqrt((x**2).sum(-1))[..., None]


def _over_rows(scores: Array, rows: Array, kv_heads: int) -> Array:
    """scores.T @ rows, summed over the heads of each group."""
    batch, heads, count, _ = rows.shape
    folded = [
        x.reshape(batch, kv_heads, heads // kv_heads * count, x.shape[3]) for x in (scores, rows)
    ]
    return folded[0].swapaxes(-1, -2) @ folded[1]


class _Rows:
    """Some rows of a group, and all its keys. Arrays are float64 [B, heads, tokens, channels]."""

    def __init__(self, arrays: list[Array], rows: Array, group: _Group, scoring: Scoring) -> None:
        q, k, v, *others = arrays
        self.part, self.q, (self.k, self.v) = _operands(q, [k, v], rows, group)
        self.d_out, self.out, self.lse, self.d_lse = (
            _operands(x, [], rows, group)[1] for x in others
        )
        self.scoring = replace(scoring, dropout=0.0)
        self.scale = q.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
        self.kept = self._kept(scoring)

        # Under the given lse, a row's weights are this share of its own softmax.
        xp = namespace(q)
        softmax, own_lse = self.scoring.weights(self.q, self.k, self.part, lambda x: x)
        self.is_empty = self.lse == -math.inf
        self.share = xp.where(self.is_empty, 0.0, xp.exp(own_lse[..., None] - self.lse))
        self.weights = softmax * self.share
        self.d_lse = xp.where(self.is_empty, 0.0, self.d_lse)
        self.noise = (_CANCELLATION * self.kept * self.weights * _norms(self.d_out)) * _norms(
            self.v[:, np.arange(q.shape[2]) // (q.shape[2] // self.k.shape[1])]
        ).swapaxes(-1, -2)

    def _kept(self, scoring: Scoring) -> Any:
        if not scoring.dropout:
            return 1.0
        seed = scoring.seed if isinstance(scoring.seed, int) else to_numpy(scoring.seed).item()
        positions = self.part.queries + scoring.q_offset, self.part.keys + scoring.k_offset
        heads = self.q.shape[1]
        keeps = dropout_keeps(scoring.dropout, seed, self.part.sequences, heads, *positions)
        return float64(moved(keeps, self.q)) / (1 - scoring.dropout)

    def delta(self, step: Rounding) -> Array:
        return step((step(self.d_out) * self.out).sum(-1)[..., None] - self.d_lse)

    def d_scores(self, weights: Array, step: Rounding) -> Array:
        d_weights = step(step(by_groups(step(self.d_out), self.v.swapaxes(-1, -2))) * self.kept)
        return step(weights * step(d_weights - self.delta(step)))

    def gradients(self, weights: Array, step: Rounding) -> list[Array]:
        """dq, and these rows' terms of dk and dv, before their last rounding."""
        d_products = self.d_scores(weights, step)
        if softcap := self.scoring.softcap:
            scaled = step(step(by_groups(self.q, self.k.swapaxes(-1, -2))) * self.scale)
            tanh = step(namespace(scaled).tanh(scaled / softcap))
            d_products = step(d_products * (1 - tanh**2))
        d_products = step(d_products * self.scale)
        kv_heads = self.k.shape[1]
        return [
            by_groups(d_products, self.k),
            _over_rows(d_products, self.q, kv_heads),
            _over_rows(step(weights * self.kept), step(self.d_out), kv_heads),
        ]

    def plain_gradients(self, dtype: str) -> list[Array]:
        def step(x: Array) -> Array:
            return rounded(x, dtype)

        softmax, _ = self.scoring.weights(self.q, self.k, self.part, step)
        return self.gradients(step(softmax * self.share), step)

    def slack(self) -> list[Array]:
        """How far the noise may move each row of those three."""
        noise = abs(self.scale) * self.noise
        dk = _over_rows(noise, _norms(self.q), self.k.shape[1])
        return [by_groups(noise, _norms(self.k)), dk, 0 * dk]

    def d_sinks(self) -> tuple[Array, Array]:
        """Each row's term, and its noise."""
        xp = namespace(self.q)
        sinks = _per_head(self.scoring.sinks, self.part, self.q)
        weights = xp.where(self.is_empty, 0.0, xp.exp(sinks - self.lse))
        noise = _CANCELLATION * weights * _norms(self.d_out) * _norms(self.out)
        return -weights * self.delta(lambda x: x), noise


@dataclass
class _BroadcastSum:
    """The gradient of an input that is broadcast to the scores. It is float32 and feeds no product,
    so each element may be off by one rounding of its terms' sizes, and of their mean in its head.
    """

    shape: tuple[int, ...]
    sums: Array  # of the terms, their sizes and their noise: [3, B, H, Sq, Sk]

    @classmethod
    def of(cls, shape: tuple[int, ...], trailing: tuple[int, ...], like: Array) -> "_BroadcastSum":
        sizes = (1, 1, 1, 1, *shape, *trailing)[-4:]
        return cls(tuple(shape), moved(np.zeros((3, *sizes)), like))

    def add(self, terms: Array, noise: Array, part: Part) -> None:
        if math.prod(terms.shape) == 0:
            return
        added = namespace(terms).stack([terms, abs(terms), noise])
        places = [slice(None)] * 5
        for axis, indices in enumerate([part.sequences, None, part.queries, part.keys], 1):
            if self.sums.shape[axis] == 1:
                added = added.sum(axis)[(*[slice(None)] * axis, None)]
            elif indices is not None:
                places[axis] = slice(int(indices[0]), int(indices[-1]) + 1)
        self.sums[tuple(places)] += added

    def expected(self, dtype: str) -> Expected:
        exact, sizes, noise = self.sums
        mean = sizes.sum((2, 3))[..., None, None] / max(1, math.prod(sizes.shape[2:]))
        allowed = RELATIVE_ROUNDING.get(dtype, FLOAT32_TOLERANCE) * (sizes + mean) + noise
        allowed += np.finfo(np.float32).tiny
        return Expected(exact.reshape(self.shape), allowed.reshape(self.shape), "float32")


def _expected(exact: Array, plain: Array, slack: Array, dtype: str) -> Expected:
    evaluations = iter([exact, rounded(plain, dtype)])  # the order in which `expect` asks
    result = expect(lambda _: next(evaluations), dtype)
    return replace(result, allowed=result.allowed + slack[..., 0])


def _group_gradients(
    arrays: list[Array],
    group: _Group,
    scoring: Scoring,
    d_bias: _BroadcastSum | None,
    d_sinks: _BroadcastSum | None,
) -> list[Expected]:
    """A group's dq, dk and dv as [B, heads, tokens, channels]. Adds its terms to the other two."""
    q = arrays[0]
    xp, dtype = namespace(q), dtype_name(q.dtype)
    rows = np.arange(group.queries.start, group.queries.stop)
    stride = max(1, _SCORES_AT_ONCE // max(1, len(group.sequences) * q.shape[2] * len(group.keys)))
    chunks = []
    for start in range(0, len(rows), stride):
        some = _Rows(arrays, rows[start : start + stride], group, scoring)
        exact = some.gradients(some.weights, lambda x: x)
        plain = exact if dtype == "float32" else some.plain_gradients(dtype)
        chunks.append([exact, plain, some.slack()])
        if d_bias is not None:
            d_bias.add(some.d_scores(some.weights, lambda x: x), some.noise, some.part)
        if d_sinks is not None:
            d_sinks.add(*some.d_sinks(), some.part)

    def joined(kind: int, gradient: int) -> Array:
        parts = [chunk[kind][gradient] for chunk in chunks]
        return xp.concatenate(parts, 2) if gradient == 0 else sum(parts)

    return [_expected(joined(0, at), joined(1, at), joined(2, at), dtype) for at in range(3)]


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array = None,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    q_lengths: Array = None,
    kv_lengths: Array = None,
    kv_starts: Array = None,
    deterministic: bool = False,
    out_dtype: object = None,
    return_d_bias: bool = False,
    return_d_sinks: bool = False,
    **options: Any,
) -> tuple[Expected, ...]:
    """What to expect of dq, dk and dv, and then of d_bias and d_sinks if they are asked for."""
    xp, dtype = namespace(q), dtype_name(q.dtype)
    scoring = Scoring(**options)
    d_lse = xp.zeros_like(lse) if d_lse is None else d_lse
    by_query = [q, d_out, out, *(x.swapaxes(-1, -2)[..., None] for x in (lse, d_lse))]
    if cu_seqlens_q is not None:
        by_query = [x[None] for x in by_query]
    arrays = [by_query[0], k, v, *by_query[1:]]

    # Each row's allowed error follows its exact channels.
    results = [moved(np.zeros((*x.shape[:-1], x.shape[-1] + 1)), q) for x in arrays[:3]]
    d_bias = _BroadcastSum.of(scoring.bias.shape, (), q) if return_d_bias else None
    d_sinks = _BroadcastSum.of(scoring.sinks.shape, (1, 1), q) if return_d_sinks else None
    for group in _groups(
        arrays[0], k, cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts
    ):
        if len(group.sequences) * len(group.queries) * q.shape[-2] == 0:
            continue
        with np.errstate(all="ignore"):
            gradients = _group_gradients(arrays, group, scoring, d_bias, d_sinks)
        queries = group.batch, slice(group.queries.start, group.queries.stop)
        places = queries, group.key_index, group.key_index
        for result, place, gradient in zip(results, places, gradients, strict=True):
            both = xp.concatenate([gradient.exact, gradient.allowed[..., None]], -1)
            result[place] = both.swapaxes(1, 2)

    if cu_seqlens_q is not None:
        results[0] = results[0][0]
    return (
        *(Expected(result[..., :-1], result[..., -1], dtype) for result in results),
        *([d_bias.expected(dtype)] if d_bias else []),
        *([d_sinks.expected("float32")] if d_sinks else []),  # nothing in it is rounded further
    )
