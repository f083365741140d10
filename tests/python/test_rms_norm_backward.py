"""`rms_norm_backward` against float64, for every kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from calls import assert_follows_the_current_stream, assert_refused
from gradient_checks import check_gradients, few_examples, takes_any_call
from harness import (
    DTYPES,
    assert_equal,
    each_device,
    each_distribution,
    each_dtype,
    each_half_dtype,
    each_kernel,
    on_gpu,
    sample,
)
from layouts import spread, stored, vast

each_norm_kernel = each_kernel("rms_norm_backward")


def operands(shape, dtype, distribution="gaussian"):
    """d_out, x, weight and d_residual."""
    shapes = shape, shape, shape[-1:], shape
    return [sample(size, dtype, distribution, seed=seed) for seed, size in enumerate(shapes)]


def check(device, kernel, d_out, x, weight, d_residual=None, layout=None, **options):
    dx = device.output(x.shape, x.dtype) if layout is None else device.output_like(layout)
    into = dx, device.output_like(spread(np.empty(weight.shape, np.float32)))
    *arrays, options["d_residual"] = device.put(d_out, x, weight, d_residual)
    device.poison_allocator()
    return check_gradients("rms_norm_backward", arrays, into, kernel, **options)


@each_norm_kernel
@each_dtype
@each_distribution
def test_accuracy(device, kernel, dtype, distribution):
    arrays = operands((2, 19, 1096), dtype, distribution)
    assert check(device, kernel, *arrays[:3])
    assert check(device, kernel, *arrays, eps=0.3, weight_offset=1)


@each_norm_kernel
@each_half_dtype
def test_a_float32_residual_and_weight(device, kernel, dtype):
    d_out, *others = operands((7, 520), "float32")
    assert check(device, kernel, d_out.astype(dtype), *others)


@each_norm_kernel
def test_row_lengths(device, kernel):
    for columns in (1, 3, 8, 16, 24, 128, 136, 512, 520, 4099, 8192, 8200, 40000):
        fits = columns % 8 == 0 and (columns <= 8192 or kernel == "cuda_dense")
        served = check(device, kernel, *operands((5, columns), "float16"))
        assert served == (fits or takes_any_call(kernel))


@each_norm_kernel
def test_more_rows_than_run_at_once(device, kernel):
    shapes = [(400_003, 8), (50_001, 128), (1_100, 4096)] if device.is_gpu else [(4_101, 40)]
    for shape in shapes:
        assert check(device, kernel, *operands(shape, "bfloat16"))


@each_norm_kernel
def test_results_repeat_and_dx_needs_no_d_weight(device, kernel):
    arrays = device.put(*operands((700, 256), "float32")[:3])
    dx, d_weight = treadle.rms_norm_backward(*arrays, kernel=kernel)
    assert_equal(treadle.rms_norm_backward(*arrays, kernel=kernel)[1], d_weight)
    assert_equal(treadle.rms_norm_backward(*arrays, return_d_weight=False, kernel=kernel), dx)


@each_norm_kernel
@pytest.mark.parametrize("columns", [64, 2048])
def test_rows_of_zeros_and_rows_whose_squares_overflow(device, kernel, columns):
    d_out, x, weight, _ = operands((6, 1, columns), "float32")
    x[1], x[3], d_out[3] = 0, x[3] * 1e30, d_out[3] * 100
    assert check(device, kernel, d_out, x, weight)


@each_device
def test_no_rows_give_a_d_weight_of_zero(device):
    assert check(device, None, *operands((0, 24), "float16"))


@each_norm_kernel
@few_examples
@given(data=st.data())
def test_any_layout(device, kernel, data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 8, 24]), min_size=1, max_size=4))
    arrays = operands(tuple(shape), data.draw(st.sampled_from(list(DTYPES))))
    inputs = [data.draw(stored(x, not device.is_gpu)) for x in arrays]
    layout = data.draw(stored(arrays[1], not device.is_gpu, may_broadcast=False))
    assert check(device, kernel, *inputs, layout) or not takes_any_call(kernel)


@pytest.mark.huge
@each_device
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (3, 2**31))
    d_out, x, dx = (memory[:, start : start + 8] for start in (0, 8, 16))
    d_out[...], x[...], dx[...] = 8, 1, 0
    _, d_weight = treadle.rms_norm_backward(d_out, x, x[0], eps=3, into=(dx, None))
    assert_equal(dx, 3)
    np.testing.assert_allclose(device.get(d_weight), 12, rtol=1e-6)


@on_gpu
def test_streams_and_graphs(device):
    d_out, x, dx = device.put(*(np.ones((4, 64), np.float16) for _ in range(3)))

    def call():
        treadle.rms_norm_backward(d_out, x, x[0], eps=3, into=(dx, None))

    assert_follows_the_current_stream(device, call, d_out, dx, 0.375)


def test_bad_arguments_are_named():
    d_out, x, weight, _ = operands((2, 4), "float32")
    backward, half = treadle.rms_norm_backward, x.astype(np.float16)
    message = "x is float16, but must be float32 as d_out is"
    assert_refused(TypeError, message, backward, d_out, half, weight)
    assert_refused(ValueError, "dx overlaps x", backward, d_out, x, weight, into=(x, None))
    message = "d_weight overlaps weight"
    assert_refused(ValueError, message, backward, d_out, x, weight, into=(None, weight))
    for options, message in [
        ({"d_residual": half}, "d_residual is float16"),
        ({"d_residual": x[0]}, r"d_residual has shape \[4\]"),
        ({"into": (None, half[0])}, "d_weight is float16"),
        ({"eps": -1}, "eps is -1"),
    ]:
        with pytest.raises(treadle.Error, match=f"rms_norm_backward: {message}"):
            backward(d_out, x, weight, **options)
