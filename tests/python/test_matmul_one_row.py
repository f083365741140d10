"""Products with one row, at the edges of the GPU kernel that reads them."""

import numpy as np
import pytest

import treadle
from harness import assert_accurate, assert_equal, each_device, each_half_dtype, sample
from layouts import vast
from products import integers
from treadle import reference

# Around a load, a step, and each count of warps that share the depth.
DEPTHS = [8, 248, 256, 264, 512, 520, 1016, 1024, 2040, 2048, 4088, 4096, 4104, 9000]
COLUMNS = [1, 2, 3, 4, 5, 31, 33, 70]


@pytest.fixture
def kernel(device):
    if not device.is_gpu:
        return None
    row, weight = device.put(*(np.ones((n, 8), np.float16) for n in (1, 2)))
    if refusal := treadle.explain("linear", row, weight).refusals["sm80_one_row"]:
        pytest.skip(refusal)
    return "sm80_one_row"


@each_device
@each_half_dtype
@pytest.mark.parametrize("is_mixed", [False, True])
def test_every_weight_counts_once(device, kernel, dtype, is_mixed):
    """Sums of small integers are exact in any order, and NaN lies between the rows."""
    for depth in DEPTHS:
        for columns in COLUMNS:
            row = integers((1, depth), "float32" if is_mixed else dtype, seed=depth)
            weights = [integers((columns, depth), dtype, seed) for seed in (1, 2)]
            gate, up = (row.astype(float) @ weight.astype(float).T for weight in weights)
            x, w_gate, w_up = device.put(row, *weights)
            outs = [device.output(shape, "float32") for shape in (up.shape, up.T.shape, up.shape)]
            treadle.linear(x, w_up, out=outs[0], kernel=kernel)
            treadle.matmul(w_up, x.T, out=outs[1], kernel=kernel)
            treadle.gated_linear(x, w_gate, w_up, activation="relu", out=outs[2], kernel=kernel)
            for out, wanted in zip(outs, (up, up.T, np.maximum(gate, 0) * up), strict=True):
                assert_equal(out, wanted)


@each_device
@each_half_dtype
def test_nan_and_infinity_stay_in_their_columns(device, kernel, dtype):
    x, weight = sample((1, 1032), dtype), sample((21, 1032), dtype, seed=1)
    weight[3, 1031], weight[6, 0], weight[20, 512] = np.nan, np.inf, -np.inf
    x, weight = device.put(x, weight)
    assert_accurate(treadle.linear(x, weight, kernel=kernel), reference.linear(x, weight))


@each_device
def test_a_column_takes_the_whole_epilogue(device, kernel):
    """The kernel transposes this product, and its bias and out with it."""
    a, b = (integers((rows, 1032), "float16", seed=rows) for rows in (21, 1))
    a, b, bias, out = device.put(a, b, sample(1, seed=2), sample((21, 1), seed=3))
    options = {"alpha": 0.125, "beta": -1.5, "bias": bias, "activation": "silu", "out": out}
    expected = reference.matmul(a, b.T, **options)
    treadle.matmul(a, b.T, kernel=kernel, **options)
    assert_accurate(out, expected)


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device, kernel):
    weight = vast(device, (5, 2**30))[:, :520]
    x, weight[...] = device.put(sample((1, 520), "float16"), sample((5, 520), "float16", seed=1))
    assert_accurate(treadle.linear(x, weight, kernel=kernel), reference.linear(x, weight))
