"""flash-attn 1's block-sparse attention."""

from typing import Any

from treadle._errors import UnsupportedError
from treadle._frameworks import Array
from treadle.compat.flash_attn._calls import Length, attend_as_version_1, unstack

_BLOCK_SIZE = (16, 256)


def flash_blocksparse_attn_func(
    qkv: Array,
    cu_seqlens: Array,
    blockmask: Array,
    dropout_p: float,
    max_s: Length,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    convert_mask: bool = True,
) -> Any:
    """qkv is [T, 3, H, D]. `blockmask` is one matrix, of blocks of 16 queries by 256 keys."""
    if not convert_mask:
        raise UnsupportedError(
            "flash_blocksparse_attn_func: convert_mask=False is not supported; pass the matrix"
        )
    return attend_as_version_1(
        unstack(qkv, "qkv", 3),
        dropout_p,
        return_attn_probs,
        (max_s, max_s),
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        scale=softmax_scale,
        causal=causal,
        block_mask=blockmask != 0,
        block_size=_BLOCK_SIZE,
    )
