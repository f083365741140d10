"""Seeded quantized weights of every kind: a GGUF type, or EXL3's (bits, codebook)."""

import functools

import numpy as np

import treadle
from treadle.reference import weights

TYPES = tuple(treadle.GgufWeight.TYPES)
RATES = (1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
CODEBOOKS = treadle.Exl3Weight.CODEBOOKS

# For tests of what all kinds share.
USUAL = ("Q8_0", "Q4_K", (4, "3inst"))


@functools.cache
def random_weight(kind, n, k, seed=0):
    random = np.random.default_rng(seed)
    if kind in TYPES:
        return weights.random_gguf(random, kind, n, k)
    return weights.random_exl3(random, n, k, *kind)


def _placed(array, offset, gap):
    """A copy `offset` elements into a buffer, with `gap` after each index of its first axis.

    The bytes around it would be NaN if they were read as a scale.
    """
    width = array[0].size + (gap if array.ndim > 1 else 0)
    buffer = np.full((len(array) * width + 2 * offset) * array.itemsize, 0xFF, np.uint8)
    rows = buffer.view(array.dtype)[offset:][: len(array) * width].reshape(len(array), width)
    view = rows[:, : array[0].size].reshape(array.shape)
    view[...] = array
    return view


WEIGHT_LAYOUTS = [
    lambda weight, place=place: weight.map(lambda array: _placed(array, *place))
    for place in ((1, 0), (2, 0), (0, 1), (0, 16))
]
