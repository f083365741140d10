"""A paged cache that keeps its own books."""

import operator
import sys
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from itertools import accumulate
from typing import Any

from treadle._errors import CacheFullError, DTypeError, InvalidValueError
from treadle._frameworks import Array, dtype_name, numpy_dtype
from treadle._operations.attention import attention
from treadle._operations.rowwise import cache_append
from treadle._quantized import QuantizedKV, map_parts

_GROUP = 32
_MAX_HEAD_DIM = 512

# The dtype of each format's values, and how many channels one of them holds.
_FORMATS = {"int8": ("int8", 1), "int4": ("uint8", 2), "fp8": ("uint8", 1)}


@dataclass(frozen=True, eq=False)
class CacheStep:
    """Where one forward pass's new tokens go, and what they see. Its arrays are int32.

    It serves every layer, and holds until one of its sequences is truncated or freed.
    """

    _clock: int  # the cache's count of truncations so far
    sequences: tuple[int, ...]
    counts: tuple[int, ...]  # of new tokens, for each sequence
    slots: Array  # [tokens]
    positions: Array  # [tokens]
    cu_seqlens_q: Array  # [sequences + 1]
    kv_lengths: Array  # [sequences], with the new tokens
    page_table: Array  # [sequences, pages]


@dataclass
class _Sequence:
    length: int = 0
    pages: list[int] = field(default_factory=list)
    cut_at: int = 0  # the cache's clock, when it was last truncated


