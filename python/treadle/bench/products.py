"""Matrix products: linear layers, gated ones, and the two products of grouped attention."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import treadle
from treadle import reference
from treadle.bench.machines import Machine
from treadle.bench.rowwise import torch_glu
from treadle.bench.timing import Call
from treadle.bench.workloads import COMPILE_SECONDS, SAMPLED_ROWS, Workload, in_float32, spread
from treadle.reference.arrays import Array, dtype_name

_SAMPLED_COLUMNS = 256


def _sampled(result: Array) -> tuple[Array, Array]:
    """The rows and the columns of a product that are checked."""
    rows, columns = result.shape[-2:]
    return spread(rows, SAMPLED_ROWS, result), spread(columns, _SAMPLED_COLUMNS, result)


@dataclass(frozen=True)
class Linear(Workload):
    operation = "linear"
    rows: int
    outputs: int
    depth: int

    def label(self) -> str:
        return f"m{self.rows} n{self.outputs} k{self.depth}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        return [machine.random(dtype, rows, self.depth) for rows in (self.rows, self.outputs)]

    def flops(self) -> float:
        return 2 * self.rows * self.outputs * self.depth

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        (x, weight), (rows, columns) = inputs, _sampled(result)
        return reference.linear(x[rows], weight[columns]).error(result[rows][:, columns])

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        x, weight = inputs
        if machine.torch is None:
            return {"NumPy": partial(in_float32, np.matmul, x, weight.T)}
        linear = machine.torch.nn.functional.linear
        if machine.device == "cuda":
            return {"cuBLAS": partial(linear, x, weight)}
        if self.rows == 1:
            return {"PyTorch": partial(linear, x, weight)}
        # Few CPUs have 16-bit arithmetic, and without it PyTorch's 16-bit product is no rival.
        return {"PyTorch float32": partial(linear, x.float(), weight.float())}

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        is_streamed = self.rows == 1 and machine.device == "cpu"
        return machine.reading(inputs[1]) if is_streamed else {}


@dataclass(frozen=True)
class MixedLinear(Linear):
    """float32 activations, as ggml has them, beside calls with activations of the weight's type."""

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        x = machine.random("float32", self.rows, self.depth)
        return [x, machine.random(dtype, self.outputs, self.depth)]

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        x, weight = inputs
        dtype = dtype_name(weight.dtype)
        narrow = [machine.cast(x, dtype), weight]
        return {f"all {dtype}": partial(treadle.linear, *narrow), **super().peers(machine, narrow)}


@dataclass(frozen=True)
class GatedLinear(Linear):
    """SwiGLU. The weights are halves of one tensor, so that the peer needs only one product."""

    operation = "gated_linear"
    setup_seconds = COMPILE_SECONDS

    def _halves(self, weight: Array) -> tuple[Array, Array]:
        return weight[: self.outputs // 2], weight[self.outputs // 2 :]

    def bind(self, function: Any, inputs: list[Array], **options: Any) -> Call:
        return partial(function, inputs[0], *self._halves(inputs[1]), **options)

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        (x, weight), (rows, columns) = inputs, _sampled(result)
        expected = reference.gated_linear(x[rows], *(w[columns] for w in self._halves(weight)))
        return expected.error(result[rows][:, columns])

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        if machine.torch is None:
            return {}
        linear, glu = machine.torch.nn.functional.linear, machine.compiled(torch_glu)
        name = "cuBLAS, compiled" if machine.device == "cuda" else "PyTorch"
        return {name: lambda: glu(linear(*inputs), "silu")}

    def bounds(self, machine: Machine, inputs: list[Array], traffic: int) -> dict[str, Call]:
        return {}


@dataclass(frozen=True)
class GroupedScores(Workload):
    """K.Q for 32 query heads on 8 KV heads of 128, as a matmul that repeats each KV head."""

    operation = "matmul"
    batch: int
    queries: int
    keys: int

    def _sizes(self) -> str:
        return f"b{self.batch} m{self.queries} kv{self.keys}"

    def label(self) -> str:
        return f"K.Q {self._sizes()}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        q = machine.random(dtype, self.batch, 32, self.queries, 128)
        return [q, machine.random(dtype, self.batch, 8, self.keys, 128).swapaxes(2, 3)]

    def flops(self) -> float:
        return 2 * self.batch * 32 * self.queries * self.keys * 128

    def error(self, inputs: list[Array], options: dict[str, Any], result: Array) -> float:
        (a, b), (rows, columns) = inputs, _sampled(result)
        expected = reference.matmul(a[:, :, rows], b[..., columns])
        return expected.error(result[:, :, rows][..., columns])

    def peers(self, machine: Machine, inputs: list[Array]) -> dict[str, Call]:
        a, b = inputs
        folded = a.reshape(self.batch, 8, 4 * self.queries, -1)
        groups = a.reshape(self.batch, 8, 4, self.queries, -1)
        matmul = machine.torch.matmul if machine.torch else partial(in_float32, np.matmul)
        return {
            "folded": partial(matmul, folded, b),
            "broadcast": partial(matmul, groups, b[:, :, None]),
        }


@dataclass(frozen=True)
class GroupedValues(GroupedScores):
    """The P.V that follows."""

    def label(self) -> str:
        return f"P.V {self._sizes()}"

    def inputs(self, machine: Machine, dtype: str) -> list[Array]:
        weights = machine.random(dtype, self.batch, 32, self.queries, self.keys)
        return [weights, machine.random(dtype, self.batch, 8, self.keys, 128)]
