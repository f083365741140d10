"""Linear layers whose weights are GGUF blocks or EXL3 trellises."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import treadle
from treadle import Exl3Weight, GgufWeight, reference
from treadle.bench.machines import Machine
from treadle.bench.products import Linear
from treadle.bench.timing import Call
from treadle.bench.workloads import SAMPLED_ROWS, spread
from treadle.reference import weights
from treadle.reference.arrays import Array, dtype_name, namespace

Weight = GgufWeight | Exl3Weight

_POOL = 1024  # rows of 256 random weights, from which the device draws a large weight
_RUN = 128  # outputs that EXL3 rotates together
_TILE = 16


def _drawn(machine: Machine, pool: Array, *shape: int) -> Array:
    """Random entries of a NumPy array's first axis."""
    return machine.array(pool, dtype_name(pool.dtype))[machine.integers(len(pool), *shape)]


def _outer_runs(x: Array, run: int, axis: int = 0) -> Array:
    """The first and the last run along an axis."""
    ends = [x[(slice(None),) * axis + (end,)] for end in (slice(run), slice(-run, None))]
    return namespace(x).concatenate(ends, axis)


def _outer_rows(weight: Weight) -> Weight:
    """The weight of the first and the last `_RUN` outputs."""
    if isinstance(weight, GgufWeight):
        return GgufWeight(_outer_runs(weight.blocks, _RUN), weight.type)
    trellis, svh = _outer_runs(weight.trellis, _RUN // _TILE, 1), _outer_runs(weight.svh, _RUN)
    return Exl3Weight(trellis, weight.suh, svh, codebook=weight.codebook)


@dataclass(frozen=True)
class Gguf:
    type: str

    def __str__(self) -> str:
        return self.type

    def random(self, machine: Machine, outputs: int, depth: int) -> Weight:
        pool = weights.random_gguf(np.random.default_rng(0), self.type, _POOL, 256).blocks
        blocks = _drawn(machine, pool, outputs, depth // 256)
        return GgufWeight(blocks.reshape(outputs, -1), self.type)


@dataclass(frozen=True)
class Exl3:
    bits: float
    codebook: str = "3inst"

    def __str__(self) -> str:
        return f"EXL3 {self.bits} {self.codebook}"

    def random(self, machine: Machine, outputs: int, depth: int) -> Weight:
        pool = weights.random_exl3(np.random.default_rng(0), _POOL, 256, self.bits, self.codebook)
        tiles = pool.trellis.reshape(_POOL, -1)
        trellis = _drawn(machine, tiles, depth // _TILE, outputs // _TILE)
        suh, svh = _drawn(machine, pool.suh, depth), _drawn(machine, pool.svh, outputs)
        return Exl3Weight(trellis, suh, svh, codebook=self.codebook)


@dataclass(frozen=True)
class QuantizedLinear(Linear):
    """Its peers have the same weight, expanded to the dtype of x."""

    format: Gguf | Exl3

    def label(self) -> str:
        return f"{self.format} {super().label()}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        x = machine.random(dtype, self.rows, self.depth)
        return [x, self.format.random(machine, self.outputs, self.depth)]

    def decoded_weights(self) -> int:
        is_bound_by_decoding = isinstance(self.format, Exl3) and self.rows == 1
        return self.outputs * self.depth if is_bound_by_decoding else 0

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        x, *quantized = inputs
        rows = spread(self.rows, SAMPLED_ROWS, x)
        expected = getattr(reference, self.operation)(x[rows], *map(_outer_rows, quantized))
        return float(expected.error(_outer_runs(result[rows], _RUN, 1)))

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        x, *quantized = inputs
        dense = [weight.dequantize(x.dtype) for weight in quantized]
        if machine.device == "cuda" and self.operation == "linear":
            return super().peers(machine, [x, *dense])
        return {dtype_name(x.dtype): partial(getattr(treadle, self.operation), x, *dense)}

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        return {}


@dataclass(frozen=True)
class QuantizedGatedLinear(QuantizedLinear):
    """SwiGLU, whose gate and up weights each have half the outputs."""

    operation = "gated_linear"

    def label(self) -> str:
        return f"gated {super().label()}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        halves = [self.format.random(machine, self.outputs // 2, self.depth) for _ in range(2)]
        return [machine.random(dtype, self.rows, self.depth), *halves]