class KVCache:
    """Pages of keys and values, for each of a model's layers, and the sequences that use them.

    The arrays are PyTorch's if `dtype` is, and otherwise NumPy's. `format` is None, "int8", "int4"
    or "fp8", or a pair of those for keys and values; `rotated` applies to the quantized ones.
    `keys[layer]` and `values[layer]` are what `attention` and `cache_append` take.
    """

    def __init__(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: Any,
        device: Any = "cpu",
        layers: int = 1,
        page_size: int = 64,
        value_dim: int | None = None,
        format: str | tuple[str | None, str | None] | None = None,
        rotated: bool = True,
    ) -> None:
        pages, layers = _integer("pages", pages, 0), _integer("layers", layers, 1)
        kv_heads, page_size = _integer("kv_heads", kv_heads, 1), _integer("page_size", page_size, 1)
        head_dim = _integer("head_dim", head_dim, 1, _MAX_HEAD_DIM)
        value_dim = head_dim if value_dim is None else value_dim
        value_dim = _integer("value_dim", value_dim, 1, _MAX_HEAD_DIM)
        torch = sys.modules.get("torch")
        self._is_torch = torch is not None and isinstance(dtype, torch.dtype)
        if not self._is_torch and str(device) != "cpu":
            raise InvalidValueError(f"KVCache: device is {device!r}, which needs a PyTorch dtype")
        self.dtype, self.device, self.page_size = dtype, device, page_size

        formats = format if isinstance(format, tuple | list) else (format, format)
        if len(formats) != 2:
            raise InvalidValueError(f"KVCache: format is {format!r}, but must be one or a pair")
        k_format, v_format = formats
        shape = pages, page_size, kv_heads
        self.keys = [self._new_pages(shape, head_dim, k_format, rotated) for _ in range(layers)]
        self.values = [self._new_pages(shape, value_dim, v_format, rotated) for _ in range(layers)]
        self._sequences: dict[int, _Sequence] = {}
        self._next_name = 0
        self._clock = 0  # counts truncations, after which a step may name another's pages
        self._users = [0] * pages  # how many sequences hold each page
        self._free = list(reversed(range(pages)))

    # ---- Memory ----

    @property
    def pages(self) -> int:
        return len(self._users)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._arrays())

    def grow(self, pages: int) -> None:
        """Adds pages. The arrays move, so a CUDA graph that uses them must be captured again."""
        pages = _integer("pages", pages, 0)
        old, new = self.pages, self.pages + pages

        def longer(part: Array) -> Array:
            result = self._empty((new, *part.shape[1:]), part.dtype)
            result[:old] = part
            return result

        for layers in (self.keys, self.values):
            for layer, held in enumerate(layers):
                layers[layer] = map_parts(held, longer)
        self._users += [0] * pages
        self._free[:0] = reversed(range(old, new))

    # ---- Sequences ----

    def add(self) -> int:
        """Starts an empty sequence, and returns its name."""
        name, self._next_name = self._next_name, self._next_name + 1
        self._sequences[name] = _Sequence()
        return name

    def fork(self, sequence: int) -> int:
        """Starts a copy of a sequence. The two share each page until one of them writes to it."""
        original, name = self._find(sequence), self.add()
        self._sequences[name] = _Sequence(original.length, list(original.pages))
        for page in original.pages:
            self._users[page] += 1
        return name

    def length(self, sequence: int) -> int:
        return self._find(sequence).length

    def truncate(self, sequence: int, length: int) -> None:
        """Forgets the tokens from `length` on, such as rejected drafts."""
        held = self._find(sequence)
        length = _integer("length", length, 0)
        if length > held.length:
            raise InvalidValueError(
                f"KVCache: length is {length}, but the sequence has {held.length} tokens"
            )
        if length < held.length:
            self._clock += 1
            held.length, held.cut_at = length, self._clock
        while len(held.pages) > self._pages_for(length):
            self._release(held.pages.pop())

    def free(self, sequence: int) -> None:
        """Ends a sequence, and gives back the pages that no other shares."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    # ---- A forward pass ----

    def extend(self, counts: Mapping[int, int], *, max_length: int | None = None) -> CacheStep:
        """Makes room for so many new tokens in each of these sequences, which form a batch.

        Raises `CacheFullError`, and changes nothing, if the free pages are too few.
        `max_length` fixes the width of the page table, as a CUDA graph needs.
        """
        if not isinstance(counts, Mapping):
            raise DTypeError(f"KVCache: counts is {counts!r}, but must map sequences to integers")
        counts = {name: _integer("count", tokens, 0) for name, tokens in counts.items()}
        batch = [(self._find(name), tokens) for name, tokens in counts.items()]
        longest = max((held.length + tokens for held, tokens in batch), default=0)
        if max_length is not None:
            longest = _integer("max_length", max_length, longest)
        if (needed := self._pages_needed(batch)) > self.free_pages:
            raise CacheFullError(
                f"KVCache: the new tokens need {needed} pages, but {self.free_pages} are free"
            )

        slots, positions, size = array("i"), array("i"), self.page_size
        for held, tokens in batch:
            new = range(held.length, held.length + tokens)
            self._lengthen(held, tokens)
            positions.extend(new)
            slots.extend(held.pages[at // size] * size + at % size for at in new)
        width = self._pages_for(longest)
        table = array("i")
        for held, _ in batch:
            table.extend(held.pages + [0] * (width - len(held.pages)))
        offsets = accumulate(counts.values(), initial=0)
        lengths = (held.length for held, _ in batch)
        arrays = self._upload(slots, positions, offsets, lengths, table)
        arrays[-1] = arrays[-1].reshape(len(batch), width)
        return CacheStep(self._clock, tuple(counts), tuple(counts.values()), *arrays)

    def append(self, step: CacheStep, k: Array, v: Array, layer: int = 0, **rotary: Any) -> None:
        """Stores a step's k and v: [tokens, Hk, D], or [B, S, Hk, D] if each sequence has S.

        `rotary` is `cache_append`'s `q`, `cos`, `sin` and `interleaved`. A token's position is its
        place in its sequence, unless `positions` is given.
        """
        self._check(step, layer)
        shape = _token_shape(step, k, "k")
        if rotary.get("cos") is not None and rotary.get("positions") is None:
            rotary["positions"] = step.positions.reshape(shape)
        slots = step.slots.reshape(shape)
        cache_append(k, v, self.keys[layer], self.values[layer], slots, **rotary)

    def attend(
        self, step: CacheStep, q: Array, layer: int = 0, *, causal: bool = True, **options: Any
    ) -> Any:
        """`attention` of a step's queries, laid out as in `append`, over their sequences."""
        self._check(step, layer)
        is_packed = len(_token_shape(step, q, "q")) == 1
        return attention(
            q,
            self.keys[layer],
            self.values[layer],
            causal=causal,
            cu_seqlens_q=step.cu_seqlens_q if is_packed else None,
            kv_lengths=step.kv_lengths,
            page_table=step.page_table,
            **options,
        )

    # ---- Arrays ----

    @property
    def _xp(self) -> Any:
        return import_module("torch" if self._is_torch else "numpy")

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Stores each head's rows of a page together, so that short rows are read in long runs."""
        pages, rows, heads, channels = shape
        memory = self._xp.empty((pages, heads, rows, channels), dtype=dtype, device=self.device)
        return memory.swapaxes(1, 2)

    def _new_pages(
        self, shape: tuple[int, ...], channels: int, format: str | None, rotated: bool
    ) -> Array | QuantizedKV:
        dtypes = ("float16", "bfloat16") if format else ("float16", "bfloat16", "float32")
        if dtype_name(self.dtype) not in dtypes:
            raise DTypeError(
                f"KVCache: dtype is {dtype_name(self.dtype)}, but with format {format!r} must be "
                f"one of {', '.join(dtypes)}"
            )
        if format is None:
            dtype = self.dtype if self._is_torch else numpy_dtype(dtype_name(self.dtype))
            return self._empty((*shape, channels), dtype)
        if format not in _FORMATS:
            raise InvalidValueError(
                f"KVCache: format is {format!r}, but must be None or one of {', '.join(_FORMATS)}"
            )
        if channels % _GROUP:
            raise InvalidValueError(
                f"KVCache: a head size is {channels}, but that of a quantized cache must be a "
                f"multiple of {_GROUP}"
            )
        dtype, in_a_byte = _FORMATS[format]
        values = self._empty((*shape, channels // in_a_byte), getattr(self._xp, dtype))
        scales = self._empty((*shape, channels // _GROUP), self._xp.float16)
        return QuantizedKV(values, scales, format, rotated)

    def _arrays(self) -> Iterable[Array]:
        for held in (*self.keys, *self.values):
            yield from (held.values, held.scales) if isinstance(held, QuantizedKV) else (held,)

    def _upload(self, *lists: Iterable[int]) -> list[Array]:
        """As int32 arrays on the device, in one transfer."""
        numbers, spans = array("i"), []
        for items in lists:
            start = len(numbers)
            numbers.extend(items)
            spans.append(slice(start, len(numbers)))
        on_host = self._xp.frombuffer(numbers, dtype=self._xp.int32)
        whole = self._xp.asarray(on_host, device=self.device)
        return [whole[span] for span in spans]

    # ---- Books ----

    def _find(self, sequence: int) -> _Sequence:
        if sequence not in self._sequences:
            raise InvalidValueError(f"KVCache: there is no sequence {sequence!r}")
        return self._sequences[sequence]

    def _check(self, step: CacheStep, layer: int) -> None:
        if not isinstance(step, CacheStep):
            raise DTypeError(f"KVCache: step is a {type(step).__name__}, but must come from extend")
        _integer("layer", layer, 0, len(self.keys) - 1)
        if step._clock == self._clock:
            return
        for name in step.sequences:
            if name not in self._sequences or self._sequences[name].cut_at > step._clock:
                raise InvalidValueError(
                    f"KVCache: sequence {name} has been truncated or freed since the step was made"
                )

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _pages_needed(self, batch: list[tuple[_Sequence, int]]) -> int:
        needed, users = 0, dict[int, int]()
        for held, tokens in batch:
            needed += self._pages_for(held.length + tokens) - len(held.pages)
            if tokens and held.length % self.page_size:
                # The last of a page's users writes to it without a copy.
                page = held.pages[-1]
                users[page] = users.get(page, self._users[page]) - 1
                needed += users[page] > 0
        return needed

    def _lengthen(self, held: _Sequence, tokens: int) -> None:
        if tokens and held.length % self.page_size and self._users[held.pages[-1]] > 1:
            shared, held.pages[-1] = held.pages[-1], self._take()
            for part in self._arrays():
                part[held.pages[-1]] = part[shared]
            self._release(shared)
        held.length += tokens
        held.pages += [self._take() for _ in range(self._pages_for(held.length) - len(held.pages))]

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page] == 0:
            self._free.append(page)


def _integer(name: str, value: int, least: int, most: int | None = None) -> int:
    """As a Python int, since a NumPy one would overflow in the books."""
    try:
        value = operator.index(value)
    except TypeError:
        raise DTypeError(f"KVCache: {name} is {value!r}, but must be an integer") from None
    if value < least:
        raise InvalidValueError(f"KVCache: {name} is {value}, but must be at least {least}")
    if most is not None and value > most:
        raise InvalidValueError(f"KVCache: {name} is {value}, but must be at most {most}")
    return value


def _token_shape(step: CacheStep, x: Array, name: str) -> tuple[int, ...]:
    """The sizes of the axes before the heads, which must hold the step's tokens."""
    if not hasattr(x, "shape"):
        raise DTypeError(f"KVCache: {name} is a {type(x).__name__}, but must be an array")
    shape = tuple(x.shape[:-2])
    is_batch = len(shape) == 2 and step.counts == (shape[1],) * shape[0]
    if not is_batch and shape != (sum(step.counts),):
        raise InvalidValueError(
            f"KVCache: {name} has shape {list(x.shape)}, but the step's sequences have "
            f"{list(step.counts)} new tokens"
        )
    return shape
