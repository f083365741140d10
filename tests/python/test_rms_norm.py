"""`rms_norm` against float64, for every kernel."""

import functools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import INTEGER, assert_follows_the_current_stream, assert_refused, was_served
from harness import (
    CUDA,
    DTYPES,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    each_distribution,
    each_dtype,
    each_kernel,
    misaligned,
    on_gpu,
    ones,
    padded,
    sample,
)
from layouts import spread, stored, transposed, vast
from treadle import reference

each_norm_kernel = each_kernel("rms_norm")
with_and_without_residual = pytest.mark.parametrize("has_residual", [False, True])


def takes_any_call(kernel):
    return kernel not in ("cuda_resident", "cuda_dense")


def operands(shape, dtype, has_residual=False, distribution="gaussian"):
    x = sample(shape, dtype, distribution, seed=1)
    residual = sample(shape, dtype, distribution, seed=2) if has_residual else None
    return x, sample(shape[-1:], dtype, seed=3), residual


def check(device, kernel, x, weight, residual=None, layout=None, **options):
    """Checks the result, laid out as `layout`, and the residual. False if the kernel declines."""
    out = device.output(x.shape, x.dtype) if layout is None else device.output_like(layout)
    stream = None
    if residual is not None:
        stream = device.output_like(residual)
        stream[...] = device.put(residual)
    inputs = device.put(x, weight)
    expected = reference.rms_norm(*inputs, residual=stream, **options)
    if not was_served(
        treadle.rms_norm, *inputs, residual=stream, out=out, kernel=kernel, **options
    ):
        return False
    assert_accurate(out, expected, f"{x.shape}")
    assert_equal(inputs[0], x)
    if residual is not None:
        with np.errstate(over="ignore"):
            assert_equal(stream, (x.astype("f4") + residual.astype("f4")).astype(residual.dtype))
    return True


# ---- Values ----


@each_device
def test_a_worked_example(device):
    x, weight, residual = device.put(*map(np.float32, ([1, -3], [10, 20], [2, 0])))
    for options, wanted in [
        ({"eps": 11}, [2.5, -15]),
        ({"eps": 11, "weight_offset": 2}, [3, -16.5]),
        ({"eps": 0, "residual": residual}, [10, -20]),
    ]:
        result = treadle.rms_norm(x, weight, **options)
        np.testing.assert_allclose(device.get(result), wanted, rtol=1e-6)
    assert_equal(residual, [3, -3])


@each_norm_kernel
@each_dtype
@each_distribution
@with_and_without_residual
def test_accuracy(device, kernel, dtype, distribution, has_residual):
    assert check(device, kernel, *operands((2, 5, 1096), dtype, has_residual, distribution))


@each_norm_kernel
@each_dtype
@with_and_without_residual
def test_sizes_around_each_tile(device, kernel, dtype, has_residual):
    most_resident = 32768 // np.dtype(dtype).itemsize
    lengths = [1, 3, 7, 8, 15, 16, 17, 24, 40, 64, 128, 136, 504, 512, 520, 1024, 1032, 4096, 5120]
    for length in (*lengths, 8184, 8192, 8200, 16384, 16392, 40001):
        fits = length % 8 == 0 and (kernel != "cuda_resident" or length <= most_resident)
        for rows in (1, 131 if length < 1024 else 3):
            served = check(device, kernel, *operands((rows, length), dtype, has_residual))
            assert served == (fits or takes_any_call(kernel))


@each_norm_kernel
@each_dtype
@pytest.mark.parametrize("weight_dtype", list(DTYPES))
def test_mixed_dtypes(device, kernel, dtype, weight_dtype):
    x, weight = sample((3, 1096), dtype), sample(1096, weight_dtype, seed=1)
    for residual_dtype in (None, dtype, "float32"):
        residual = residual_dtype and sample(x.shape, residual_dtype, seed=2)
        is_plain = weight_dtype in (dtype, "float32") and residual_dtype in (None, dtype)
        served = check(device, kernel, x, weight, residual, weight_offset=1.0, eps=0.25)
        assert served == (is_plain or kernel != "cuda_resident")


@each_norm_kernel
def test_the_offset_is_added_in_float32(device, kernel):
    # In bfloat16, 1 + weight would be 1, and so would the result.
    x = np.tile(np.array([1, 0], "bfloat16"), 4)
    x, weight = device.put(x, np.full(8, 2.0**-8, "bfloat16"))
    result = treadle.rms_norm(x, weight, eps=0.5 - 2.0**-9, weight_offset=1, kernel=kernel)
    assert_equal(result[::2], 1 + 2.0**-7)


