"""What is timed: a call of Treadle, its work, its error, and how its peers do the same."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from treadle import QuantizedKV, reference
from treadle._weights import QuantizedWeight
from treadle.bench.machines import Machine
from treadle.bench.timing import Call
from treadle.reference.arrays import Array, moved

SAMPLED_ROWS = 32
COMPILE_SECONDS = 120


def spread(count: int, most: int, like: Array) -> Array:
    """At most `most` indices below `count`, the first and the last among them."""
    return moved(np.linspace(0, count - 1, min(count, most)).round().astype(np.int64), like)


def in_float32(function: Any, *arrays: Array) -> Array:
    """NumPy has fast arithmetic in no narrower type."""
    result = function(*(x.astype(np.float32, copy=False) for x in arrays))
    return result.astype(arrays[0].dtype, copy=False)


@dataclass(frozen=True)
class Workload(ABC):
    """One call of `treadle.<operation>`. Its inputs rotate past the caches; its options do not."""

    operation: ClassVar[str]
    is_captured: ClassVar[bool] = True  # whether its peers are known to work in a CUDA graph
    setup_seconds: ClassVar[float] = 0  # how long a peer may take to compile
    changes_inputs: ClassVar[bool] = False  # if so, the call that is checked gets copies

    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def inputs(self, machine: Machine, dtype: str) -> list[Array]: ...

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {}

    def bind(self, function: Any, inputs: list[Array], **options: Any) -> Call:
        """A call of `function`, which takes the operation's arguments."""
        return partial(function, *inputs, **options)

    def flops(self) -> float:
        """The arithmetic of its matrix products."""
        return 0

    def decoded_weights(self) -> int:
        """How many weights it decodes, if that rather than memory or arithmetic bounds it."""
        return 0

    def traffic(self, inputs: list[Array], result: Array) -> int:
        """The bytes that it must read and write."""
        return nbytes(*inputs, result)

    @abstractmethod
    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        """The share of the allowed error that sampled rows of `result` use."""

    @abstractmethod
    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        """Calls that do the same work. Whatever a program would prepare once is prepared here."""

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        """Calls that only move as many bytes, and that race as peers do."""
        return {}


def sdpa_by(torch: Any, backend: str, *heads_first: Array, **options: Any) -> Array:
    attention = torch.nn.attention
    with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options)


def _numpy_attention(q: Array, k: Array, v: Array, *, causal: bool) -> Array:
    """One head at a time, on [B, H, S, D]."""
    out = np.empty_like(q, shape=(*q.shape[:3], v.shape[3]))
    hidden = np.triu(np.full((q.shape[2],) * 2, -np.inf, np.float32), 1) if causal else None
    for b, h in np.ndindex(q.shape[:2]):
        kv = b, h * k.shape[1] // q.shape[1]
        scores = (q[b, h] * q.shape[3] ** -0.5) @ k[kv].T
        if hidden is not None:
            scores += hidden
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        out[b, h] = scores @ v[kv] / scores.sum(-1, keepdims=True)
    return out


def _attention_error(inputs: list[Array], options: dict[str, Any], result: Array) -> float:
    rows = spread(result.shape[-3], SAMPLED_ROWS, result)
    return reference.attention(*inputs, **options, rows=rows).error(result[..., rows, :, :])


@dataclass(frozen=True)
class Attention(Workload):
    """Self-attention over a dense batch."""

    operation = "attention"
    batch: int
    tokens: int
    heads: int
    head_dim: int
    causal: bool = False
    kv_heads: int | None = None
    value_dim: int | None = None
    heads_first: bool = False  # stored as [B, H, S, D]
    pinned_peers: bool = True  # on a GPU, cuDNN and FA2 in place of whichever SDPA picks

    def label(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        mask = "causal" if self.causal else "full"
        sizes = f"{self.head_dim}/{self.value_dim}" if self.value_dim else self.head_dim
        return f"d{sizes} {mask} s{self.tokens} b{self.batch} h{heads}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        def tensor(heads: int, size: int) -> Array:
            if not self.heads_first:
                return machine.random(dtype, self.batch, self.tokens, heads, size)
            return machine.random(dtype, self.batch, heads, self.tokens, size).swapaxes(1, 2)

        kv_heads = self.kv_heads or self.heads
        q, k = tensor(self.heads, self.head_dim), tensor(kv_heads, self.head_dim)
        return [q, k, tensor(kv_heads, self.value_dim or self.head_dim)]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"causal": True} if self.causal else {}

    def flops(self) -> float:
        scores = self.batch * self.heads * self.tokens**2 / (1 + self.causal)
        return 2 * scores * (self.head_dim + (self.value_dim or self.head_dim))

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        return _attention_error(inputs, options, result)

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        torch, qkv = machine.torch, [x.swapaxes(1, 2) for x in inputs]
        if torch is None:
            attend = partial(_numpy_attention, causal=self.causal)
            return {"NumPy": partial(in_float32, attend, *qkv)}
        wanted = {"is_causal": self.causal, "enable_gqa": self.kv_heads is not None}
        options = {name: True for name, is_on in wanted.items() if is_on}
        if machine.device == "cpu" or not self.pinned_peers:
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return {"PyTorch": partial(sdpa, *qkv, **options)}
        return {
            "cuDNN": partial(sdpa_by, torch, "CUDNN_ATTENTION", *qkv, **options),
            "FA2": partial(sdpa_by, torch, "FLASH_ATTENTION", *qkv, **options),
        }


@dataclass(frozen=True)
class PackedAttention(Workload):
    """Self-attention over sequences of different lengths, laid end to end."""

    operation = "attention"
    lengths: tuple[int, ...]
    heads: int
    head_dim: int
    causal: bool = False

    def label(self) -> str:
        mask = "causal" if self.causal else "encoder"
        return f"d{self.head_dim} {mask} {len(self.lengths)} of s<={max(self.lengths)}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        shape = sum(self.lengths), self.heads, self.head_dim
        return [machine.random(dtype, *shape) for _ in range(3)]

    def _offsets(self, machine: Machine) -> Array:
        return machine.array(np.cumsum([0, *self.lengths]), "int32")

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"causal": self.causal, "cu_seqlens_q": self._offsets(machine)}

    def flops(self) -> float:
        scores = sum(length**2 for length in self.lengths) / (1 + self.causal)
        return 4 * self.heads * self.head_dim * scores

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        return _attention_error(inputs, options, result)

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if machine.device == "cpu":
            return {}
        offsets, longest = self._offsets(machine), max(self.lengths)
        arguments = (*inputs, offsets, offsets, longest, longest, 0.0, self.causal, False)
        return {"FA2": lambda: machine.torch.ops.aten._flash_attention_forward(*arguments)[0]}


def nbytes(*arrays: Array) -> int:
    def of_one(x: Array) -> int:
        if isinstance(x, QuantizedKV):
            return nbytes(x.values, x.scales)
        if isinstance(x, QuantizedWeight):
            return x.nbytes
        return int(math.prod(x.shape) * x.itemsize)

    return sum(map(of_one, arrays))
