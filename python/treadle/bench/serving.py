"""What a server does with its cache: attending to it, paged or quantized, and appending to it."""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

import treadle
from treadle import QuantizedKV, reference
from treadle._quantized import map_parts
from treadle.bench.machines import Machine
from treadle.bench.timing import Call
from treadle.bench.workloads import Workload, nbytes, sdpa_by, spread
from treadle.reference.arrays import Array, dtype_name

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
_GROUP = HEADS // KV_HEADS
_SAMPLED_SEQUENCES = 3
_SAMPLED_ROWS = 16
_DISTINCT_ROWS = 1024  # of a quantized cache


def _count(number: int) -> str:
    return f"{number // 1024}k" if number % 1024 == 0 else str(number)


@cache
def _quantized_rows(format: str) -> QuantizedKV:
    rows = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, HEAD_DIM))
    return reference.quantize(rows, format, rotated=True)


def _head_major_pages(machine: Machine, dtype: str, format: str | None, *pages: int) -> Any:
    """Gaussian [pages, page size, Hk, D], in which each head's rows of a page lie together."""
    shape = pages[0], KV_HEADS, pages[1]
    if format is None:
        return machine.random(dtype, *shape, HEAD_DIM).swapaxes(1, 2)
    rows, chosen = _quantized_rows(format), machine.integers(_DISTINCT_ROWS, *shape)
    values, scales = (
        machine.array(part, part.dtype.name)[chosen].swapaxes(1, 2)
        for part in (rows.values, rows.scales)
    )
    return replace(rows, values=values, scales=scales)


def _part(kv: Any, index: Any) -> Any:
    return map_parts(kv, lambda part: part[index])


def _row_bytes(kv: Any) -> int:
    """Of one token, in all heads."""
    return nbytes(_part(kv, (0, 0)))


