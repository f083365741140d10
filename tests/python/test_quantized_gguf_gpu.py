"""GGUF weights large enough that the GPU's kernels work in many tiles, passes and pieces."""

import itertools

import numpy as np
import pytest

import treadle
from harness import DTYPES, assert_accurate, assert_equal, on_gpu, sample
from quantized_weights import TYPES, random_weight
from treadle import reference

FEW_ROWS = "sm80_gguf_few_rows"

# A large weight repeats this many rows, which keeps its reference cheap. No tile divides it.
PERIOD = 61


def repeated(device, weight, n):
    return treadle.GgufWeight(device.put(weight.blocks[np.arange(n) % PERIOD]), weight.type)


def multiply(device, kernel, x, weights, n):
    """The result for `n` outputs, and the reference for the first period."""
    name = "linear" if len(weights) == 1 else "gated_linear"
    arguments = device.put(x), *[repeated(device, weight, n) for weight in weights]
    refusal = treadle.explain(name, *arguments).refusals[kernel]
    if refusal and "sm_80" in refusal:
        pytest.skip(refusal)
    out = device.output((len(x), n), x.dtype.name)
    device.poison_allocator()
    getattr(treadle, name)(*arguments, out=out, kernel=kernel)
    return device.get(out), getattr(reference, name)(x, *weights)


@on_gpu
@pytest.mark.parametrize("kind", TYPES)
def test_few_rows_through_many_tiles_and_passes(device, kind):
    # A whole number of passes, a last pass with idle warps, small blocks, and half a last span.
    sizes = [(13001, 4096), (4500, 8448), (40001, 768)]
    if treadle.GgufWeight.TYPES[kind].weights == 32:
        sizes.append((9000, 4224))
    dtypes = itertools.cycle(DTYPES)
    for (n, k), (rows, projections) in itertools.product(sizes, ((1, 1), (7, 2), (16, 1), (35, 2))):
        x = sample((rows, k), next(dtypes), "outliers")
        weights = [random_weight(kind, PERIOD, k, seed) for seed in range(projections)]
        out, expected = multiply(device, FEW_ROWS, x, weights, n)
        assert_accurate(out[:, :PERIOD], expected, f"{x.dtype} {x.shape} by {n}:")
        assert_equal(out, out[:, np.arange(n) % PERIOD])


@on_gpu
@pytest.mark.parametrize("projections", [1, 2])
def test_a_weight_is_expanded_in_several_pieces(device, projections):
    n, k = 150 * PERIOD, 4096  # 143 MiB in float32
    x = sample((3, k), "float32")
    weights = [random_weight("Q4_K", PERIOD, k, seed) for seed in range(projections)]
    out, expected = multiply(device, "cuda_gguf_expanded", x, weights, n)
    for first in range(0, n, PERIOD):
        assert_accurate(out[:, first : first + PERIOD], expected)
