"""The Hadamard transform and its quantized form, as their definitions read."""

import math

import numpy as np

from .accuracy import FLOAT32_TOLERANCE, Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, moved, namespace, to_numpy

# The rows of the built-in bases. Order 12 is Paley's second construction, and orders 20 and 28 are
# from N. J. A. Sloane's library of Hadamard matrices.
_BASES = {
    1: "+",
    12: """
        +-++++++++++ --+-+-+-+-+- +++-++----++ +---+--+-++- +++++-++---- +-+---+--+-+ ++--+++-++--
        +--++---+--+ ++----+++-++ +--+-++---+- ++++----+++- +-+--+-++---
    """,
    20: """
        +----+----++--++-++- -+----+---+++---+-++ --+----+---+++-+-+-+ ---+----+---+++++-+-
        ----+----++--++-++-+ -+++++-----+--+++--+ +-+++-+---+-+--+++-- ++-++--+---+-+--+++-
        +++-+---+---+-+--+++ ++++-----++--+-+--++ --++-+-++-+-----++++ ---++-+-++-+---+-+++
        +---++-+-+--+--++-++ ++---++-+----+-+++-+ -++---++-+----+++++- -+--+--++-+----+----
        +-+-----++-+----+--- -+-+-+---+--+----+-- --+-+++------+----+- +--+--++------+----+
    """,
    28: """
        +------++----++-+--+-+--++-- -+-----+++-----+-+--+-+--++- --+-----+++---+-+-+----+--++
        ---+-----+++---+-+-+-+--+--+ ----+-----+++---+-+-+++--+-- -----+-----++++--+-+--++--+-
        ------++----++-+--+-+--++--+ --++++-+-------++--+++-+--+- ---++++-+-----+-++--+-+-+--+
        +---+++--+----++-++--+-+-+-- ++---++---+----++-++--+-+-+- +++---+----+----++-++--+-+-+
        ++++--------+-+--++-++--+-+- -++++--------+++--++--+--+-+ -+-++-++--++--+--------++++-
        +-+-++--+--++--+--------++++ -+-+-++--+--++--+----+---+++ +-+-+-++--+--+---+---++---++
        ++-+-+-++--+------+--+++---+ -++-+-+-++--+------+-++++--- +-++-+---++--+------+-++++--
        -++--++-+-++-+++----++------ +-++--++-+-++-+++-----+----- ++-++---+-+-++-+++-----+----
        -++-++-+-+-+-+--+++-----+--- --++-++++-+-+----+++-----+-- +--++-+-++-+-+----+++-----+-
        ++--++-+-++-+-+----++------+
    """,
}


def _built_in_base(block: int) -> Array:
    for order, rows in _BASES.items():
        if block % order == 0 and (block // order).bit_count() == 1:
            return np.array([[float(sign + "1") for sign in row] for row in rows.split()])
    raise ValueError(f"there is no built-in Hadamard matrix of order {block}")


def _sylvester(order: int) -> Array:
    signs = np.ones((1, 1))
    while len(signs) < order:
        signs = np.block([[signs, signs], [signs, -signs]])
    return signs


def hadamard(
    x: Array,
    *,
    block: int | None = None,
    scale: float = 1.0,
    pre: Array = None,
    post: Array = None,
    transpose: bool = False,
    base: Array = None,
) -> Expected:
    """post * (scale / sqrt(block)) * H (pre * x), for each run of `block` along the last axis."""
    size = block or x.shape[-1]
    matrix = _built_in_base(size) if base is None else to_numpy(float64(base))

    # H is too large to form. As the Kronecker product of A and B it takes a matrix X to A X B^T.
    segment = size // len(matrix)
    inner = moved(_sylvester(min(segment, 128)), x)
    outer = moved(np.kron(matrix.T if transpose else matrix, _sylvester(segment // len(inner))), x)
    wide = float64(x)

    def formula(step: Rounding) -> Array:
        y = wide if pre is None else step(wide * float64(pre, x))
        y = outer @ (y.reshape(-1, len(inner)) @ inner).reshape(-1, len(outer), len(inner))
        y = step(y.reshape(x.shape) * (scale / math.sqrt(size)))
        return y if post is None else step(y * float64(post, x))

    return expect(formula, dtype_name(x.dtype))


def hadamard_quantize(
    x: Array, dtype: object, *, block: int | None = None, pre: Array = None
) -> Expected:
    """What `dequantize_blocks` of the result should be: each element within half a code's step."""
    exact = hadamard(x, block=block, pre=pre).exact
    xp = namespace(exact)
    sizes = abs(exact).reshape(-1, block or x.shape[-1])
    largest = xp.amax(sizes, -1)[:, None]
    with np.errstate(all="ignore"):
        if dtype_name(dtype) == "int8":
            step = xp.ones_like(sizes) * (largest / 127)
        else:  # e4m3 has eight codes for each power of two from 2^-6 on
            codes = xp.nan_to_num(sizes / largest * 448).clip(2.0**-6, None)
            step = 2 ** xp.floor(xp.log2(codes)) / 8 * (largest / 448)
    allowed = step / 2 + FLOAT32_TOLERANCE * largest
    return Expected(exact, allowed.reshape(exact.shape), "float32")


def dequantize_blocks(values: Array, scales: Array) -> Array:
    """The values of `hadamard_quantize` times the scales of their blocks, in float64."""
    blocks = float64(values).reshape(*scales.shape, -1)
    return (blocks * float64(scales)[..., None]).reshape(values.shape)
