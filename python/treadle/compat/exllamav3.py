"""The Hadamard entry points of exllamav3's extension module."""

import treadle
from treadle._frameworks import Array

_BLOCK = 128


def had_r_128(
    input: Array, output: Array, pre_scale: Array | None, post_scale: Array | None, scale: float
) -> None:
    """Writes the orthonormal transform of each 128 columns, times `scale`. It may be in place."""
    treadle.hadamard(input, block=_BLOCK, scale=scale, pre=pre_scale, post=post_scale, out=output)


def had_r_128_dual(
    input1: Array,
    output1: Array,
    pre_scale1: Array | None,
    post_scale1: Array | None,
    input2: Array,
    output2: Array,
    pre_scale2: Array | None,
    post_scale2: Array | None,
    scale: float,
) -> None:
    """Two of `had_r_128` in one launch."""
    treadle.hadamard_pair(
        input1,
        input2,
        block=_BLOCK,
        scale=scale,
        pre=(pre_scale1, pre_scale2),
        post=(post_scale1, post_scale2),
        out=(output1, output2),
    )
