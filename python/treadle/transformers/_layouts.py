"""Masks restated as what `treadle.attention` takes: sequences that are causal or see every key."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import treadle
from treadle._errors import UnsupportedError

# The (batch, position) indices of some tokens of a padded batch. None stands for all of them.
Tokens = tuple[Tensor, ...] | None


@dataclass(frozen=True)
class Dense:
    """Each row of the batch is one sequence, whose keys are the first `key_count`."""

    key_count: int
    causal: bool
    align: str = "bottom_right"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if self.key_count < k.shape[1]:
            k, v = k[:, : self.key_count], v[:, : self.key_count]
        return treadle.attention(q, k, v, scale=scale, causal=self.causal, align=self.align)


@dataclass(frozen=True)
class Packed:
    """The chosen tokens are laid end to end and cut at the offsets. Other queries give 0."""

    query_offsets: Tensor
    key_offsets: Tensor
    causal: bool
    align: str = "bottom_right"
    queries: Tokens = None
    keys: Tokens = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        queries, keys = _moved(self.queries, q.device), _moved(self.keys, q.device)
        out = treadle.attention(
            _pack(q, queries),
            _pack(k, keys),
            _pack(v, keys),
            scale=scale,
            causal=self.causal,
            align=self.align,
            cu_seqlens_q=self.query_offsets.to(q.device, torch.int32),
            cu_seqlens_k=self.key_offsets.to(q.device, torch.int32),
        )
        if queries is None:
            return out.unflatten(0, q.shape[:2])
        return out.new_zeros(q.shape[:2] + out.shape[1:]).index_put_(queries, out)


Layout = Dense | Packed


def from_padding(queries: Tensor, keys: Tensor, causal: bool) -> Layout:
    """One sequence for each row, of the tokens that are true in [B, Sq] and in [B, Sk]."""
    if keys.all() and queries.all():
        return Dense(keys.shape[1], causal)
    offsets = _offsets(queries.sum(1)), _offsets(keys.sum(1))
    return Packed(*offsets, causal, queries=_tokens(queries), keys=_tokens(keys))


def from_visibility(visible: Tensor) -> Layout:
    """The layout that equals the boolean mask [B, Sq, Sk] in every row. Raises if there is none."""
    if visible.all():
        return Dense(visible.shape[2], causal=False)
    queries, keys = visible.any(2), visible.any(1)

    # Number the keys that any query sees. Each query must see a run of them.
    number = keys.flatten().cumsum(0).view(keys.shape) - 1
    as_bytes = visible.view(torch.uint8)
    first = number.gather(1, as_bytes.argmax(2))[queries]
    last = number.flip(1).gather(1, as_bytes.flip(2).argmax(2))[queries]
    seen = visible.sum(2, dtype=torch.int32)[queries]

    # Neighbouring queries whose runs start at the same key form a sequence.
    starts, sequence, query_counts = first.unique_consecutive(
        return_inverse=True, return_counts=True
    )
    key_counts = starts.diff(append=keys.sum()[None])
    if (seen == last - first + 1).all() and (key_counts > 0).all():
        offsets = _offsets(query_counts), _offsets(key_counts)
        packed = Packed(*offsets, causal=False, queries=_tokens(queries), keys=_tokens(keys))
        row = torch.arange(len(first), device=visible.device) - packed.query_offsets[sequence]
        height, width = query_counts[sequence], key_counts[sequence]
        if (seen == width).all():
            return packed
        if (seen == row + 1 + width - height).all():
            return replace(packed, causal=True)
        if (seen == torch.minimum(row + 1, width)).all():
            return replace(packed, causal=True, align="top_left")
    raise UnsupportedError(
        "attention: the model's mask is not supported. It must consist of sequences that are all "
        "causal or all fully visible, so a prompt cannot be longer than a sliding_window"
    )


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _tokens(chosen: Tensor) -> Tokens:
    return None if chosen.all() else chosen.nonzero(as_tuple=True)


def _moved(tokens: Tokens, device: torch.device) -> Tokens:
    """A model's layers may lie on several devices."""
    return tokens and tuple(indices.to(device) for indices in tokens)


def _pack(x: Tensor, tokens: Tokens) -> Tensor:
    return x.flatten(0, 1) if tokens is None else x[tokens]
