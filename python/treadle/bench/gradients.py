"""Attention's backward pass, against the peers' backward passes alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import treadle
from treadle import reference
from treadle.bench.machines import Machine
from treadle.bench.timing import Call
from treadle.bench.workloads import Attention, PackedAttention, Workload, nbytes
from treadle.reference.arrays import Array


def _backward_of(torch: Any, forward: Call, leaves: list[Array], d_out: Array) -> Call:
    """The forward pass runs now. If a peer refuses it, the race's call fails the same way."""
    out = cache(forward)
    with suppress(RuntimeError):
        out()
    return lambda: torch.autograd.grad(out(), leaves, d_out, retain_graph=True)


@dataclass(frozen=True)
class Backward(Workload):
    """Every pass from d_out to dq, dk and dv. The inputs are (d_out, q, k, v, out, lse)."""

    operation = "attention_backward"
    is_captured = False  # autograd works on the forward pass's stream, not on the capture's
    forward: Attention | PackedAttention

    def label(self) -> str:
        return self.forward.label()

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        qkv = self.forward.inputs(machine, dtype)
        out, lse = treadle.attention(*qkv, **self.options(machine, dtype), return_lse=True)
        return [machine.random(dtype, *out.shape), *qkv, out, lse]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return self.forward.options(machine, dtype)

    def flops(self) -> float:
        return self.forward.flops() * 5 / 2

    def traffic(self, inputs: list[Array], result: Array) -> int:
        return nbytes(*inputs, *result)

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        """Of the last KV head and its query heads, in a dense batch's last sequence."""
        *by_token, lse = inputs
        kv_heads = by_token[2].shape[-2]
        batch = () if isinstance(self.forward, PackedAttention) else (slice(-1, None),)

        def sampled(x: Array) -> Array:
            return x[*batch, :, -x.shape[-2] // kv_heads :]

        lse = sampled(lse.swapaxes(-1, -2)[..., None])[..., 0].swapaxes(-1, -2)
        arrays = [*map(sampled, by_token), lse]
        expected = reference.attention_backward(*arrays, **options)
        return max(each.error(sampled(x)) for each, x in zip(expected, result, strict=True))

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if machine.torch is None:
            return {}
        d_out = inputs[0].swapaxes(1, 2) if isinstance(self.forward, Attention) else inputs[0]
        leaves = [x.detach().requires_grad_() for x in inputs[1:4]]
        return {
            name: _backward_of(machine.torch, forward, leaves, d_out)
            for name, forward in self.forward.peers(machine, leaves).items()
        }


@dataclass(frozen=True)
class Deterministic(Backward):
    """Against Treadle's own default."""

    def label(self) -> str:
        return f"{super().label()} deterministic"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {**super().options(machine, dtype), "deterministic": True}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        options = super().options(machine, "float32")
        return {"default": partial(treadle.attention_backward, *inputs, **options)}
