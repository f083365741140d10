"""A Transformers cache whose keys and values stay in their pages, quantized or not."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from treadle._errors import CacheFullError, InvalidValueError, UnsupportedError
from treadle._kv_cache import CacheStep, KVCache
from treadle.torch._autocast import autocast


def _refuse_use(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "Cache: only Treadle's attention can read this cache. Use patch(model) or "
        'attn_implementation="treadle", on a model that does not compute with cached keys itself'
    )


@dataclass(frozen=True)
class Cached:
    """Travels from a layer's cache to its attention, in place of the keys and of the values."""

    cache: KVCache
    step: CacheStep
    length: int  # of every sequence

    def to(self, *_: object, **__: object) -> "Cached":
        """Layers that share another's keys move them to their own device."""
        return self

    # It is no tensor, so that a model which would compute with one fails instead of going wrong.
    __torch_function__ = staticmethod(_refuse_use)
    __getitem__ = _refuse_use
    shape = dtype = transpose = property(_refuse_use)


class Cache(transformers.Cache):  # type: ignore[misc]
    """For `past_key_values`, in a model whose attention is Treadle's.

    `format` and `rotated` are those of `treadle.KVCache`. Keys, values and queries are rounded to
    `dtype`. By default that is the model's own, but float16 for a float32 model with a `format`.
    """

    def __init__(
        self,
        format: str | tuple[str | None, str | None] | None = None,
        *,
        rotated: bool = True,
        dtype: torch.dtype | None = None,
        page_size: int = 64,
    ) -> None:
        layer = partial(_Layer, dtype, format=format, rotated=rotated, page_size=page_size)
        super().__init__(layer_class_to_replicate=layer)

    @property
    def nbytes(self) -> int:
        return sum(layer.cache.nbytes for layer in self.layers if layer.is_initialized)


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    """Has pages of its own, since layers differ in shape and device. Padding is stored too."""

    is_sliding = False
    is_croppable = True

    def __init__(self, dtype: torch.dtype | None, **options: Any) -> None:
        super().__init__()
        self._dtype, self._options = dtype, options
        self._rows: list[int] = []

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, head_dim = key_states.shape
        dtype = self._dtype or autocast(key_states).dtype
        if self._dtype is None and self._options["format"] and dtype == torch.float32:
            dtype = torch.float16
        options = {"dtype": dtype, "device": key_states.device, **self._options}
        self.cache = KVCache(0, heads, head_dim, value_dim=value_states.shape[3], **options)
        self._rows = [self.cache.add() for _ in range(batch)]
        self.is_initialized = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Cached, Cached]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        k, v = (x.to(self.cache.dtype).transpose(1, 2) for x in (key_states, value_states))
        if len(k) != len(self._rows):
            raise InvalidValueError(
                f"Cache: it holds a batch of {len(self._rows)}, but got one of {len(k)}"
            )
        step = self._extend(k.shape[1])
        self.cache.append(step, k, v)
        cached = Cached(self.cache, step, self.get_seq_length())
        return cached, cached

    def _extend(self, tokens: int) -> CacheStep:
        counts = dict.fromkeys(self._rows, tokens)
        try:
            return self.cache.extend(counts)
        except CacheFullError:
            # Growing by a share keeps the copying proportional to the length.
            enough = len(counts) * (-(-tokens // self.cache.page_size) + 1)
            self.cache.grow(max(enough, self.cache.pages // 4))
            return self.cache.extend(counts)

    def get_seq_length(self) -> int:
        return self.cache.length(self._rows[0]) if self._rows else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        if self.is_initialized:
            del self.cache
        self._rows, self.is_initialized = [], False

    def crop(self, tokens: int) -> None:
        """Removes the last -`tokens`, or keeps the first `tokens` if that is positive."""
        length = self.get_seq_length()
        for row in self._rows:
            self.cache.truncate(row, min(tokens, length) if tokens > 0 else max(length + tokens, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._rows:
            chosen = torch.tensor(self._rows)[torch.as_tensor(indices).cpu()].tolist()
            old, self._rows = self._rows, [self.cache.fork(row) for row in chosen]
            for row in old:
                self.cache.free(row)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._rows)).repeat_interleave(repeats))
