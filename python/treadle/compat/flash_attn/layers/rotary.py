"""Rotary embedding, as flash-attn spells it."""

import treadle
from treadle._frameworks import Array


def apply_rotary_emb(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Array = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
) -> Array:
    """Turns x [B, S, H, D], or with `cu_seqlens` [T, H, D]. cos and sin are [positions, pairs].

    A sequence's first token has the position `seqlen_offsets`: an int, or one for each sequence.
    """
    positions = None
    if cu_seqlens is None and isinstance(seqlen_offsets, int) and seqlen_offsets >= 0:
        cos, sin = cos[seqlen_offsets:], sin[seqlen_offsets:]
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
    out = x if inplace else None
    return treadle.rope(x, cos, sin, positions=positions, interleaved=interleaved, out=out)


apply_rotary_emb_func = apply_rotary_emb


def _positions(x: Array, offsets: int | Array, cu_seqlens: Array | None) -> Array:
    import torch

    is_shared = getattr(offsets, "ndim", 0) == 0
    tokens = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
    if cu_seqlens is None:
        return (tokens + (offsets if is_shared else torch.as_tensor(offsets)[:, None])).int()
    sequences = torch.bucketize(tokens, cu_seqlens[1:-1].contiguous(), right=True)
    first = offsets if is_shared else torch.as_tensor(offsets)[sequences]
    # Rows after the last sequence must not run off the tables.
    return torch.where(tokens < cu_seqlens[-1], tokens - cu_seqlens[sequences] + first, 0).int()
