"""The Hadamard transform."""

from collections.abc import Sequence

from treadle._calls import call
from treadle._frameworks import Array, dtype_name
from treadle._operations.arguments import NEITHER, as_pair


def hadamard(
    x: Array,
    *,
    block: int | None = None,
    scale: float = 1.0,
    pre: Array | None = None,
    post: Array | None = None,
    transpose: bool = False,
    base: Array | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """post * (scale / sqrt(block)) * H (pre * x), for each run of `block` along the last axis.

    `block` defaults to the whole axis, and `pre` and `post` are as long as that axis. `out` may be
    x itself.

    A `block` of m times a power of two takes the Kronecker product of an m x m matrix with
    Sylvester's: `base`, or a built-in one if m is 12, 20 or 28. `transpose` applies H's transpose,
    which undoes H.
    """
    return call("hadamard", x, block, scale, pre, post, transpose, base, out, kernel)


def hadamard_pair(
    x1: Array,
    x2: Array,
    *,
    block: int | None = None,
    scale: float = 1.0,
    pre: Sequence[Array | None] = NEITHER,
    post: Sequence[Array | None] = NEITHER,
    transpose: bool = False,
    base: Array | None = None,
    out: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> tuple[Array, Array]:
    """`hadamard` of two arrays in one launch. `pre`, `post` and `out` are pairs."""
    pre1, pre2 = as_pair("hadamard_pair", "pre", pre)
    post1, post2 = as_pair("hadamard_pair", "post", post)
    out1, out2 = as_pair("hadamard_pair", "out", out)
    results: tuple[Array, Array] = call(
        "hadamard_pair",
        x1,
        x2,
        block,
        scale,
        pre1,
        pre2,
        post1,
        post2,
        transpose,
        base,
        out1,
        out2,
        kernel,
    )
    return results


def hadamard_quantize(
    x: Array,
    dtype: object,
    *,
    block: int | None = None,
    pre: Array | None = None,
    out: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> tuple[Array, Array]:
    """`hadamard` of x [..., N], quantized in the same pass, as (values, scales).

    `dtype` is int8 or float8_e4m3fn (also "fp8"). `scales` is float32 [..., N / block], and each
    block of the transform is its values times its scale. `out` is a pair.
    """
    values, scales = as_pair("hadamard_quantize", "out", out)
    results: tuple[Array, Array] = call(
        "hadamard_quantize", x, dtype_name(dtype), block, pre, values, scales, kernel
    )
    return results
