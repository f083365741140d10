"""Attention, matmul, Hadamard rotation and gated activations for NumPy, PyTorch, CuPy and JAX."""

from treadle import _native
from treadle._errors import (
    AxisError,
    CacheFullError,
    DeviceError,
    DTypeError,
    Error,
    InvalidValueError,
    UnsupportedError,
)
from treadle._inspection import Device, Explanation, check, devices, explain, kernels
from treadle._kv_cache import CacheStep, KVCache
from treadle._operations.attention import (
    attention,
    attention_backward,
    attention_probs,
    merge_attention,
    merge_attention_backward,
)
from treadle._operations.hadamard import hadamard, hadamard_pair, hadamard_quantize
from treadle._operations.products import gated_linear, linear, matmul
from treadle._operations.rowwise import (
    cache_append,
    gated,
    gated_backward,
    glu,
    glu_backward,
    rms_norm,
    rms_norm_backward,
    rope,
    rope_backward,
)
from treadle._quantized import QuantizedKV
from treadle._weights import Exl3Weight, GgufWeight, QuantizedWeight

__version__ = _native.version()

__all__ = [
    "AxisError",
    "CacheFullError",
    "CacheStep",
    "DTypeError",
    "Device",
    "DeviceError",
    "Error",
    "Exl3Weight",
    "Explanation",
    "GgufWeight",
    "InvalidValueError",
    "KVCache",
    "QuantizedKV",
    "QuantizedWeight",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "attention_probs",
    "cache_append",
    "check",
    "devices",
    "explain",
    "gated",
    "gated_backward",
    "gated_linear",
    "glu",
    "glu_backward",
    "hadamard",
    "hadamard_pair",
    "hadamard_quantize",
    "kernels",
    "linear",
    "matmul",
    "merge_attention",
    "merge_attention_backward",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
]
