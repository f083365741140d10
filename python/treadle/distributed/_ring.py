"""The ring: queries stay where they are, and each shard of keys and values visits every rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

import treadle
from treadle._frameworks import Array
from treadle.distributed._call import Call
from treadle.distributed._layouts import Span
from treadle.distributed._ranks import Arrival, Ranks


@dataclass(frozen=True)
class Block:
    """One kernel call: some of this rank's queries, and some keys of the shard that it holds."""

    queries: slice
    keys: slice
    options: dict[str, Any]
    has_sinks: bool  # exactly one of a query's blocks has


def _sees(call: Call, queries: Span, keys: Span) -> bool:
    left, right = call.window or (None, None)
    most_ahead = keys.position + keys.length - 1 - queries.position
    least_ahead = keys.position - (queries.position + queries.length - 1)
    return not (
        (call.causal and least_ahead > 0)
        or (right is not None and least_ahead > right)
        or (left is not None and most_ahead < -left)
    )


def blocks(call: Call, owner: int, queries: int, keys: int) -> list[Block]:
    """This rank's work on `owner`'s keys, given the lengths of the shards."""
    rank, options = call.ranks.rank, call.options
    all_queries, all_keys = slice(0, queries), slice(0, keys)
    q_spans, k_spans = call.layout.spans(rank, queries), call.layout.spans(owner, keys)

    # Where no score depends on a distance or a position, one call covers a step.
    if call.window is None and call.alibi_slopes is None and not call.dropout:
        if owner == rank or not call.causal:
            return [Block(all_queries, all_keys, options, owner == rank)]
        if call.layout.name == "zigzag":
            unmasked = {**options, "causal": False}
            if owner < rank:
                return [Block(all_queries, k_spans[0].rows, unmasked, False)]
            return [Block(q_spans[1].rows, all_keys, unmasked, False)]

    found = []
    for (q_index, q_span), (k_index, k_span) in product(enumerate(q_spans), enumerate(k_spans)):
        has_sinks = owner == rank and q_index == k_index
        if has_sinks or _sees(call, q_span, k_span):
            place = {"align": "top_left", "q_offset": q_span.position, "k_offset": k_span.position}
            found.append(Block(q_span.rows, k_span.rows, options | place, has_sinks))
    return found


def _visits(ranks: Ranks, k: Array, v: Array, steps: range) -> Iterator[tuple[int, Array, Array]]:
    """(owner, k, v) of the shards that start `steps` ranks back, for steps from 0 or from 1.

    While the caller works on one, the next is on its way. Step P is this rank's own again.
    """
    width = k.shape[-1]
    arrival = ranks.pass_on(torch.cat([k, v], -1)) if ranks.size > 1 else None
    for step in steps:
        if step % ranks.size == 0:
            yield ranks.rank, k, v
        elif arrival is not None:
            held = arrival()
            arrival = ranks.pass_on(held) if step + 1 < ranks.size else None
            yield (ranks.rank - step) % ranks.size, held[..., :width], held[..., width:]
            del held


def forward(
    call: Call, q: Array, k: Array, v: Array, sinks: Array | None
) -> tuple[Array, Array, tuple[Array, ...]]:
    """Each span of the queries keeps a running (out, lse) in float32."""
    spans = call.layout.spans(call.ranks.rank, q.shape[1])
    totals: dict[int, tuple[Array, Array]] = {}
    for owner, keys, values in _visits(call.ranks, k, v, range(call.ranks.size)):
        for block in blocks(call, owner, q.shape[1], k.shape[1]):
            out, lse = treadle.attention(
                *(q[:, block.queries], keys[:, block.keys], values[:, block.keys]),
                sinks=sinks if block.has_sinks else None,
                return_lse=True,
                **block.options,
            )
            for index, span in enumerate(spans):
                first = span.row - block.queries.start
                if 0 <= first <= out.shape[1] - span.length:
                    rows = slice(first, first + span.length)
                    totals[index] = _merged(totals.get(index), out[:, rows], lse[..., rows])

    out = q.new_empty((*q.shape[:3], v.shape[3]))
    for index, span in enumerate(spans):
        out[:, span.rows] = totals[index][0]
    lse = torch.cat([totals[index][1] for index in range(len(spans))], -1)
    return out, lse, (q, k, v, out, lse)


def _merged(total: tuple[Array, Array] | None, out: Array, lse: Array) -> tuple[Array, Array]:
    if total is None:
        return out, lse
    return treadle.merge_attention((total[0], out), (total[1], lse), out_dtype=torch.float32)


def backward(
    call: Call, d_out: Array, d_lse: Array | None, sinks: Array | None, *saved: Array
) -> tuple[Array, Array, Array, Array | None]:
    """The float32 sums of a shard's dk and dv follow it round, one step behind.

    A rank's own shard comes last, so that its sums come home while there is work to hide that.
    """
    q, k, v, out, lse = saved
    ranks, widths = call.ranks, (k.shape[-1], v.shape[-1])
    dq = torch.zeros_like(q, dtype=torch.float32)
    d_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)

    def terms(block: Block, keys: Array, values: Array) -> tuple[slice, Array, Array]:
        """Adds a block's terms of dq and d_sinks, and returns those of dk and dv."""
        rows, has_sinks = block.queries, block.has_sinks and sinks is not None
        gradients = treadle.attention_backward(
            *(d_out[:, rows], q[:, rows], keys[:, block.keys], values[:, block.keys]),
            *(out[:, rows], lse[..., rows]),
            d_lse=None if d_lse is None else d_lse[..., rows],
            sinks=sinks if has_sinks else None,
            return_d_sinks=has_sinks,
            **block.options,
        )
        dq[:, rows].add_(gradients[0])
        if has_sinks and d_sinks is not None:
            d_sinks.add_(gradients[3])
        return block.keys, gradients[1], gradients[2]

    def zeros() -> Array:
        return k.new_zeros((*k.shape[:3], sum(widths)), dtype=torch.float32)

    arrival: Arrival = zeros
    for owner, keys, values in _visits(ranks, k, v, range(1, ranks.size + 1)):
        found = [terms(b, keys, values) for b in blocks(call, owner, q.shape[1], k.shape[1])]
        sums = arrival()
        _add_terms(sums.split(widths, -1), found)
        del found, keys, values
        if owner != ranks.rank:
            arrival = ranks.pass_on(sums)
    dk, dv = (x.to(k.dtype) for x in sums.split(widths, -1))
    return dq.to(q.dtype), dk, dv, d_sinks


def _add_terms(sums: tuple[Array, Array], terms: list[tuple[slice, Array, Array]]) -> None:
    for rows, dk, dv in terms:
        sums[0][:, rows].add_(dk)
        sums[1][:, rows].add_(dv)
