"""Products with a few rows, at the edges of the GPU kernels that stream their weights."""

import numpy as np
import pytest

import treadle
from harness import assert_accurate, assert_equal, each_device, each_half_dtype, sample
from layouts import vast
from products import integers
from treadle import reference

# Around each kernel's loads, its steps, and each count of warps that share the depth.
DEPTHS = [
    8,
    40,
    72,
    128,
    136,
    248,
    256,
    264,
    296,
    512,
    520,
    1016,
    1024,
    2040,
    2048,
    4096,
    4104,
    9000,
]
COLUMNS = [1, 2, 3, 4, 5, 31, 33, 70]


@pytest.fixture(params=[1, 3, 13])
def rows(request):
    return request.param


@pytest.fixture
def kernel(device, rows):
    if not device.is_gpu:
        return None
    name = "sm80_one_row" if rows == 1 else "sm80_few_rows"
    x, weight = device.put(*(np.ones((n, 8), np.float16) for n in (rows, 32)))
    if refusal := treadle.explain("linear", x, weight).refusals[name]:
        pytest.skip(refusal)
    return name


@each_device
@each_half_dtype
@pytest.mark.parametrize("is_mixed", [False, True])
def test_every_weight_counts_once(device, rows, kernel, dtype, is_mixed):
    """Sums of small integers are exact in any order, and NaN lies between the rows."""
    for depth in DEPTHS:
        for columns in COLUMNS:
            a = integers((rows, depth), "float32" if is_mixed else dtype, seed=depth)
            weights = [integers((columns, depth), dtype, seed) for seed in (1, 2)]
            gate, up = (a.astype(float) @ weight.astype(float).T for weight in weights)
            x, w_gate, w_up = device.put(a, *weights)
            outs = [device.output(shape, "float32") for shape in (up.shape, up.T.shape, up.shape)]
            treadle.linear(x, w_up, out=outs[0], kernel=kernel)
            treadle.matmul(w_up, x.T, out=outs[1], kernel=kernel)
            treadle.gated_linear(x, w_gate, w_up, activation="relu", out=outs[2], kernel=kernel)
            for out, wanted in zip(outs, (up, up.T, np.maximum(gate, 0) * up), strict=True):
                assert_equal(out, wanted)


@each_device
@each_half_dtype
def test_nan_and_infinity_stay_in_their_columns(device, rows, kernel, dtype):
    x, weight = sample((rows, 1032), dtype), sample((21, 1032), dtype, seed=1)
    weight[3, 1031], weight[6, 0], weight[20, 512] = np.nan, np.inf, -np.inf
    x, weight = device.put(x, weight)
    assert_accurate(treadle.linear(x, weight, kernel=kernel), reference.linear(x, weight))


@each_device
def test_a_few_columns_take_the_whole_epilogue(device, rows, kernel):
    """The kernel transposes this product, and its bias and out with it."""
    a, b = (integers((n, 1032), "float16", seed=n) for n in (21, rows))
    a, b, bias, out = device.put(a, b, sample(rows, seed=2), sample((21, rows), seed=3))
    options = {"alpha": 0.125, "beta": -1.5, "bias": bias, "activation": "silu", "out": out}
    expected = reference.matmul(a, b.T, **options)
    treadle.matmul(a, b.T, kernel=kernel, **options)
    assert_accurate(out, expected)


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device, rows, kernel):
    weight = vast(device, (5, 2**30))[:, :520]
    x, weight[...] = device.put(*(sample((n, 520), "float16", seed=n) for n in (rows, 5)))
    assert_accurate(treadle.linear(x, weight, kernel=kernel), reference.linear(x, weight))
