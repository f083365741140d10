"""The gradients of the products, which are more products. They are called as `_gradients` are."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._frameworks import dtype_name
from treadle.torch import _gradients
from treadle.torch._gradients import Gradients, Names, column_sums, pick
from treadle.torch._signature import Call


def matmul(
    wanted: Names, d_out: Tensor, a: Tensor, b: Tensor, layouts: dict[str, Any], **call: Any
) -> Gradients:
    options = pick(call, "alpha", "precision")
    d_sums = d_out.contiguous()
    if call["activation"] is not None:
        sums = treadle.matmul(a, b, bias=call["bias"], out_dtype=d_out.dtype, **options)
        d_sums = treadle.gated_backward(d_sums, sums, activation=call["activation"])
    gradients = {}
    if "a" in wanted:
        gradients["a"] = _summed_product(d_sums, b.mT, *layouts["a"], **options)
    if "b" in wanted:
        gradients["b"] = _summed_product(a.mT, d_sums, *layouts["b"], **options)
    if "bias" in wanted:
        gradients["bias"] = column_sums(d_sums)
    return gradients


def linear(
    wanted: Names, d_out: Tensor, x: Tensor, weight: Tensor, layouts: dict[str, Any], **call: Any
) -> Gradients:
    options, d_out = pick(call, "precision"), d_out.contiguous()
    gradients = {}
    if "x" in wanted:
        gradients["x"] = _product(treadle.linear, d_out, weight.mT, layouts["x"][1], options)
    if "weight" in wanted:
        dtype = layouts["weight"][1]
        gradients["weight"] = _product(treadle.matmul, _rows(d_out).mT, _rows(x), dtype, options)
    if "bias" in wanted:
        gradients["bias"] = column_sums(d_out)
    return gradients


def gated_linear(
    wanted: Names, d_out: Tensor, x: Tensor, w_gate: Tensor, w_up: Tensor, **call: Any
) -> Gradients:
    """Computes the projections again. `treadle.gated_linear` keeps them, unless given a kernel."""
    options = pick(call, "precision")
    dtype = torch.promote_types(d_out.dtype, torch.promote_types(x.dtype, w_gate.dtype))
    gate, value = (treadle.linear(x, w, out_dtype=dtype, **options) for w in (w_gate, w_up))
    d_halves = _gradients.gated(wanted, d_out.to(dtype), gate, value, **call)

    layouts = {"x": (x.shape, dtype), "weight": call["layouts"]["w_gate"]}
    gradients: Gradients = {}
    for name, weight, d_half in (
        ("w_gate", w_gate, d_halves["gate"]),
        ("w_up", w_up, d_halves["value"]),
    ):
        names = [own for own, whole in (("x", "x"), ("weight", name)) if whole in wanted]
        found = linear(names, d_half, x, weight, layouts, **options)
        gradients[name] = found.get("weight")
        if "x" in found:
            gradients["x"] = gradients["x"] + found["x"] if "x" in gradients else found["x"]
    return gradients


def quantized_linear(
    wanted: Names, d_out: Tensor, layouts: dict[str, Any], **call: Any
) -> Gradients:
    """The dense weight lives only as long as this does."""
    gradients = {}
    if "x" in wanted:
        dtype = layouts["x"][1]
        gradients["x"] = _through(d_out.contiguous(), "weight", dtype, dtype, call)
    if "bias" in wanted:
        gradients["bias"] = column_sums(d_out)
    return gradients


def quantized_gated_linear(wanted: Names, d_out: Tensor, x: Tensor, **call: Any) -> Gradients:
    """Computes the projections again."""
    options = None, dtype_name(d_out.dtype), call["precision"], None
    gate, value = (
        torch.ops.treadle.quantized_linear(x, *_parts(name, call), *options)
        for name in ("w_gate", "w_up")
    )
    d_halves = _gradients.gated(wanted, d_out, gate, value, **call)
    from_gate = _through(d_halves["gate"], "w_gate", x.dtype, torch.float32, call)
    return {"x": from_gate + _through(d_halves["value"], "w_up", x.dtype, torch.float32, call)}


def _parts(weight: str, call: Call) -> list[Any]:
    suffixes = "", "_suh", "_svh", "_type", "_multiplier", "_outputs", "_inputs"
    return [call[weight + suffix] for suffix in suffixes]


def _through(
    d_out: Tensor, weight: str, dense_dtype: torch.dtype, dtype: torch.dtype, call: Call
) -> Tensor:
    """d_out @ a quantized weight."""
    dense = torch.ops.treadle.dequantize(
        *_parts(weight, call), dtype_name(dense_dtype), False, None
    )
    return _product(treadle.linear, d_out, dense.mT, dtype, pick(call, "precision"))


def _product(
    multiply: Callable[..., Tensor], left: Tensor, right: Tensor, dtype: torch.dtype, options: Call
) -> Tensor:
    """In `dtype`, if these operands can give it. Otherwise autograd rounds the float32 result."""
    out_dtype = dtype if dtype in (left.dtype, right.dtype) else torch.float32
    return multiply(left, right, out_dtype=out_dtype, **options)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _summed_product(
    left: Tensor, right: Tensor, shape: Sequence[int], dtype: torch.dtype, **options: Any
) -> Tensor:
    """left @ right, summed over each run of matrices that one matrix of `shape` stood for.

    A run joins the axis that the product sums over, so its terms are never stored or rounded.
    """
    if left.numel() == 0 or right.numel() == 0:
        return left.new_zeros(shape, dtype=dtype)
    rank = max(left.ndim, right.ndim)
    left, right = (x[(None,) * (rank - x.ndim)] for x in (left, right))
    batch = (1,) * (rank - len(shape)) + tuple(shape[:-2])
    # Where the operand was repeated, both sides have the result's full size.
    runs = [
        max(*sizes) // size for size, *sizes in zip(batch, left.shape, right.shape, strict=False)
    ]
    if math.prod(runs) != 1:
        left, right = _join_runs(left.mT, runs).mT, _join_runs(right, runs)
    return _product(treadle.matmul, left, right, dtype, options).reshape(shape)


def _join_runs(x: Tensor, runs: list[int]) -> Tensor:
    """[B0 * R0, B1 * R1, ..., K, N] as [B0, B1, ..., R0 * R1 * ... * K, N]."""
    batch = [size // run for size, run in zip(x.shape, runs, strict=False)]
    split = x.reshape(*(n for pair in zip(batch, runs, strict=True) for n in pair), *x.shape[-2:])
    count = len(runs)
    joined = split.permute(*range(0, 2 * count, 2), *range(1, 2 * count, 2), -2, -1)
    return joined.flatten(count, -2)
