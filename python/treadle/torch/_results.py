"""Each operation's results, unwritten, under the names of the arguments that would take them.

These are the fake kernels. They check nothing: from bad inputs comes some shape, and when the call
runs, the library's own message.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._errors import InvalidValueError

Results = dict[str, Any]

_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "float8_e4m3fn": torch.float8_e4m3fn,
}


def dtype_of(name: str | None, *operands: Tensor) -> torch.dtype:
    """The one named; or the operands', if they agree; or float32."""
    if name is not None:
        return _DTYPES.get(name, torch.float32)
    first = operands[0].dtype
    return first if all(x.dtype == first for x in operands) else torch.float32


def _size(x: Tensor, axis: int) -> int:
    """Axes count back from -1, and a missing one has size 1."""
    size: int = x.shape[axis] if x.ndim >= -axis else 1
    return size


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _with_last(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], size), dtype=dtype)


def _lse_of(out: Tensor) -> Tensor:
    return out.new_empty((*out.shape[:-3], _size(out, -2), _size(out, -3)), dtype=torch.float32)


def attention(
    q: Tensor, v: Tensor, v_format: str | None, out_dtype: str | None, **_: Any
) -> Results:
    channels = _size(v, -1) * (2 if v_format == "int4" else 1)
    return {"out": _with_last(q, channels, dtype_of(out_dtype, q)), "lse": _lse_of(q)}


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, return_d_bias: bool, return_d_sinks: bool, **call: Any
) -> Results:
    results = {"dq": _like(q), "dk": _like(k), "dv": _like(v)}
    for name, is_wanted in ("bias", return_d_bias), ("sinks", return_d_sinks):
        if is_wanted and call[name] is not None:
            results[f"d_{name}"] = _like(call[name], torch.float32)
    return results


def attention_probs(
    q: Tensor, k: Tensor, out_dtype: str | None, out: Tensor | None = None, **call: Any
) -> Results:
    if call["cu_seqlens_q"] is not None and out is None:
        raise InvalidValueError("attention_probs: out is required for a packed batch")
    shape = _size(q, -4), _size(q, -2), _size(q, -3), _size(k, -3)
    return {"out": q.new_empty(shape, dtype=dtype_of(out_dtype, q))}


def merge_attention(outs: Sequence[Tensor], out_dtype: str | None, **_: Any) -> Results:
    return {"out": _like(outs[0], dtype_of(out_dtype, *outs)), "lse": _lse_of(outs[0])}


def merge_attention_backward(outs: Sequence[Tensor], lses: Sequence[Tensor], **_: Any) -> Results:
    return {"into": [_like(x) for x in (*outs, *lses)]}


def matmul(a: Tensor, b: Tensor, out_dtype: str | None, **_: Any) -> Results:
    pairs = [(_size(a, axis), _size(b, axis)) for axis in range(-max(a.ndim, b.ndim), -2)]
    batch = [0 if left == 0 or right == 0 else max(left, right) for left, right in pairs]
    shape = *batch, _size(a, -2), _size(b, -1)
    return {"out": a.new_empty(shape, dtype=dtype_of(out_dtype, a, b))}


def linear(x: Tensor, weight: Tensor, out_dtype: str | None, **_: Any) -> Results:
    return {"out": _with_last(x, _size(weight, -2), dtype_of(out_dtype, x, weight))}


def gated_linear(x: Tensor, w_gate: Tensor, out_dtype: str | None, **_: Any) -> Results:
    return linear(x, w_gate, out_dtype)


def quantized_linear(x: Tensor, weight_outputs: int, out_dtype: str | None, **_: Any) -> Results:
    return {"out": _with_last(x, weight_outputs, dtype_of(out_dtype, x))}


def quantized_gated_linear(
    x: Tensor, w_gate_outputs: int, out_dtype: str | None, **_: Any
) -> Results:
    return quantized_linear(x, w_gate_outputs, out_dtype)


def dequantize(weight: Tensor, dtype: str | None, rotated: bool, **call: Any) -> Results:
    shape = call["weight_outputs"], call["weight_inputs"]
    if rotated and call["weight_suh"] is not None:
        shape = _size(call["weight_svh"], -1), _size(call["weight_suh"], -1)
    return {"out": weight.new_empty(shape, dtype=dtype_of(dtype or "float32"))}


def like_x(x: Tensor, **_: Any) -> Results:
    return {"out": _like(x)}


def hadamard_pair(x1: Tensor, x2: Tensor, **_: Any) -> Results:
    return {"out1": _like(x1), "out2": _like(x2)}


def hadamard_quantize(x: Tensor, dtype: str, block: int | None, **_: Any) -> Results:
    blocks = _size(x, -1) // max(_size(x, -1) if block is None else block, 1)
    return {"values": _like(x, dtype_of(dtype)), "scales": _with_last(x, blocks, torch.float32)}


def glu(x: Tensor, dim: int, **_: Any) -> Results:
    shape = [size // 2 if dim in (at, at - x.ndim) else size for at, size in enumerate(x.shape)]
    return {"out": x.new_empty(shape)}


def gated(gate: Tensor, **_: Any) -> Results:
    return like_x(gate)


def gated_backward(gate: Tensor, value: Tensor | None, **_: Any) -> Results:
    return {"d_gate": _like(gate)} | ({} if value is None else {"d_value": _like(value)})


def rms_norm_backward(x: Tensor, weight: Tensor, return_d_weight: bool, **_: Any) -> Results:
    d_weight = {"d_weight": _like(weight, torch.float32)} if return_d_weight else {}
    return {"dx": _like(x)} | d_weight


def rope_backward(d_out: Tensor, **_: Any) -> Results:
    return like_x(d_out)


def nothing(**_: Any) -> Results:
    return {}
