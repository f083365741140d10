"""Attention with one of its options, beside the peer that PyTorch users turn to for it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from treadle.bench.machines import Machine
from treadle.bench.timing import Call
from treadle.bench.workloads import COMPILE_SECONDS, Attention, sdpa_by
from treadle.reference.arrays import Array, dtype_name

_BLOCK = 128


def _flex_module() -> Any:
    return importlib.import_module("torch.nn.attention.flex_attention")


@cache
def _compiled_flex() -> Any:
    return importlib.import_module("torch").compile(_flex_module().flex_attention, dynamic=False)


@dataclass(frozen=True)
class _BesideFlex(Attention):
    """FlexAttention takes a function that says which keys are visible, and one for the scores."""

    is_captured = False
    setup_seconds = COMPILE_SECONDS

    def flex_mask(self, machine: Machine) -> Callable[..., Array]:
        return lambda batch, head, query, key: key <= query

    def flex_score(self, machine: Machine) -> Callable[..., Array] | None:
        return None

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if machine.torch is None:
            return {}
        blocks = _flex_module().create_block_mask(
            self.flex_mask(machine), None, None, self.tokens, self.tokens, device=machine.device
        )
        qkv = (x.swapaxes(1, 2) for x in inputs)
        options = {"score_mod": self.flex_score(machine), "block_mask": blocks}
        return {"Flex": partial(_compiled_flex(), *qkv, **options)}


@dataclass(frozen=True)
class BlockSparse(_BesideFlex):
    """A random share of the blocks, and those on the diagonal. `tokens` is a multiple of 128."""

    share: float = 0.25

    def _blocks(self) -> Array:
        count = self.tokens // _BLOCK
        return (np.random.default_rng(0).random((count, count)) < self.share) | np.eye(
            count, dtype=bool
        )

    def label(self) -> str:
        return f"{super().label()} blocks {self.share:.0%}"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"block_mask": machine.array(self._blocks(), "bool"), "block_size": (_BLOCK, _BLOCK)}

    def flops(self) -> float:
        return super().flops() * float(self._blocks().mean())

    def flex_mask(self, machine: Machine) -> Callable[..., Array]:
        blocks = machine.array(self._blocks(), "bool")
        return lambda batch, head, query, key: blocks[query // _BLOCK, key // _BLOCK]


@dataclass(frozen=True)
class Windowed(_BesideFlex):
    """Each token sees the `window` tokens that end with itself."""

    causal: bool = True
    window: int = 1024

    def label(self) -> str:
        return f"{super().label()} window {self.window}"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"causal": True, "window": (self.window - 1, 0)}

    def flops(self) -> float:
        scores = self.window * self.tokens - self.window * (self.window - 1) / 2
        return 4 * self.batch * self.heads * self.head_dim * scores

    def flex_mask(self, machine: Machine) -> Callable[..., Array]:
        window = self.window
        return lambda batch, head, query, key: (key <= query) & (key > query - window)


@dataclass(frozen=True)
class Softcapped(_BesideFlex):
    causal: bool = True
    softcap: int = 30

    def label(self) -> str:
        return f"{super().label()} softcap"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"causal": True, "softcap": self.softcap}

    def flex_score(self, machine: Machine) -> Callable[..., Array] | None:
        softcap = self.softcap
        return lambda score, batch, head, query, key: softcap * (score / softcap).tanh()


def _sdpa_peer(machine: Machine, inputs: list[Array], **options: Any) -> dict[str, Call]:
    torch, qkv = machine.torch, [x.swapaxes(1, 2) for x in inputs]
    if torch is None:
        return {}
    if machine.device == "cpu":
        return {
            "PyTorch": partial(torch.nn.functional.scaled_dot_product_attention, *qkv, **options)
        }
    return {"cuDNN": partial(sdpa_by, torch, "CUDNN_ATTENTION", *qkv, **options)}


@dataclass(frozen=True)
class Biased(Attention):
    """A dense bias for each sequence, which its heads share."""

    is_captured = False

    def label(self) -> str:
        return f"{super().label()} bias"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        # An outer product is quick to make, and the same for Treadle and its peer.
        factors = np.random.default_rng(0).standard_normal((2, self.batch, 1, self.tokens))
        rows, columns = machine.array(factors, dtype)
        return {"bias": rows[..., :, None] * columns[..., None, :]}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        bias = self.options(machine, dtype_name(inputs[0].dtype))["bias"]
        return _sdpa_peer(machine, inputs, attn_mask=bias)


@dataclass(frozen=True)
class Dropped(Attention):
    is_captured = False
    dropout: float = 0.1

    def label(self) -> str:
        return f"{super().label()} dropout"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"dropout": self.dropout, "seed": 1}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        return _sdpa_peer(machine, inputs, dropout_p=self.dropout)
