"""Operations that take each row once, and that memory should bound: Hadamard, gates and norms."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from treadle import reference
from treadle.bench.machines import Machine
from treadle.bench.timing import Call
from treadle.bench.workloads import (
    COMPILE_SECONDS,
    SAMPLED_ROWS,
    Workload,
    in_float32,
    nbytes,
    spread,
)
from treadle.reference.arrays import Array, dtype_name, namespace

_LARGEST_MATMUL_BLOCK = 128  # beyond it, nobody would multiply by the matrix
_EPS = 1e-6


@dataclass(frozen=True)
class _Rowwise(Workload):
    rows: int
    width: int  # of the input

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        return [machine.random(dtype, self.rows, self.width)]

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        rows = spread(self.rows, SAMPLED_ROWS, result)
        sampled = [x[rows] if x.ndim > 1 else x for x in inputs]
        expected = self.bind(getattr(reference, self.operation), sampled, **options)()
        return float(expected.error(result[rows]))

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        return machine.copying(inputs[0], traffic // 2)


@dataclass(frozen=True)
class Hadamard(_Rowwise):
    operation = "hadamard"
    block: int = 128
    base: int | None = None  # the order of the caller's matrix

    def label(self) -> str:
        base = f" base {self.base}" if self.base else ""
        return f"{self.rows}x{self.width} block {self.block}{base}"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        if self.base is None:
            return {"block": self.block}
        # Any signs take as long as a Hadamard matrix's, and check the result as well.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (self.base, self.base))
        return {"block": self.block, "base": machine.array(signs, dtype)}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if self.base or _LARGEST_MATMUL_BLOCK % self.block:
            return {}
        blocks = inputs[0].reshape(-1, self.block)
        index = np.arange(self.block)
        signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
        matrix = machine.array(signs / math.sqrt(self.block), dtype_name(blocks.dtype))
        matmul = machine.torch.matmul if machine.torch else partial(in_float32, np.matmul)
        return {"matmul": partial(matmul, blocks, matrix)}


@dataclass(frozen=True)
class QuantizedHadamard(_Rowwise):
    operation = "hadamard_quantize"
    block: int = 128
    codes: str = "int8"  # their dtype

    def label(self) -> str:
        return f"{self.rows}x{self.width} block {self.block} {self.codes}"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"dtype": self.codes, "block": self.block}

    def traffic(self, inputs: list[Array], result: Array) -> int:
        return nbytes(*inputs, *result)

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        values, scales = result
        rows = spread(self.rows, SAMPLED_ROWS, scales)
        # Sampled as bytes, since few of PyTorch's operations take FP8.
        codes = values.view(namespace(values).uint8)[rows].view(values.dtype)
        expected = reference.hadamard_quantize(inputs[0][rows], **options)
        return expected.error(reference.dequantize_blocks(codes, scales[rows]))

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        return {}


def torch_glu(functional: Any, x: Array, activation: str) -> Array:
    """`Glu` as a model written in PyTorch has it."""
    if activation == "sigmoid":
        return functional.glu(x)
    gate, value = x.chunk(2, -1)
    if activation == "swiglu_oai":
        gate = gate.clamp(max=7.0)
        return gate * (1.702 * gate).sigmoid() * (value.clamp(-7.0, 7.0) + 1)
    if activation == "gelu_quick":
        return gate * (1.702 * gate).sigmoid() * value
    if activation == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * value
    return getattr(functional, activation)(gate) * value


@dataclass(frozen=True)
class Glu(_Rowwise):
    """The gate is the first half, as in Llama, but the second in the original, "sigmoid", GLU."""

    operation = "glu"
    setup_seconds = COMPILE_SECONDS
    activation: str = "silu"

    def label(self) -> str:
        return f"{self.activation} {self.rows}x{self.width}"

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        gate = "second" if self.activation == "sigmoid" else "first"
        return {"activation": self.activation, "gate": gate}

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        (x,) = inputs
        if machine.torch:
            return {machine.formula_peer: partial(machine.compiled(torch_glu), x, self.activation)}
        formula = {
            "silu": lambda gate, value: gate * value / (1 + np.exp(-gate)),
            "sigmoid": lambda value, gate: value / (1 + np.exp(-gate)),
        }.get(self.activation)
        return {"NumPy": partial(in_float32, formula, *np.split(x, 2, -1))} if formula else {}


def _torch_rms_norm(functional: Any, x: Array, weight: Array, residual: Array = None) -> Array:
    total = x if residual is None else residual.add_(x)
    return functional.rms_norm(total, weight.shape, weight, _EPS)


@dataclass(frozen=True)
class RmsNorm(_Rowwise):
    operation = "rms_norm"
    setup_seconds = COMPILE_SECONDS
    changes_inputs = True
    residual: bool = False

    def label(self) -> str:
        return f"{self.rows}x{self.width}{' residual' * self.residual}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        x, weight = machine.random(dtype, self.rows, self.width), machine.random(dtype, self.width)
        return [x, weight, machine.random(dtype, *x.shape)] if self.residual else [x, weight]

    def options(self, machine: Machine, dtype: str) -> dict[str, Any]:
        return {"eps": _EPS}

    def bind(self, function: Any, inputs: list[Array], **options: Any) -> Call:
        residual = inputs[2] if self.residual else None
        return partial(function, *inputs[:2], residual=residual, **options)

    def traffic(self, inputs: list[Array], result: Array) -> int:
        return nbytes(*inputs, *inputs[2:], result)

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if machine.torch is None:
            return {}
        return {machine.formula_peer: partial(machine.compiled(_torch_rms_norm), *inputs)}

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        return {} if self.residual else machine.copying(inputs[0], nbytes(inputs[0]))
