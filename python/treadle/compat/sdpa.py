"""PyTorch's `scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor

import treadle
from treadle._errors import InvalidValueError
from treadle.torch._autocast import autocast

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes and gives [..., heads, tokens, head size]. The causal mask is aligned top left.

    `attn_mask` is boolean and true where a key is visible, or is added to the scores.
    """
    inputs = [autocast(x) for x in (query, key, value)]
    if min(x.ndim for x in inputs) < 2:
        raise InvalidValueError(f"{_NAME}: {_shapes(inputs)}, but each needs at least two axes")
    rank = max(x.ndim for x in inputs)
    q, k, v = _broadcast([_with_rank(x, max(rank, 4)) for x in inputs], enable_gqa)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None) -> Tensor:
        if out is not None and q.ndim > 4:  # Joining two batch axes could copy a broadcast mask.
            masks = [mask] * len(q) if mask is None or mask.ndim < q.ndim else _split(mask, len(q))
            for at, part in enumerate(masks):
                attend(q[at], k[at], v[at], part, out[at])
            return out
        is_bias = mask is not None and mask.is_floating_point()
        return treadle.attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            scale=scale,
            causal=is_causal,
            align="top_left",
            bias=mask if is_bias else None,
            mask=None if is_bias else mask,
            dropout=dropout_p,
            out=None if out is None else out.transpose(1, 2),
        ).transpose(1, 2)

    # Like PyTorch's, the result has its heads before or after its tokens, as the query has.
    if q.stride(-3) >= q.stride(-2):
        out = q.new_empty(*q.shape[:-1], v.shape[-1])
    elif q.ndim > 4:
        out = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], v.shape[-1]).transpose(-2, -3)
    else:
        out = None  # Treadle's own layout, which spares autograd a copy
    out = attend(q, k, v, attn_mask, out)
    return out[(0,) * (out.ndim - rank)]


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _shapes(inputs: list[Tensor]) -> str:
    return "query, key and value have shapes {}, {} and {}".format(*(list(x.shape) for x in inputs))


def _broadcast(inputs: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """Views with the same batch axes, in which key and value have as many heads as each other."""
    q, k, v = inputs
    if q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return inputs
    end = -3 if enable_gqa else -2
    try:
        batch = torch.broadcast_shapes(*(x.shape[:end] for x in inputs))
    except RuntimeError:
        hint = "" if enable_gqa else "; grouped heads need enable_gqa=True"
        raise InvalidValueError(
            f"{_NAME}: {_shapes(inputs)}, which do not broadcast{hint}"
        ) from None
    if enable_gqa and k.shape[-3] != v.shape[-3]:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    return [x.expand(*batch, *x.shape[end:]) for x in (q, k, v)]


def _split(mask: Tensor, count: int) -> list[Tensor]:
    if len(mask) not in (1, count):
        raise InvalidValueError(
            f"{_NAME}: attn_mask has a batch axis of {len(mask)}, but the inputs have {count}"
        )
    return list(mask.expand(count, *mask.shape[1:]))
