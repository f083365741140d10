# The extension module built from python/native. All arguments are positional.
from typing import Any, TypeAlias

_Array: TypeAlias = Any
_Device: TypeAlias = tuple[int, int]
_Kernel: TypeAlias = str | tuple[str | None] | None

def version() -> str: ...
def gpu_count() -> int: ...
def used_gpus() -> list[int]: ...
def device_info(device: _Device, /) -> tuple[str, str, int]: ...
def kernel_name(device: _Device | None, operation: str, index: int, /) -> str | None: ...
def check(device: _Device, stream: int, /) -> None: ...
def can_exchange(array_type: type, /) -> bool: ...
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    scale: float | None,
    causal: bool,
    align: str,
    cu_seqlens_q: _Array,
    cu_seqlens_k: _Array,
    options: tuple[object, ...] | None,
    out_dtype: str | None,
    return_lse: bool,
    out: _Array,
    lse: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def matmul(
    a: _Array,
    b: _Array,
    alpha: float,
    beta: float,
    bias: _Array,
    activation: str | None,
    out_dtype: str | None,
    precision: str,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def linear(
    x: _Array,
    weight: _Array,
    bias: _Array,
    out_dtype: str | None,
    precision: str,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def gated_linear(
    x: _Array,
    w_gate: _Array,
    w_up: _Array,
    activation: str,
    alpha: float,
    limit: float,
    out_dtype: str | None,
    precision: str,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...

# A weight is seven arguments, which `QuantizedWeight._parts` lists. Those of `linear`, of
# `gated_linear`, or (dtype, rotated, out, kernel) follow.
def quantized_linear(x: _Array, /, *weight_and_rest: Any) -> Any: ...
def quantized_gated_linear(x: _Array, /, *weights_and_rest: Any) -> Any: ...
def dequantize(*weight_and_rest: Any) -> Any: ...
def hadamard(
    x: _Array,
    block: int | None,
    scale: float,
    pre: _Array,
    post: _Array,
    transpose: bool,
    base: _Array,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def hadamard_pair(
    x1: _Array,
    x2: _Array,
    block: int | None,
    scale: float,
    pre1: _Array,
    pre2: _Array,
    post1: _Array,
    post2: _Array,
    transpose: bool,
    base: _Array,
    out1: _Array,
    out2: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def hadamard_quantize(
    x: _Array,
    dtype: str,
    block: int | None,
    pre: _Array,
    values: _Array,
    scales: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def glu(
    x: _Array,
    dim: int,
    activation: str,
    gate: str,
    alpha: float,
    limit: float,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def gated(
    gate: _Array,
    value: _Array,
    activation: str,
    alpha: float,
    limit: float,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def rms_norm(
    x: _Array,
    weight: _Array,
    eps: float,
    residual: _Array,
    weight_offset: float,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def merge_attention(
    outs: tuple[_Array, ...],
    lses: tuple[_Array, ...],
    out_dtype: str | None,
    out: _Array,
    lse: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def rope(
    x: _Array,
    cos: _Array,
    sin: _Array,
    positions: _Array,
    interleaved: bool,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def cache_append(
    k: _Array,
    v: _Array,
    k_cache: _Array,
    v_cache: _Array,
    slots: _Array,
    q: _Array,
    cos: _Array,
    sin: _Array,
    positions: _Array,
    interleaved: bool,
    kernel: _Kernel,
    /,
) -> Any: ...
def attention_backward(
    q: _Array,
    k: _Array,
    v: _Array,
    scale: float | None,
    causal: bool,
    align: str,
    cu_seqlens_q: _Array,
    cu_seqlens_k: _Array,
    options: tuple[object, ...],
    out_dtype: str | None,
    d_out: _Array,
    out: _Array,
    lse: _Array,
    d_lse: _Array,
    dq: _Array,
    dk: _Array,
    dv: _Array,
    return_d_bias: bool,
    d_bias: _Array,
    return_d_sinks: bool,
    d_sinks: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def attention_probs(
    q: _Array,
    k: _Array,
    scale: float | None,
    causal: bool,
    align: str,
    cu_seqlens_q: _Array,
    cu_seqlens_k: _Array,
    options: tuple[object, ...],
    out_dtype: str | None,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def glu_backward(
    x: _Array,
    dim: int,
    activation: str,
    gate: str,
    alpha: float,
    limit: float,
    d_out: _Array,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def gated_backward(
    d_out: _Array,
    gate: _Array,
    value: _Array,
    activation: str,
    alpha: float,
    limit: float,
    d_gate: _Array,
    d_value: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def rms_norm_backward(
    d_out: _Array,
    x: _Array,
    weight: _Array,
    eps: float,
    weight_offset: float,
    d_residual: _Array,
    return_d_weight: bool,
    dx: _Array,
    d_weight: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def rope_backward(
    d_out: _Array,
    cos: _Array,
    sin: _Array,
    positions: _Array,
    interleaved: bool,
    out: _Array,
    kernel: _Kernel,
    /,
) -> Any: ...
def merge_attention_backward(
    d_out: _Array,
    outs: tuple[_Array, ...],
    lses: tuple[_Array, ...],
    d_lse: _Array,
    into: tuple[_Array, ...],
    kernel: _Kernel,
    /,
) -> Any: ...
