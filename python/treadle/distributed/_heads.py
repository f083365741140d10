"""Exchanging heads: each rank trades its tokens of every head for every token of a few heads."""

import math
from typing import Any

import torch

import treadle
from treadle._frameworks import Array
from treadle.distributed._call import Call
from treadle.distributed._ranks import Arrival

_SEED_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio: far from the seeds of nearby steps


def _send_heads(call: Call, x: Array, copies: int = 1) -> Arrival:
    """[B, S / P, H, D] to [B, S, H copies / P, D], where each head is first repeated."""
    repeated = x if copies == 1 else x.repeat_interleave(copies, 2)
    by_rank = repeated.unflatten(2, (call.ranks.size, repeated.shape[2] // call.ranks.size))
    arrival = call.ranks.exchange(by_rank.movedim(2, 0))
    return lambda: call.layout.joined(arrival().unbind(), 1)


def _send_tokens(call: Call, x: Array, copies: int = 1) -> Arrival:
    """The other way, where the copies of a head are summed."""
    size = call.ranks.size
    by_rank = x.new_empty((size, len(x), x.shape[1] // size, *x.shape[2:]))
    for rank in range(size):
        call.layout.shard(x, 1, rank, out=by_rank[rank])
    arrival = call.ranks.exchange(by_rank)

    def wait() -> Array:
        heads = torch.cat(arrival().unbind(), 2)
        return heads if copies == 1 else heads.unflatten(2, (-1, copies)).sum(3)

    return wait


def _tokens_first(lse: Array) -> Array:
    """[B, H, S] as [B, S, H], and back."""
    return lse.swapaxes(1, 2)


def _own_heads(call: Call, x: Array | None) -> Array | None:
    """Of a tensor whose last axis has every head."""
    return None if x is None else x.tensor_split(call.ranks.size, -1)[call.ranks.rank]


def _options(call: Call, sinks: Array | None) -> dict[str, Any]:
    """A kernel numbers its heads from 0, so under one seed all ranks would drop alike."""
    seed = None if call.seed is None else call.seed + call.ranks.rank * _SEED_STEP
    slopes = _own_heads(call, call.alibi_slopes)
    return call.options | {"alibi_slopes": slopes, "sinks": _own_heads(call, sinks), "seed": seed}


def _copies(call: Call) -> int:
    """How often to repeat each KV head for the ranks to have equal shares.

    It divides the size of a group, since both the ranks and the KV heads divide q's heads.
    """
    return call.ranks.size // math.gcd(call.ranks.size, call.kv_heads)


def forward(
    call: Call, q: Array, k: Array, v: Array, sinks: Array | None
) -> tuple[Array, Array | None, tuple[Array, ...]]:
    copies = _copies(call)
    arrivals = [_send_heads(call, q), _send_heads(call, k, copies), _send_heads(call, v, copies)]
    q, k, v = (arrivals.pop(0)() for _ in range(3))
    out, lse = treadle.attention(q, k, v, return_lse=True, **_options(call, sinks))
    own_out = _send_tokens(call, out)()
    own_lse = None
    if call.return_lse:
        own_lse = _tokens_first(_send_tokens(call, _tokens_first(lse))()).contiguous()
    return own_out, own_lse, (q, k, v, out, lse)


def backward(
    call: Call, d_out: Array, d_lse: Array | None, sinks: Array | None, *saved: Array
) -> tuple[Array, Array, Array, Array | None]:
    if d_lse is not None:
        d_lse = _tokens_first(_send_heads(call, _tokens_first(d_lse))()).contiguous()
    dq, dk, dv, *own_d_sinks = treadle.attention_backward(
        _send_heads(call, d_out)(),
        *saved,
        d_lse=d_lse,
        return_d_sinks=sinks is not None,
        **_options(call, sinks),
    )
    d_sinks = None
    if sinks is not None:
        d_sinks = torch.zeros_like(sinks, dtype=torch.float32)
        d_sinks.tensor_split(call.ranks.size, -1)[call.ranks.rank].copy_(*own_d_sinks)

    copies = _copies(call)
    arrivals = [_send_tokens(call, dq), *(_send_tokens(call, x, copies) for x in (dk, dv))]
    del dq, dk, dv
    dq, dk, dv = (arrivals.pop(0)() for _ in range(3))
    return dq, dk, dv, d_sinks
