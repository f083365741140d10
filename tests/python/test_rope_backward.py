"""`rope_backward` against float64. Its kernels are `rope`'s, whose tests cover their layouts."""

import numpy as np
import pytest

import treadle
from gradient_checks import check_gradients, takes_any_call
from harness import assert_equal, each_device, each_dtype, each_kernel, sample


@each_kernel("rope_backward")
@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
def test_accuracy(device, kernel, dtype, interleaved):
    for size, pairs in [(64, 32), (80, 16), (7, 3), (640, 320)]:
        angles = sample((9, pairs), seed=1)
        arrays = device.put(sample((2, 5, 3, size), dtype), np.cos(angles), np.sin(angles))
        for positions in (None, device.put(np.int32([8, 0, 0, 3, 1]))):
            out = device.output((2, 5, 3, size), dtype)
            options = {"positions": positions, "interleaved": interleaved}
            served = check_gradients("rope_backward", arrays, out, kernel, **options)
            assert served == (pairs % 8 == 0 or takes_any_call(kernel))


@each_device
def test_it_undoes_a_quarter_turn_in_place(device):
    x, cos, sin = device.put(*map(np.float32, ([[[1, 2, 3]]], [[0]], [[1]])))
    turned = treadle.rope(x, cos, sin)
    treadle.rope_backward(turned, cos, sin, out=turned)
    assert_equal(turned, [1, 2, 3])


def test_errors_name_its_own_arguments():
    with pytest.raises(ValueError, match="rope_backward: d_out has 5 tokens, but cos has only 2"):
        treadle.rope_backward(sample((5, 1, 4)), sample((2, 2)), sample((2, 2)))
