"""Masks restated as the options that `treadle.attention` takes."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._errors import UnsupportedError

# The (batch, position) indices of some tokens of a padded batch. None stands for all of them.
Tokens = tuple[Tensor, ...] | None


Window = tuple[int, int] | None

_BLOCK = 128  # the side of a block mask's blocks, by default


@dataclass(frozen=True)
class Dense:
    """Each row of the batch is one sequence, whose keys are the first `key_count`."""

    key_count: int
    causal: bool = False
    window: Window = None
    align: str = "bottom_right"
    q_offset: int = 0
    tensors: dict[str, Tensor] = field(default_factory=dict)  # further options, by name

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        if "page_table" not in options and self.key_count < k.shape[1]:
            k, v = k[:, : self.key_count], v[:, : self.key_count]
            bias = None if bias is None else bias[..., : self.key_count]
        options |= {name: x.to(q.device) for name, x in self.tensors.items()}
        if bias is not None:
            options["bias"] = bias + options["bias"] if "bias" in options else bias
        return treadle.attention(
            q,
            k,
            v,
            causal=self.causal,
            window=self.window,
            align=self.align,
            q_offset=self.q_offset,
            **options,
        )


@dataclass(frozen=True)
class Packed:
    """The chosen tokens are laid end to end and cut at the offsets. Other queries give 0."""

    query_offsets: Tensor
    key_offsets: Tensor
    causal: bool
    window: Window = None
    align: str = "bottom_right"
    queries: Tokens = None
    keys: Tokens = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any
    ) -> Tensor:
        if bias is not None:
            raise UnsupportedError("attention: position_bias with cu_seq_lens_q needs a mask")
        queries, keys = _moved(self.queries, q.device), _moved(self.keys, q.device)
        out = treadle.attention(
            _pack(q, queries),
            _pack(k, keys),
            _pack(v, keys),
            causal=self.causal,
            window=self.window,
            align=self.align,
            cu_seqlens_q=self.query_offsets.to(q.device, torch.int32),
            cu_seqlens_k=self.key_offsets.to(q.device, torch.int32),
            **options,
        )
        if queries is None:
            return out.unflatten(0, q.shape[:2])
        return out.new_zeros(q.shape[:2] + out.shape[1:]).index_put_(queries, out)


Layout = Dense | Packed


def hide_padding(keys: Tensor) -> dict[str, Tensor]:
    """The options that hide the keys that are false in [B, Sk]. Only holes need a mask."""
    as_bytes = keys.view(torch.uint8)
    starts, counts = as_bytes.argmax(1), keys.sum(1)
    ends = starts + counts
    has_holes = (counts > 0) & (ends + as_bytes.flip(1).argmax(1) != keys.shape[1])
    # Read together, since each read waits for the GPU.
    holes, left, right = torch.stack([has_holes, starts > 0, ends < keys.shape[1]]).any(1).tolist()
    if holes:
        return {"mask": keys[:, None, None]}
    return ({"kv_starts": starts.int()} if left else {}) | (
        {"kv_lengths": ends.int()} if right else {}
    )


def from_real_keys(keys: Tensor) -> Packed:
    """Each row's queries, all of them, see the keys that are true in [B, S]."""
    batch, length = keys.shape
    query_offsets = torch.arange(batch + 1, device=keys.device) * length
    return Packed(query_offsets.int(), _offsets(keys.sum(1)), causal=False, keys=_tokens(keys))


def from_mask(visible: Tensor, key_count: int) -> Dense:
    """The layout that applies a boolean mask [B, H, Sq, Sk], and skips its hidden blocks."""
    tensors = {"mask": visible}
    if min(visible.shape[2:]) > _BLOCK:
        queries, keys = visible.shape[2:]
        padded = torch.nn.functional.pad(visible, (0, -keys % _BLOCK, 0, -queries % _BLOCK))
        blocks = padded.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK))
        tensors["block_mask"] = blocks.any(5).any(3)
    return Dense(key_count, tensors=tensors)


def as_sequences(visible: Tensor) -> Layout | None:
    """The boolean mask [B, Sq, Sk] as sequences that are all causal or all full, if it is that."""
    if visible.all():
        return Dense(visible.shape[2])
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
    return None


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _tokens(chosen: Tensor) -> Tokens:
    return None if chosen.all() else chosen.nonzero(as_tuple=True)


def _moved(tokens: Tokens, device: torch.device) -> Tokens:
    """A model's layers may lie on several devices."""
    return tokens and tuple(indices.to(device) for indices in tokens)


def _pack(x: Tensor, tokens: Tokens) -> Tensor:
    return x.flatten(0, 1) if tokens is None else x[tokens]
