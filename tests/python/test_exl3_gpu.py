"""EXL3 products large enough that a GPU's blocks loop, and that weights are expanded in pieces."""

import numpy as np
import pytest

import treadle
from harness import assert_accurate, assert_equal, on_gpu, sample
from quantized_weights import random_weight
from treadle import reference

RUN = 128


def outputs_of(weight, first):
    """The layer of one run of outputs."""
    trellis = weight.trellis[:, first // 16 : (first + RUN) // 16]
    svh = weight.svh[first : first + RUN]
    return treadle.Exl3Weight(trellis, weight.suh, svh, codebook=weight.codebook)


def assert_accurate_at_both_ends(out, x, weight):
    for first in 0, weight.shape[0] - RUN:
        assert_accurate(out[:, first : first + RUN], reference.linear(x, outputs_of(weight, first)))


@on_gpu
@pytest.mark.parametrize("kind", [(4, "3inst"), (4, "mul1"), (2.5, "mcg"), (7, "mul1")], ids=str)
def test_few_rows_whose_runs_differ_in_size(device, kind):
    n, k = 8320, 19 * RUN
    on_host = random_weight(kind, n, k)
    weight = on_host.map(device.put)
    for rows, dtype, spread in (1, "float16", 2), (13, "bfloat16", 40), (37, "bfloat16", 2):
        exponents = np.random.default_rng(rows).integers(-spread, spread, (rows, k // RUN))
        x = (sample((rows, k), "float32") * np.repeat(2.0**exponents, RUN, 1)).astype(dtype)
        results = []
        for _ in range(2):
            device.poison_allocator()
            results.append(treadle.linear(device.put(x), weight))
        assert_accurate_at_both_ends(device.get(results[0]), x, on_host)
        assert_equal(results[1], device.get(results[0]))


@on_gpu
def test_a_weight_of_several_pieces(device):
    weight, x = random_weight((1, "mcg"), 33408, 2048), sample((70, 2048), "bfloat16")
    out = treadle.linear(device.put(x), weight.map(device.put), kernel="cuda_exl3_expanded")
    assert_accurate_at_both_ends(device.get(out), x, weight)