@dataclass(frozen=True)
class Decoding(Workload):
    """32 query heads on 8 KV heads of 128. Each sequence's queries are its last tokens."""

    operation = "attention"
    lengths: tuple[int, ...]  # all alike, unless there are pages
    queries: int = 1
    page_size: int | None = None  # the pages are shuffled

    def label(self) -> str:
        shortest, longest = _count(min(self.lengths)), _count(max(self.lengths))
        words = [f"b{len(self.lengths)}", f"kv{shortest}"]
        words[-1] += f"..{longest}" if longest != shortest else ""
        words += [f"m{_count(self.queries)}"] if self.queries > 1 else []
        return " ".join(words + ([f"page {self.page_size}"] if self.page_size else []))

    def query_counts(self) -> list[int]:
        return [self.queries] * len(self.lengths)

    def _page_rows(self) -> int:
        """Without pages, each sequence counts as one."""
        return self.page_size or max(self.lengths)

    def page_counts(self) -> Array:
        return -(-np.array(self.lengths) // self._page_rows())

    def cache_shape(self) -> tuple[int, int]:
        """Its pages, and the rows of each."""
        return int(self.page_counts().sum()), self._page_rows()

    def cache(self, machine: Machine, dtype: str) -> Any:
        return machine.random(dtype, *self.cache_shape(), KV_HEADS, HEAD_DIM)

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        q = machine.random(dtype, len(self.lengths), self.queries, HEADS, HEAD_DIM)
        return [q, self.cache(machine, dtype), self.cache(machine, dtype)]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": True} if max(self.query_counts()) > 1 else {}
        if self.page_size:
            counts = self.page_counts()
            table = np.zeros((len(counts), counts.max()), np.int32)
            is_used = np.arange(counts.max()) < counts[:, None]
            table[is_used] = np.random.default_rng(0).permutation(counts.sum())
            options["page_table"] = machine.array(table, "int32")
            options["kv_lengths"] = machine.array(self.lengths, "int32")
        return options

    def flops(self) -> float:
        pairs = zip(self.query_counts(), self.lengths, strict=True)
        return 4 * HEADS * HEAD_DIM * sum(m * (keys - (m - 1) / 2) for m, keys in pairs)

    def traffic(self, inputs: list[Array], result: Array) -> int:
        q, k, v = inputs
        return nbytes(q, result) + sum(self.lengths) * (_row_bytes(k) + _row_bytes(v))

    def sequence(self, x: Array, index: int) -> Array:
        """One sequence of q or of the output, as a batch of one."""
        return x[index : index + 1]

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        """Of a few sequences, the longest among them, and for each of one KV head's group."""
        sampled = np.linspace(0, len(self.lengths) - 1, _SAMPLED_SEQUENCES - 1).astype(int).tolist()
        errors = []
        for turn, index in enumerate(dict.fromkeys([*sampled[::-1], int(np.argmax(self.lengths))])):
            head = KV_HEADS - 1 - 3 * turn
            heads = slice(_GROUP * head, _GROUP * (head + 1))
            q, out = (self.sequence(x, index)[:, :, heads] for x in (inputs[0], result))
            own, pages = dict(options), slice(index, index + 1)
            own.pop("cu_seqlens_q", None)
            if self.page_size:
                own |= {name: options[name][pages] for name in ("page_table", "kv_lengths")}
                pages = slice(None)
            k, v = (_part(kv, (pages, slice(None), slice(head, head + 1))) for kv in inputs[1:])
            rows = spread(q.shape[1], _SAMPLED_ROWS, q)
            errors.append(reference.attention(q, k, v, **own, rows=rows).error(out[:, rows]))
        return max(errors)

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        torch, qkv = machine.torch, [x.swapaxes(1, 2) for x in inputs]
        if torch is None:
            return {}
        if machine.device == "cpu":
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return {"PyTorch": partial(sdpa, *qkv, enable_gqa=True)}
        return {
            "cuDNN": partial(sdpa_by, torch, "CUDNN_ATTENTION", *qkv, enable_gqa=True),
            "FA2": partial(sdpa_by, torch, "FLASH_ATTENTION", *qkv, enable_gqa=True),
        }

    def _own_call(self, machine: Machine, inputs: list[Array]) -> Call:
        options = self.options(machine, dtype_name(inputs[0].dtype))
        return partial(treadle.attention, *inputs, **options)


@dataclass(frozen=True)
class Ragged(Decoding):
    """Beside the framework's sum of as many bytes as the sequences hold."""

    def label(self) -> str:
        return f"{super().label()} {sum(self.lengths) * KV_HEADS * HEAD_DIM * 4 / 1e6:.0f} MB"

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        elements = 2 * sum(self.lengths) * KV_HEADS * HEAD_DIM
        return {"read": machine.random(dtype_name(inputs[0].dtype), elements).sum}


@dataclass(frozen=True)
class Speculative(Decoding):
    """Beside Treadle's call with each sequence's last query alone."""

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        q, k, v = inputs
        return {"one query": replace(self, queries=1)._own_call(machine, [q[:, -1:], k, v])}


@dataclass(frozen=True)
class Paged(Decoding):
    """Beside Treadle's call on a dense copy. The sequences are alike, and fill their pages."""

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        table = self.options(machine, dtype_name(inputs[0].dtype))["page_table"]
        dense = [kv[table].reshape(len(table), -1, KV_HEADS, HEAD_DIM) for kv in inputs[1:]]
        return {"dense": replace(self, page_size=None)._own_call(machine, [inputs[0], *dense])}


@dataclass(frozen=True)
class Invariant(Decoding):
    """Beside the same call without `batch_invariant`."""

    def label(self) -> str:
        return f"{super().label()} invariant"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {**super().options(machine, dtype), "batch_invariant": True}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        default = Decoding(self.lengths, self.queries, self.page_size)
        return {"default": default._own_call(machine, inputs)}


@dataclass(frozen=True)
class Mixed(Decoding):
    """A packed batch that opens with a prefill, beside one call for it and one for the rest."""

    def label(self) -> str:
        decodes = f"b{len(self.lengths) - 1} kv{_count(self.lengths[-1])}"
        return f"prefill {_count(self.lengths[0])} + {decodes} page {self.page_size}"

    def query_counts(self) -> list[int]:
        return [self.lengths[0], *super().query_counts()[1:]]

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        q = machine.random(dtype, sum(self.query_counts()), HEADS, HEAD_DIM)
        return [q, self.cache(machine, dtype), self.cache(machine, dtype)]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        offsets = machine.array(np.cumsum([0, *self.query_counts()]), "int32")
        return {**super().options(machine, dtype), "cu_seqlens_q": offsets}

    def sequence(self, x: Array, index: int) -> Array:
        counts = self.query_counts()
        return x[None, sum(counts[:index]) : sum(counts[: index + 1])]

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        q, k, v = inputs
        options = self.options(machine, dtype_name(q.dtype))
        table, lengths = options["page_table"], options["kv_lengths"]
        attend = partial(treadle.attention, k=k, v=v, causal=True)
        own_pages = table[:1, : self.page_counts()[0]]
        prefill = partial(attend, self.sequence(q, 0), page_table=own_pages, kv_lengths=lengths[:1])
        rest = q[self.lengths[0] :].reshape(-1, self.queries, HEADS, HEAD_DIM)
        decode = partial(attend, rest, page_table=table[1:], kv_lengths=lengths[1:])
        return {"separate": lambda: (prefill(), decode())}


@dataclass(frozen=True)
class Quantized(Decoding):
    """A rotated cache, beside the same pages in 16 bits."""

    format: str | None = "int8"

    def label(self) -> str:
        return f"{super().label()} {self.format}"

    def cache(self, machine: Machine, dtype: str) -> Any:
        return _head_major_pages(machine, dtype, self.format, *self.cache_shape())

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        plain, dtype = replace(self, format=None), dtype_name(inputs[0].dtype)
        return {dtype: plain._own_call(machine, plain.inputs(machine, dtype))}


@dataclass(frozen=True)
class Append(Workload):
    """A prompt's keys, which are turned on the way, and values, beside a cache of 16 bits."""

    operation = "cache_append"
    tokens: int  # whole pages
    page_size: int
    format: str | None

    def label(self) -> str:
        return f"append s{_count(self.tokens)} page {self.page_size} {self.format}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        shape = self.tokens // self.page_size, self.page_size
        pages = np.random.default_rng(0).permutation(shape[0])
        slots = (pages[:, None] * self.page_size + np.arange(self.page_size)).ravel()
        return [
            *(machine.random(dtype, self.tokens, KV_HEADS, HEAD_DIM) for _ in "kv"),
            *(_head_major_pages(machine, dtype, self.format, *shape) for _ in "kv"),
            machine.array(slots, "int32"),
        ]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        turns = np.outer(np.arange(self.tokens), np.geomspace(1, 1e-4, HEAD_DIM // 2))
        turns = (turns % math.tau).astype(np.float32)
        return {
            "cos": machine.array(np.cos(turns), "float32"),
            "sin": machine.array(np.sin(turns), "float32"),
        }

    def traffic(self, inputs: list[Array], result: Array) -> int:
        return nbytes(*inputs)

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        k, v, k_cache, v_cache, slots = inputs
        rows = spread(self.tokens, _SAMPLED_ROWS, k)
        both = reference.cache_append(k[rows], v[rows], k_cache, v_cache, **options, positions=rows)
        return max(
            expected.error(reference.read_slots(kv, slots[rows]))
            for expected, kv in zip(both, (k_cache, v_cache), strict=True)
        )

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        dtype = dtype_name(inputs[0].dtype)
        plain = replace(self, format=None).inputs(machine, dtype)
        return {dtype: partial(treadle.cache_append, *plain, **self.options(machine, dtype))}
