"""The Hopper matmul kernel's tiles, pairs and rounds, on integers whose sums are exact."""

import pytest

import treadle
from harness import assert_equal, each_half_dtype, kernels, on_gpu
from products import integers, project

pytestmark = [on_gpu, pytest.mark.parametrize("kernel", ["sm90_narrow", "sm90_wide"])]

# (M, N, K)
SIZES = [
    (1, 8, 8),  # the second block has no tile
    (128, 256, 64),
    (65, 520, 72),  # pairs share a
    (256, 264, 456),  # pairs share b, and the ring wraps
    (300, 601, 203),  # both kinds of pair, and no size that TMA could store
    (2200, 2056, 136),  # two bands, and several short tiles for each block
    (1100, 4104, 1096),  # consumers that meet, and a last round for narrow tiles
]


@pytest.fixture(autouse=True)
def needs_hopper(device, kernel):
    if kernel not in kernels("matmul", device):
        pytest.skip("needs a Hopper GPU")


@each_half_dtype
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_products(device, kernel, dtype, size):
    rows, columns, depth = size
    x, weight = device.put(integers((rows, depth), dtype, 1), integers((columns, depth), dtype, 2))
    for out_dtype in (dtype, "float32"):
        out = device.output((rows, columns), out_dtype)
        treadle.linear(x, weight, out=out, kernel=kernel)
        assert_equal(out, project(x, weight).to(out.dtype))


@each_half_dtype
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_gates(device, kernel, dtype, size):
    rows, columns, depth = size
    x, both = device.put(
        integers((rows, depth), dtype, 1), integers((2 * columns, depth), dtype, 2)
    )
    for gate, up in [(both[:columns], both[columns:]), (both[::2], both[1::2])]:
        out = device.output((rows, columns), dtype)
        treadle.gated_linear(x, gate, up, activation="relu", out=out, kernel=kernel)
        assert_equal(out, (project(x, gate).relu() * project(x, up)).to(out.dtype))


@pytest.mark.parametrize("size", SIZES[-3:], ids=str)
@pytest.mark.parametrize(
    ("bias_dtype", "out_dtype"),
    [("float32", "float16"), ("float16", "float32"), ("bfloat16", "float16")],
)
def test_epilogues(device, kernel, size, bias_dtype, out_dtype):
    rows, columns, depth = size
    a, weight, bias, old = device.put(
        integers((rows, depth), "float16", 1),
        integers((columns, depth), "float16", 2),
        integers((columns,), bias_dtype, 3),
        integers((rows, columns), out_dtype, 4),
    )
    out = device.output((rows, columns), out_dtype).copy_(old)
    options = {"alpha": 0.5, "beta": -2.0, "bias": bias, "activation": "relu"}
    treadle.matmul(a, weight.mT, out=out, kernel=kernel, **options)
    assert_equal(out, (0.5 * project(a, weight) + bias).relu() - 2 * old)


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_two_batch_axes(device, kernel, out_dtype):
    a, weight = device.put(
        integers((2, 3, 130, 72), "float16", 1), integers((3, 136, 72), "float16", 2)
    )
    out = device.output((2, 3, 130, 136), out_dtype)
    treadle.matmul(a, weight.mT, out=out, kernel=kernel)
    assert_equal(out, project(a, weight))
