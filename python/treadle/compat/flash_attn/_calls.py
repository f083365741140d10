"""Turns flash-attn's conventions into Treadle's, and back.

PyTorch is imported only by calls that need it, so that `install` does not import it.
"""

import math
from collections.abc import Sequence
from typing import Any

import treadle
from treadle._errors import InvalidValueError
from treadle._frameworks import Array, random_seed

Length = int | Array  # callers also pass a tensor with no axes

_WEIGHTS_MULTIPLE = 128
_VERSION_1_LSE_MULTIPLE = 16


def unstack(packed: Array, name: str, count: int) -> list[Array]:
    """Views of the parts of [..., count, H, D]."""
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise InvalidValueError(
            f"flash_attn: {name} has shape {list(packed.shape)}, "
            f"but must end in [tokens, {count}, heads, head size]"
        )
    return list(packed.unbind(-3))  # whose gradient is one copy, unlike that of indexing


def window_of(window_size: Sequence[int]) -> tuple[int | None, int | None] | None:
    """A negative side is open."""
    try:
        left, right = (None if side < 0 else side for side in window_size)
    except (TypeError, ValueError):
        raise InvalidValueError(
            f"flash_attn: window_size is {window_size!r}, but must be a pair of integers, "
            "with -1 for an open side"
        ) from None
    return None if left is right is None else (left, right)


def mark_empty_rows(lse: Array) -> Array:
    """flash-attn gives a row that sees no key an lse of +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def attend(
    qkv: Sequence[Array],
    dropout: float,
    return_attn_probs: bool,
    longest: Sequence[Length] = (0, 0),
    **options: Any,
) -> Any:
    """out, or (out, lse, S_dmask). `longest` is a packed batch's max_seqlen_q and max_seqlen_k."""
    if not return_attn_probs:
        return treadle.attention(*qkv, dropout=dropout, **options)

    import torch

    q, k, _ = qkv
    seed = random_seed(torch, q) if dropout else None
    out, lse = treadle.attention(*qkv, dropout=dropout, seed=seed, return_lse=True, **options)
    lse = mark_empty_rows(lse)
    if not dropout:
        return out, lse, q.new_empty(0)

    if offsets := [options[name] for name in ("cu_seqlens_q", "cu_seqlens_k") if name in options]:
        batch, sizes = len(offsets[0]) - 1, list(map(_longest, offsets, longest))
    else:
        batch, sizes = len(q), [q.shape[1], k.shape[1]]
    shape = batch, q.shape[-2], *(_round_up(size, _WEIGHTS_MULTIPLE) for size in sizes)
    weights, kept = (q.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    inside = ..., slice(sizes[0]), slice(sizes[1])
    with torch.no_grad():  # S_dmask is a record of what was dropped, as in flash-attn
        treadle.attention_probs(q, k, out=weights[inside], **options)
        treadle.attention_probs(q, k, out=kept[inside], dropout=dropout, seed=seed, **options)
    if weights.numel():
        weights /= weights.amax(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)
    return out, lse, torch.where((kept == 0) & (weights != 0), -weights, weights).to(q.dtype)


def attend_as_version_1(
    qkv: Sequence[Array],
    dropout: float,
    return_attn_probs: bool,
    longest: Sequence[Length],
    **options: Any,
) -> Any:
    """Its causal mask is aligned top left, and its lse is padded to [B, H, tokens]."""
    results = attend(qkv, dropout, return_attn_probs, longest, align="top_left", **options)
    if not return_attn_probs:
        return results

    import torch

    out, lse, weights = results
    offsets = options["cu_seqlens_q"]
    width = _round_up(_longest(offsets, longest[0]), _VERSION_1_LSE_MULTIPLE)
    rows = offsets[:-1, None] + torch.arange(width, device=lse.device)
    with_padding = torch.nn.functional.pad(lse, (0, 1), value=math.inf)
    padded = with_padding[:, torch.where(rows < offsets[1:, None], rows, lse.shape[1])]
    return out, padded.transpose(0, 1).contiguous(), weights


def _longest(offsets: Array, claimed: Length) -> int:
    """A compiler cannot wait for the offsets, and must trust the claim."""
    import torch

    if torch.compiler.is_compiling():
        return int(claimed)
    return max([int(claimed), *map(int, offsets.diff().tolist())])


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
