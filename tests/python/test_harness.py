"""The harness must notice what it is there to notice."""

import numpy as np
import pytest

import harness
from harness import assert_accurate, assert_equal, assert_untouched, misaligned, padded, sample
from treadle import reference

each_framework = pytest.mark.parametrize(
    "device",
    [
        pytest.param(harness.CPU, id="numpy"),
        pytest.param(harness.TorchDevice("cpu"), id="torch"),
        pytest.param(harness.CUDA, id="cuda", marks=pytest.mark.gpu),
    ],
)


def layout(array):
    """(address, strides in bytes)"""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.strides
    return array.data_ptr(), tuple(stride * array.itemsize for stride in array.stride())


@each_framework
@harness.each_dtype
def test_put_keeps_values_strides_and_misalignment(device, dtype):
    x = sample((3, 4, 8), dtype)
    views = [(x.T, 0), (x.T.copy("K"), 0), (padded(x), 0), (misaligned(x, 3), 3), (x[1:, ::2], 32)]
    for view, start in [*views, (np.broadcast_to(x[0, 1], (5, 8)), 8)]:
        copy = device.put(view)
        address, strides = layout(copy)
        assert strides == view.strides
        assert address % 64 == start * x.itemsize % 64
        assert device.get(copy).dtype == x.dtype
        assert_equal(copy, view)
    assert tuple(device.put(x[:0]).shape) == (0, 4, 8)


@each_framework
def test_views_of_one_buffer_still_share_it(device):
    x = np.zeros((2, 6), np.int32)
    whole, part, nothing = device.put(x, x[:, 3:], None)
    part[...] = 1
    assert_equal(whole, [0, 0, 0, 1, 1, 1])
    assert nothing is None
    assert not x.any()


@each_framework
@harness.each_dtype
def test_guards_notice_a_write_between_rows(device, dtype):
    out = device.output_like(padded(np.empty((2, 4), dtype)))
    assert_untouched(out)
    out[...] = 1
    device.check_guards()

    out = device.output_like(padded(np.empty((2, 4), dtype)))
    if isinstance(out, np.ndarray):
        np.lib.stride_tricks.as_strided(out.view(np.uint8), (5 * out.itemsize,), (1,))[...] = 0
    else:
        out.as_strided((5,), (1,))[...] = 0
    with pytest.raises(AssertionError, match=f"first at {4 * out.itemsize} bytes"):
        device.check_guards()


@each_framework
def test_a_failure_names_the_row(device):
    x = sample((4, 16), "bfloat16")
    expected = reference.hadamard(device.put(x))
    result = reference.to_numpy(expected.exact).astype("bfloat16")
    assert_accurate(device.put(result), expected)
    result[2, 3] += 1
    with pytest.raises(AssertionError, match=r"1 of 4 rows .* Row \(2,\)"):
        assert_accurate(device.put(result), expected)