@each_norm_kernel
@each_dtype
@with_and_without_residual
@pytest.mark.parametrize("length", [16, 2056])
def test_no_finite_row_overflows(device, kernel, dtype, has_residual, length):
    x, weight, residual = operands((6, length), dtype, has_residual)
    largest = float(ml_dtypes.finfo(dtype).max)
    x[1] = largest * np.sign(x[1].astype("f4"))
    x[2, -1] = largest
    x[4] = x[4].astype("f4") * largest**0.5
    if has_residual:
        residual[1:3] = 0
    assert check(device, kernel, x, weight, residual)


@each_norm_kernel
@each_dtype
def test_zero_nan_and_infinity_stay_in_their_rows(device, kernel, dtype):
    x, weight, _ = operands((5, 24), dtype)
    x[0], x[1, 3], x[3, 23] = 0, np.nan, np.inf
    assert check(device, kernel, x, weight)
    assert check(device, kernel, x, weight, eps=0)


@each_device
def test_a_very_long_row_keeps_its_accuracy(device):
    assert check(device, None, np.full(2**22, 1.1, "f4"), np.broadcast_to(np.float32(1), 2**22))


@each_norm_kernel
@each_dtype
def test_bits_depend_on_neither_the_batch_nor_fusion_nor_working_in_place(device, kernel, dtype):
    x, weight, residual = device.put(*operands((300, 2056), dtype, has_residual=True))
    call = functools.partial(treadle.rms_norm, weight=weight, kernel=kernel)
    total = x + residual
    whole = call(total)
    assert_equal(call(total[299]), whole[299])
    assert_equal(call(total, out=total), whole)
    assert call(x, residual=residual, out=x) is x
    assert_equal(x, whole)


@each_device
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,)])
def test_empty(device, shape):
    assert check(device, None, *operands(shape, "float16", has_residual=True))


# ---- Layouts ----


@each_norm_kernel
@each_dtype
def test_misaligned_and_strided_views(device, kernel, dtype):
    tensors = [*operands((3, 64), dtype, has_residual=True), np.empty((3, 64), dtype)]
    assert check(device, kernel, *map(padded, tensors))
    for index, tensor in enumerate(tensors):
        views = [*(misaligned(tensor, elements) for elements in (1, 2, 3)), spread(tensor)]
        for view in views + ([padded(tensor, 1), transposed(tensor)] if tensor.ndim > 1 else []):
            moved = [*tensors[:index], view, *tensors[index + 1 :]]
            assert check(device, kernel, *moved) == takes_any_call(kernel)


@each_norm_kernel
def test_the_heads_of_a_fused_projection_in_place(device, kernel):
    fused, weight, _ = operands((2, 7, 6, 64), "bfloat16")
    qkv, weight = device.put(fused, weight)
    q = qkv[:, :, :4].swapaxes(1, 2)
    expected = reference.rms_norm(q, weight)
    assert_accurate(treadle.rms_norm(q, weight, out=q, kernel=kernel), expected)
    assert_equal(qkv[:, :, 4:], fused[:, :, 4:])


@each_norm_kernel
@settings(max_examples=60, suppress_health_check=[HealthCheck.differing_executors])
@given(data=st.data())
def test_any_shape_and_strides(device, kernel, data):
    outer = data.draw(st.lists(st.integers(1, 4), max_size=4))
    shape = (*outer, data.draw(st.integers(1, 70) | st.integers(1, 150).map(lambda n: 8 * n)))
    dtype = data.draw(st.sampled_from(list(DTYPES)))
    x, weight, residual = operands(shape, dtype, data.draw(st.booleans()))
    may_reverse = not device.is_gpu
    x, weight = (data.draw(stored(array, may_reverse)) for array in (x, weight))
    out, residual = (
        None if array is None else data.draw(stored(array, may_reverse, may_broadcast=False))
        for array in (np.empty(shape, dtype), residual)
    )
    assert check(device, kernel, x, weight, residual, out) or not takes_any_call(kernel)


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (5, 2**30))
    x, residual, out = memory[:, :8], memory[:, 8:16], memory[:, 16:24]
    weight = device.put(np.full(8, 3, "f2"))
    for kernel in treadle.kernels("rms_norm", device.name):
        x[:-1], x[-1], residual[...], out[...] = 0, 2, -1, np.nan
        treadle.rms_norm(x, weight, residual=residual, out=out, kernel=kernel)
        assert_equal(residual, [[-1], [-1], [-1], [-1], [1]])
        assert_equal(out, [[-3], [-3], [-3], [-3], [3]])


