"""Float64 references for every operation, and the accuracy rule that results are held to.

Each function takes its operation's arguments and returns an `Expected`:

    expected = reference.attention(q, k, v, causal=True)
    assert expected.error(treadle.attention(q, k, v, causal=True)) <= 1

They share no code with the kernels. Given NumPy arrays they compute with NumPy; given PyTorch
tensors they compute on the tensors' device, which makes large GPU cases cheap.

This module is an aid to testing, and its names may change between releases.
"""

from .accuracy import Expected
from .appending import cache_append, read_slots
from .arrays import dtype_name, float64, to_numpy
from .caches import dequantize, quantize
from .formulas import ACTIVATIONS, gated, glu, rope
from .gradients import attention_backward
from .hadamard import dequantize_blocks, hadamard, hadamard_quantize
from .merging import merge_attention
from .norm import rms_norm
from .products import gated_linear, linear, matmul
from .rowwise_gradients import (
    gated_backward,
    glu_backward,
    merge_attention_backward,
    rms_norm_backward,
    rope_backward,
)
from .softmax import attention, attention_probs, attention_with_lse

__all__ = [
    "ACTIVATIONS",
    "Expected",
    "attention",
    "attention_backward",
    "attention_probs",
    "attention_with_lse",
    "cache_append",
    "dequantize",
    "dequantize_blocks",
    "dtype_name",
    "float64",
    "gated",
    "gated_backward",
    "gated_linear",
    "glu",
    "glu_backward",
    "hadamard",
    "hadamard_quantize",
    "linear",
    "matmul",
    "merge_attention",
    "merge_attention_backward",
    "quantize",
    "read_slots",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_backward",
    "to_numpy",
]
