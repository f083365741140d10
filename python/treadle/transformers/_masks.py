"""The mask function. It describes a mask, and builds one only for a pattern that it cannot name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from treadle._errors import InvalidValueError, UnsupportedError
from treadle.transformers._layouts import Dense, Layout, Packed, from_padding, from_visibility

# A caller's cu_seq_lens_q and cu_seq_lens_k, which count through the flattened batch.
Offsets = tuple[Tensor, Tensor] | None


def _refuse_use(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "attention: this model computes with its attention mask, which is not supported"
    )


@dataclass(eq=False)
class Mask:
    """Travels through a model in place of the tensor [B, 1, Sq, Sk]. Layers share its layout."""

    ndim: ClassVar[int] = 4
    shape: tuple[int, int, int, int]
    first_query: int  # the key that is query 0's own token
    real_keys: Tensor | None  # [B, Sk], false for padding
    causal: bool | None  # None if the pattern is neither plainly causal nor plainly full
    build: Callable[[], Tensor]  # the tensor itself
    _layout: Layout | None = field(default=None, init=False)

    def layout(self, offsets: Offsets) -> Layout:
        if self._layout is None:
            self._layout = self._find_layout(offsets)
        return self._layout

    def _find_layout(self, offsets: Offsets) -> Layout:
        batch, _, query_count, key_count = self.shape
        if self.causal is None:
            return layout_of_tensor(self.build(), self.shape, offsets)

        # The slots of a static cache that lie beyond the last query are still unwritten.
        used = self.first_query + query_count if self.causal else key_count
        if not 0 <= self.first_query <= used <= key_count:
            return layout_of_tensor(self.build(), self.shape, offsets)
        keys = None if self.real_keys is None else self.real_keys[:, :used]
        if offsets is not None:
            if used == key_count and (keys is None or keys.all()):
                return Packed(*offsets, self.causal)
            return layout_of_tensor(self.build(), self.shape, offsets)
        if keys is None:
            return Dense(used, self.causal)

        # Without causality this may be cross-attention, where padded keys say nothing of queries.
        queries = keys[:, self.first_query :] if self.causal else keys.new_ones(batch, query_count)
        return from_padding(queries, keys, self.causal)

    def contiguous(self) -> "Mask":
        """`generate` calls this on the masks of a static cache."""
        return self

    # It is no tensor, so that a model which would compute with one fails instead of going wrong.
    __torch_function__ = staticmethod(_refuse_use)
    __getitem__ = _refuse_use
    dtype = property(_refuse_use)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **options: Any,
) -> Mask:
    """Takes the arguments of Transformers' `sdpa_mask`."""
    if isinstance(attention_mask, Mask):  # `generate` or an outer model has been here already
        return attention_mask
    q_offset, kv_offset = int(q_offset), int(kv_offset)  # a static cache advances them in place

    # Transformers allows a skip only if nothing but a window of `local_size` overlays the pattern.
    causal = None
    if mask_function is masking_utils.causal_mask_function:
        causal = True
    elif mask_function is masking_utils.bidirectional_mask_function:
        causal = False
    elif local_size is not None and q_offset + q_length <= local_size:
        if allow_is_causal_skip:
            causal = True
        elif allow_is_bidirectional_skip and kv_offset + kv_length <= local_size:
            causal = False

    real_keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real_keys is not None:
        if real_keys.ndim != 2 or real_keys.shape[0] != batch_size:
            raise InvalidValueError(
                f"attention: attention_mask has shape {list(real_keys.shape)}, but must be "
                f"[{batch_size}, tokens] or have four axes"
            )
        real_keys = real_keys[:, kv_offset : kv_offset + kv_length].bool()

    def build() -> Tensor:
        return masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            **options,
        )

    first_query = q_offset - kv_offset if causal else 0
    return Mask((batch_size, 1, q_length, kv_length), first_query, real_keys, causal, build)


def layout_of_tensor(mask: Tensor, shape: tuple[int, int, int, int], offsets: Offsets) -> Layout:
    """The layout of a boolean or additive mask that broadcasts to `shape`, [B, 1, Sq, Sk]."""
    if mask.ndim != 4 or any(n not in (1, full) for n, full in zip(mask.shape, shape, strict=True)):
        raise UnsupportedError(
            f"attention: the mask has shape {list(mask.shape)}, but must broadcast to {list(shape)}"
        )
    visible = mask
    if mask.is_floating_point():
        visible = mask == 0
        if not (visible | (mask <= torch.finfo(mask.dtype).min / 2)).all():
            raise UnsupportedError("attention: the mask holds a bias, which is not supported")
    visible = visible.bool().expand(shape)[:, 0]
    if offsets is not None:
        batch, _, query_count, key_count = shape
        of_query = _sequence_of_each_token(offsets[0].to(mask.device), batch, query_count)
        of_key = _sequence_of_each_token(offsets[1].to(mask.device), batch, key_count)
        visible = visible & (of_query[:, :, None] == of_key[:, None, :])
    return from_visibility(visible)


def _sequence_of_each_token(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.bucketize(tokens, offsets.long(), right=True)
