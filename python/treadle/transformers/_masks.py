"""The mask function. It describes a mask, and builds one only for a pattern that it cannot name."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from treadle._errors import InvalidValueError, UnsupportedError
from treadle.transformers._layouts import (
    Dense,
    Layout,
    Packed,
    Window,
    as_sequences,
    from_mask,
    from_real_keys,
    hide_padding,
)

# A caller's cu_seq_lens_q and cu_seq_lens_k, which count through the flattened batch.
Offsets = tuple[Tensor, Tensor] | None


def _refuse_use(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "attention: this model computes with its attention mask, which is not supported"
    )


@dataclass(frozen=True)
class _Band:
    causal: bool
    window: Window = None


@dataclass(eq=False)
class Mask:
    """Travels through a model in place of the tensor [B, 1, Sq, Sk]. Layers share its layout."""

    ndim: ClassVar[int] = 4
    shape: tuple[int, int, int, int]
    first_query: int  # the key that is query 0's own token
    real_keys: Tensor | None  # [B, Sk], false for padding
    band: _Band | None  # None for any other pattern
    build: Callable[[], Tensor]  # the tensor itself
    _layouts: dict[bool, Layout] = field(default_factory=dict, init=False)

    def layout(self, offsets: Offsets, keeps_rows: bool) -> Layout:
        """With `keeps_rows` it is never packed: a bias and pages count from the start of a row."""
        if keeps_rows not in self._layouts:
            layout = self._band_layout(offsets, keeps_rows)
            self._layouts[keeps_rows] = layout or layout_of_tensor(
                self.build(), self.shape, offsets, keeps_rows
            )
        return self._layouts[keeps_rows]

    def _band_layout(self, offsets: Offsets, keeps_rows: bool) -> Layout | None:
        if self.band is None:
            return None
        causal, window = self.band.causal, self.band.window
        query_count, key_count = self.shape[2:]
        # The slots of a static cache that lie beyond the last query are still unwritten.
        end = self.first_query + query_count
        used = end if causal else key_count
        if not 0 <= self.first_query <= used <= key_count or used == 0:
            return None
        keys = None if self.real_keys is None else self.real_keys[:, :used]
        is_encoder = self.band == _Band(causal=False) and query_count == key_count
        if is_encoder and keys is not None and offsets is None and not keeps_rows:
            return Dense(used) if keys.all() else from_real_keys(keys)

        padding = {} if keys is None else hide_padding(keys)
        if offsets is not None:
            is_whole = used == key_count and not padding and (window is None or end == used)
            return Packed(*offsets, causal, window) if is_whole and not keeps_rows else None
        # Alignment at the bottom right would follow the end of each row's real keys.
        if (causal or window) and (end != used or "kv_lengths" in padding):
            return Dense(used, causal, window, "top_left", self.first_query, padding)
        return Dense(used, causal, window, tensors=padding)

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
    **options: Any,
) -> Mask:
    """Takes the arguments of Transformers' `sdpa_mask`."""
    if isinstance(attention_mask, Mask):  # `generate` or an outer model has been here already
        return attention_mask
    q_offset, kv_offset = int(q_offset), int(kv_offset)  # a static cache advances them in place

    band = _band_of(mask_function, local_size, q_offset + q_length, kv_offset + kv_length)
    # Transformers allows a skip only if nothing but chunks of `local_size` overlay the pattern.
    if band is None and allow_is_causal_skip and q_offset + q_length <= (local_size or 0):
        band = _Band(causal=True)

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
            **options | {"allow_is_bidirectional_skip": False},
        )

    first_query = 0 if band == _Band(causal=False) else q_offset - kv_offset
    return Mask((batch_size, 1, q_length, kv_length), first_query, real_keys, band, build)


def _band_of(
    function: Callable[..., Any], size: int | None, query_end: int, key_end: int
) -> _Band | None:
    """The band that a mask function is, without a window that hides nothing."""
    if function is masking_utils.causal_mask_function:
        return _Band(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return _Band(causal=False)
    if size is None or size < 1:
        return None
    if _is_same(function, masking_utils.sliding_window_causal_mask_function(size)):
        return _Band(
            True, (size - 1, 0) if query_end > size else None
        )  # it counts the token itself
    if _is_same(function, masking_utils.sliding_window_bidirectional_mask_function(size)):
        return _Band(False, (size, size) if max(query_end, key_end) > size else None)
    return None


def _is_same(value: object, known: object) -> bool:
    """Whether two closures have the same code and hold the same integers and functions."""
    if isinstance(value, FunctionType) and isinstance(known, FunctionType):
        held = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (value, known)]
        return value.__code__ is known.__code__ and _is_same(*held)
    if isinstance(value, tuple) and isinstance(known, tuple):
        return len(value) == len(known) and all(map(_is_same, value, known))
    return isinstance(value, int) and value == known


def layout_of_tensor(
    mask: Tensor, shape: tuple[int, int, int, int], offsets: Offsets, keeps_rows: bool
) -> Layout:
    """The layout of a boolean or additive mask that broadcasts to `shape`, [B, H, Sq, Sk]."""
    if mask.ndim != 4 or any(n not in (1, full) for n, full in zip(mask.shape, shape, strict=True)):
        raise InvalidValueError(
            f"attention: the mask has shape {list(mask.shape)}, but must broadcast to {list(shape)}"
        )
    batch, _, query_count, key_count = shape
    is_additive = mask.is_floating_point()
    # Models write the dtype's lowest value for -inf. NaN stays visible.
    visible = ~(mask <= torch.finfo(mask.dtype).min / 2) if is_additive else mask.bool()
    if offsets is not None:
        of_query = _sequence_of_each_token(offsets[0].to(mask.device), batch, query_count)
        of_key = _sequence_of_each_token(offsets[1].to(mask.device), batch, key_count)
        visible = visible & (of_query[:, None, :, None] == of_key[:, None, None, :])

    if is_additive and (visible & (mask != 0)).any():
        return Dense(key_count, tensors={"bias": torch.where(visible, mask, -math.inf)})
    # Sequences run on the fastest kernels.
    if not keeps_rows and visible.shape[1] == 1:
        layout = as_sequences(visible.expand(batch, 1, query_count, key_count)[:, 0])
        if layout is not None:
            return layout
    return from_mask(visible, key_count)


def _sequence_of_each_token(offsets: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.bucketize(tokens, offsets.long(), right=True)