@on_gpu
@pytest.mark.huge
def test_more_rows_than_one_launch_takes(device):
    x = vast(device, (2**30 + 3, 1)).fill_(2)
    treadle.rms_norm(x, device.put(np.full(1, 3, "f2")), out=x)
    assert (x == 3).all()


# ---- Streams ----


@each_kernel("rms_norm", [CUDA])
def test_follows_the_current_stream(device, kernel):
    x, weight, out = device.put(
        ones(4, 64, dtype="f2"), ones(64, dtype="f2"), ones(4, 64, dtype="f2")
    )
    call = functools.partial(treadle.rms_norm, x, weight, out=out, kernel=kernel)
    assert_follows_the_current_stream(device, call, weight, out, 1)


@on_gpu
def test_a_launch_that_starts_early_waits_for_its_weight_and_its_residual(device):
    # In a graph the launches overlap. Each adds 1 to the weight that the one before it wrote.
    x, total, *weights = device.put(*(ones(4096, dtype="f2") for _ in range(4)))
    graph = device.torch.cuda.CUDAGraph()
    with device.torch.cuda.graph(graph):
        for kernel in treadle.kernels("rms_norm", "cuda") * 10:
            options = {"residual": total, "weight_offset": 1, "kernel": kernel}
            treadle.rms_norm(x, weights[0], out=weights[1], **options)
            weights.reverse()
    graph.replay()
    assert_equal(weights[0], 31)
    assert_equal(total, 31)


# ---- Errors ----


IN_RANGE = "within float32's range"

# What differs from a good call with float32 [2, 3], and the message.
ERRORS = [
    ({"x": ones(2, 3, dtype="int32")}, TypeError, f"x {INTEGER}"),
    ({"x": ones()}, ValueError, "x has shape [], but must have an axis to normalise"),
    ({"x": ones(4, 3)}, ValueError, "out has shape [2, 3], but must have [4, 3]"),
    ({"x": ones(2, 3, dtype="f2")}, TypeError, "out is float32, but must be float16 as x is"),
    ({"weight": ones(3, dtype="int32")}, TypeError, f"weight {INTEGER}"),
    ({"weight": ones(2)}, ValueError, "weight has shape [2], but must have [3]"),
    ({"residual": ones(3)}, ValueError, "residual has shape [3], but must have [2, 3]"),
    (
        {"residual": ones(2, 3, dtype="f2")},
        TypeError,
        "residual is float16, but must be float32 as x is",
    ),
    ({"eps": -1}, ValueError, f"eps is -1, but must be zero or more, and {IN_RANGE}"),
    ({"eps": np.inf}, ValueError, f"eps is inf, but must be zero or more, and {IN_RANGE}"),
    ({"weight_offset": 1e39}, ValueError, f"weight_offset is 1e+39, but must be {IN_RANGE}"),
]


@each_device
@pytest.mark.parametrize(("changes", "kind", "message"), ERRORS)
def test_errors(device, changes, kind, message):
    given = {"x": ones(2, 3), "weight": ones(3), **changes}
    given = {name: device.put(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    out = device.output((2, 3), "float32")
    assert_refused(kind, message, treadle.rms_norm, **given, out=out)
    assert_untouched(out)


@each_device
def test_overlaps_are_refused(device):
    memory, weight = device.put(ones(6, 4), ones(4))
    x, other = memory[:2], memory[3:5]
    for message, options in [
        ("out overlaps x", {"out": memory[1:3]}),
        ("out overlaps weight", {"out": x, "weight": x[0]}),
        ("out overlaps residual", {"out": other, "residual": other}),
        ("residual overlaps x", {"residual": x}),
        ("residual overlaps weight", {"residual": other, "weight": other[1]}),
    ]:
        with pytest.raises(treadle.InvalidValueError, match=message):
            treadle.rms_norm(x, **{"weight": weight, **options})
    assert_equal(memory, 1)


def test_a_read_only_residual_is_refused():
    residual = np.broadcast_to(ones(3), (1, 3))
    arguments = ones(1, 3), ones(3)
    assert_refused(
        ValueError, "residual is read-only", treadle.rms_norm, *arguments, residual=residual
    )
