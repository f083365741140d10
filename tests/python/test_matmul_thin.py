"""The Hopper kernel for few rows: its slabs, splits and rounds, on integers with exact sums."""

import numpy as np
import pytest

import treadle
from harness import assert_equal, each_half_dtype, kernels, on_gpu
from products import integers, project

KERNEL = "sm90_thin"

pytestmark = on_gpu

# (M, N, K), and how 132 multiprocessors divide it without a gate
SIZES = [
    (1, 8, 8),  # one step of one panel
    (16, 64, 256),
    (9, 203, 1003),  # a cluster, and edges everywhere
    (4, 128, 16392),  # a cluster of 8, whose ring wraps
    (32, 4096, 2048),
    (64, 4104, 2056),  # several slabs in a cluster
    (100, 1032, 1096),
    (5, 70000, 136),  # blocks that stay
    (50, 70001, 72),
    (128, 40000, 200),  # nearly all shared memory; with a gate, too little to stay
]

each_layout = pytest.mark.parametrize("by_rows", [False, True], ids=["NK", "KN"])


@pytest.fixture(autouse=True)
def needs_hopper(device):
    if KERNEL not in kernels("matmul", device):
        pytest.skip("needs a Hopper GPU")


def weights(device, shape, dtype, seed, by_rows):
    """[..., N, K] on the device, which is stored as [..., K, N] if `by_rows`."""
    *batch, columns, depth = shape
    if by_rows:
        return device.put(integers((*batch, depth, columns), dtype, seed)).mT
    return device.put(integers(shape, dtype, seed))


@each_half_dtype
@each_layout
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_products(device, dtype, by_rows, size):
    rows, columns, depth = size
    x = device.put(integers((rows, depth), dtype, 1))
    weight = weights(device, (columns, depth), dtype, 2, by_rows)
    for out_dtype in (dtype, "float32"):
        out = device.output((rows, columns), out_dtype)
        treadle.linear(x, weight, out=out, kernel=KERNEL)
        assert_equal(out, project(x, weight).to(out.dtype))


@each_layout
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_gates(device, by_rows, size):
    rows, columns, depth = size
    x = device.put(integers((rows, depth), "bfloat16", 1))
    gate, up = (weights(device, (columns, depth), "bfloat16", seed, by_rows) for seed in (2, 3))
    out = device.output((rows, columns), "bfloat16")
    treadle.gated_linear(x, gate, up, activation="relu", out=out, kernel=KERNEL)
    assert_equal(out, (project(x, gate).relu() * project(x, up)).to(out.dtype))


@pytest.mark.parametrize("size", [SIZES[2], SIZES[5], SIZES[7]], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
def test_epilogues(device, size, order):
    rows, columns, depth = size
    a, weight, bias, old = device.put(
        integers((rows, depth), "float16", 1),
        integers((columns, depth), "float16", 2),
        integers((columns,), "float32", 3),
        integers((rows, columns), "float16", 4),
    )
    out = device.output_like(np.empty((rows, columns), "float16", order)).copy_(old)
    options = {"alpha": 0.5, "beta": -2.0, "bias": bias, "activation": "relu"}
    treadle.matmul(a, weight.mT, out=out, kernel=KERNEL, **options)
    assert_equal(out, (0.5 * project(a, weight) + bias).relu() - 2 * old)


@each_layout
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((8, 4, 4096), (8, 128, 4096)),  # grouped P.V
        ((300, 4, 128), (300, 200, 128)),  # grouped K.Q
        ((2, 3, 20, 520), (3, 136, 520)),  # two axes, on one of which b repeats
    ],
    ids=str,
)
def test_batches(device, by_rows, a_shape, b_shape):
    a = device.put(integers(a_shape, "float16", 1))
    weight = weights(device, b_shape, "float16", 2, by_rows)
    out = device.output((*a_shape[:-1], b_shape[-2]), "float32")
    treadle.matmul(a, weight.mT, out=out, kernel=KERNEL)
    assert_equal(out, project(a, weight))
