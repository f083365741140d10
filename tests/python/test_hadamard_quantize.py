"""`hadamard_quantize` against float64, for every kernel."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import assert_refused
from hadamard_cases import (
    BLOCKS,
    TYPICAL_BLOCKS,
    kernel_has_code,  # noqa: F401
    skip_without_room,
    takes_any_layout,
    takes_dense,
    then_zeros,
)
from harness import (
    DTYPES,
    assert_equal,
    assert_untouched,
    each_device,
    each_dtype,
    each_kernel,
    on_gpu,
    ones,
    padded,
    sample,
)
from layouts import stored, vast
from treadle import reference

pytestmark = pytest.mark.usefixtures("kernel_has_code")

CODES = {"int8": np.int8, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}
LARGEST_CODE = {"int8": 127, "float8_e4m3fn": 448}

each_quantize_kernel = each_kernel("hadamard_quantize")
each_code = pytest.mark.parametrize("code", list(CODES))


def codes_like(device, layout, code):
    """An output for codes, with guards. It starts as FP8's NaN, which is 127 in int8."""
    return device.output_like(layout).view(device.dtype(np.dtype(CODES[code])))


def quantize(device, kernel, x, code, block, pre=None, values=None, scales=None):
    """(values, scales), or None if the kernel declines. `values` and `scales` are layouts."""
    if values is None:
        values = np.empty(x.shape, ml_dtypes.float8_e4m3fn)
    if scales is None:
        scales = np.empty((*x.shape[:-1], x.shape[-1] // block), np.float32)
    out = codes_like(device, values, code), device.output_like(scales)
    try:
        return treadle.hadamard_quantize(x, code, block=block, pre=pre, out=out, kernel=kernel)
    except treadle.Error as error:
        if not str(error).startswith(f"hadamard_quantize: kernel {kernel} "):
            raise
    assert_untouched(out[1])
    return None


def check(device, kernel, x, code, block, pre=None, **layouts):
    """Holds one call to the reference. False if the kernel declines."""
    x, pre = device.put(x, pre)
    result = quantize(device, kernel, x, code, block, pre, **layouts)
    if result is None:
        return False
    expected = reference.hadamard_quantize(x, code, block=block, pre=pre)
    assert expected.error(reference.dequantize_blocks(*result)) <= 1, block
    largest = abs(reference.to_numpy(expected.exact)).reshape(*result[1].shape, block).max(-1)
    np.testing.assert_allclose(device.get(result[1]), largest / LARGEST_CODE[code], rtol=1e-5)
    return True


def must_serve(kernel, dtype, block, pre=False):
    if kernel == "cuda_dense" and block * np.dtype(DTYPES[dtype]).itemsize < 16:
        return False
    return takes_dense(kernel, dtype, block, pre=pre)


@each_quantize_kernel
@each_dtype
@each_code
def test_every_block(device, kernel, dtype, code):
    skip_without_room(device, kernel)
    for block in BLOCKS:
        shape = (3, 3 * math.lcm(block, 16)) if block <= 1024 else (2, block)
        x = sample(shape, dtype, "outliers")
        assert check(device, kernel, x, code, block) == must_serve(kernel, dtype, block)


@each_quantize_kernel
@each_code
def test_pre(device, kernel, code):
    for block in (64, 160, 5120):
        x, pre = sample((3, 2 * block), "bfloat16"), sample(2 * block, "float16", seed=1)
        served = check(device, kernel, x, code, block, pre)
        assert served == must_serve(kernel, "bfloat16", block, pre=True)


@each_quantize_kernel
def test_each_block_has_its_own_scale(device, kernel):
    # More tiles than a GPU holds at once, in which neighbouring blocks differ in size.
    for block in (32, 96, 2048):
        x = sample((2**23 // block if device.is_gpu else 999, block))
        x = (x * 2.0 ** (np.arange(len(x)) % 31 - 15)[:, None]).astype("bfloat16")
        assert check(device, kernel, x, "int8", block) == must_serve(kernel, "bfloat16", block)


@each_quantize_kernel
@each_code
@pytest.mark.parametrize("block", TYPICAL_BLOCKS)
def test_zero_tiny_huge_and_broken_blocks(device, kernel, code, block):
    skip_without_room(device, kernel)
    if not must_serve(kernel, "bfloat16", block):
        pytest.skip("the kernel is for other blocks")
    x = np.zeros((6, block), "bfloat16")
    x[1, 0], x[2, 0], x[3, 0] = 2.0**-116, 2.0**127, 1
    x[4, -1], x[5, 1] = np.nan, np.inf
    values, scales = quantize(device, kernel, device.put(x), code, block)
    codes, scales = reference.to_numpy(reference.float64(values)), device.get(scales)[:, 0]
    assert_equal(codes[0], 0)
    assert scales[0] == 0
    tiny = 2.0**-116 / math.sqrt(block)
    np.testing.assert_allclose(abs(codes[1]) * scales[1], tiny, rtol=0.1)
    assert_equal(abs(codes[2:4]), LARGEST_CODE[code])
    np.testing.assert_allclose(scales[2] / scales[3].astype(float), 2.0**127, rtol=1e-6)
    assert np.isnan(scales[4]) and not np.isfinite(scales[5])


@st.composite
def any_call(draw, may_reverse):
    """The arguments of `check`."""
    block = draw(st.sampled_from([block for block in BLOCKS if block <= 2560]))
    outer, blocks = draw(st.lists(st.integers(1, 3), max_size=3)), draw(st.integers(1, 4))
    x = sample((*outer, block * blocks), draw(st.sampled_from(list(DTYPES))))
    values = np.zeros(x.shape, ml_dtypes.float8_e4m3fn)
    scales = np.zeros((*outer, blocks), np.float32)
    return {
        "x": draw(stored(x, may_reverse)),
        "code": draw(st.sampled_from(list(CODES))),
        "block": block,
        "pre": draw(st.none() | stored(sample(x.shape[-1], seed=1), may_reverse)),
        "values": draw(stored(values, may_reverse, may_broadcast=False)),
        "scales": draw(stored(scales, may_reverse, may_broadcast=False)),
    }


@each_quantize_kernel
def test_any_shapes_and_strides(device, kernel):
    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(any_call(may_reverse=not device.is_gpu))
    def check_call(call):
        assert check(device, kernel, **call) or not takes_any_layout(kernel)

    check_call()


@each_quantize_kernel
def test_scales_have_strides_of_their_own(device, kernel):
    # Matrix products often want them column by column.
    x = sample((2, 5, 384), "float16")
    scales = np.empty((3, 5, 2), np.float32).transpose(2, 1, 0)
    assert check(device, kernel, x, "int8", 128, scales=scales)
    assert check(device, kernel, padded(x), "int8", 128, scales=padded(scales, 1))


@each_device
@each_code
def test_results_are_allocated(device, code):
    values, scales = treadle.hadamard_quantize(device.put(ones(2, 128)), code, block=64)
    assert reference.dtype_name(values.dtype) == code
    assert_equal(values, np.tile(then_zeros(LARGEST_CODE[code], 64), 2))
    np.testing.assert_allclose(device.get(scales), np.full((2, 2), 8 / LARGEST_CODE[code]), 1e-6)


@each_device
def test_empty_tensors(device):
    values, scales = treadle.hadamard_quantize(device.put(ones(0, 64)), "int8", block=32)
    assert (values.shape, scales.shape) == ((0, 64), (0, 2))


@on_gpu
@pytest.mark.huge
@pytest.mark.parametrize("block", [128, 5120])
def test_scales_follow_a_tensor_that_takes_several_launches(device, block):
    x = vast(device, (2**30 // block + 2, block))
    x[...], x[-1] = 1, 2
    _, scales = treadle.hadamard_quantize(x, "int8")
    assert (scales[:-1] == scales[0]).all()
    assert scales[-1] == 2 * scales[0] > 0


@each_device
@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (
            {"block": 6},
            ValueError,
            "block is 6, but without a base it must be a power of two times 1, 12, 20 or 28",
        ),
        (
            {"block": 16},
            ValueError,
            "block is 16, which does not divide the last axis of x, whose shape is [2, 24]",
        ),
        ({"block": 12}, ValueError, "scales has shape [2, 3], but must have [2, 2]"),
        ({"x": ones(1, 24)}, ValueError, "values has shape [2, 24], but must have [1, 24]"),
        ({"pre": ones(8)}, ValueError, "pre has shape [8], but must have [24]"),
    ],
)
def test_bad_inputs(device, changes, kind, message):
    given = {"x": ones(2, 24), "block": 8} | changes
    arguments = {name: device.put(v) if np.ndim(v) else v for name, v in given.items()}
    out = device.put(ones(2, 24, dtype="int8")), device.output((2, 3), "float32")
    assert_refused(kind, message, treadle.hadamard_quantize, dtype="int8", out=out, **arguments)
    assert_equal(out[0], 1)
    assert_untouched(out[1])


@each_device
def test_overlapping_outputs(device):
    x, values = device.put(ones(2, 8), ones(2, 8, dtype="int8"))
    call = treadle.hadamard_quantize
    assert_refused(ValueError, "scales overlaps x", call, x, "int8", out=(values, x[:, :1]))
    inside = x.view(device.dtype("int8"))[:, :8]
    assert_refused(ValueError, "values overlaps x", call, x, "int8", out=(inside, None))
    assert_equal(x, 1)
