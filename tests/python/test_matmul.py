"""`matmul` and `linear` against float64, for every kernel."""

import concurrent.futures

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import was_served
from harness import (
    DTYPES,
    assert_accurate,
    assert_equal,
    each_device,
    each_distribution,
    each_dtype,
    each_half_dtype,
    each_kernel,
    misaligned,
    on_gpu,
    padded,
    sample,
)
from layouts import stored, transposed, vast
from products import Draw, is_general, is_specialist, rows_for
from treadle import reference

each_matmul_kernel = each_kernel("matmul")
ACTIVATIONS = [name for name in reference.ACTIVATIONS if name != "swiglu_oai"]


def check(device, kernel, a, b, bias=None, out=None, **options):
    """Holds one call to the reference. False if the kernel declines.

    `out` is a layout, and with a `beta` also the values to start from.
    """
    a, b, bias, before = device.put(a, b, bias, out)
    expected = reference.matmul(a, b, bias=bias, out=before, **options)
    out = device.output_like(np.empty(expected.exact.shape, expected.dtype) if out is None else out)
    if not was_served(treadle.matmul, a, b, bias=bias, out=out, kernel=kernel, **options):
        return False
    if options.get("beta"):
        out[...] = before
        treadle.matmul(a, b, bias=bias, out=out, kernel=kernel, **options)
    assert_accurate(out, expected, f"{tuple(a.shape)} @ {tuple(b.shape)}, {options}:")
    return True


def check_plain(device, kernel, *arguments):
    """For a call that only a specialist may decline."""
    assert check(device, kernel, *arguments) or is_specialist(kernel)


def result_of(device, kernel, a, b, shape, dtype, **options):
    """`matmul` by the kernel, or if it may decline and does, by the default one."""
    a, b, out = *device.put(a, b), device.output(shape, dtype)
    if not was_served(treadle.matmul, a, b, out=out, kernel=kernel, **options):
        assert not is_general(kernel)
        treadle.matmul(a, b, out=out, **options)
    return out


def operands(a_shape, b_shape, dtype="float32", distribution="gaussian"):
    return sample(a_shape, dtype, distribution, seed=1), sample(
        b_shape, dtype, distribution, seed=2
    )


# ---- Values ----

# (M, N, K) below, at and above the tiles: the GPU's 64 x 64 x 32 or 64, and the CPU's vectors,
# register tiles and cache blocks.
SIZES = [
    *((rows, 40, 24) for rows in (*range(1, 18), 24, 25, 63, 64, 65, 129, 530)),
    *((3, columns, 40) for columns in (1, 3, 4, 5, 15, 16, 17, 63, 64, 65, 129, 1030)),
    *((26, columns, 40) for columns in (1, 7, 8, 9, 31, 32, 33, 63, 64, 65, 530)),
    *((5, 24, depth) for depth in (1, 7, 8, 9, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1100)),
    (70, 136, 520),
]


@each_matmul_kernel
@each_dtype
@pytest.mark.parametrize("b_layout", [np.asarray, transposed], ids=["k_by_n", "n_by_k"])
def test_sizes_around_the_tiles(device, kernel, dtype, b_layout):
    for rows, columns, depth in SIZES:
        a, b = operands((rows, depth), (depth, columns), dtype)
        may_decline = is_specialist(kernel) or (kernel.startswith("few_rows") and rows > 16)
        assert check(device, kernel, a, b_layout(b)) or may_decline


@each_matmul_kernel
@each_dtype
@each_distribution
def test_distributions(device, kernel, dtype, distribution):
    a, b = operands((rows_for(kernel, 4), 1024), (1024, 96), dtype, distribution)
    check_plain(device, kernel, a, transposed(b), sample(96, dtype, distribution, seed=3))


@each_matmul_kernel
@each_dtype
def test_orientations(device, kernel, dtype):
    for rows in (4, 72):
        a, b = operands((2, rows, 80), (2, 80, 136), dtype)
        out = np.empty((2, rows, 136), dtype)
        for bits in range(8):
            x, y, z = (transposed(m) if bits >> i & 1 else m for i, m in enumerate((a, b, out)))
            served = check(device, kernel, x, y, out=z)
            assert served or is_specialist(kernel) or (kernel.startswith("few_rows") and rows > 16)


@each_matmul_kernel
@each_dtype
@pytest.mark.parametrize("bias_dtype", list(DTYPES))
def test_bias_and_output_dtypes(device, kernel, dtype, bias_dtype):
    a, b = operands((2, 3, 40), (2, 40, 72), dtype)
    for out_dtype in dict.fromkeys([dtype, "float32"]):
        out = np.empty((2, 3, 72), out_dtype)
        served = check(device, kernel, a, b, sample(72, bias_dtype, seed=3), out)
        assert served == (kernel != "cublaslt" or bias_dtype == out_dtype) or is_specialist(kernel)


@each_matmul_kernel
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((6,), (2,)), ((2,), (6,)), ((2, 2), (2, 1)), ((), (3, 2)), ((2, 1), (3,)), ((4, 1), (2, 2))],
)
def test_repeats(device, kernel, a_batch, b_batch):
    a, b = operands((*a_batch, 1, 24), (*b_batch, 24, 16), "bfloat16")
    check_plain(device, kernel, a, transposed(b))


@each_device
def test_repeats_come_in_runs(device):
    a = np.array([1, 10], np.float32).reshape(2, 1, 1)
    b = np.arange(1, 7, dtype=np.float32).reshape(6, 1, 1)
    a, b = device.put(a, b)
    assert_equal(treadle.matmul(a, b).reshape(6), [1, 2, 3, 40, 50, 60])
    assert_equal(treadle.matmul(b, a).reshape(6), [1, 2, 3, 40, 50, 60])


@each_device
def test_repeats_on_all_six_batch_axes(device):
    a, b = operands((4, 2, 4, 2, 4, 2, 2, 3), (2, 4, 2, 4, 2, 4, 3, 2))
    assert check(device, None, a, b)


@each_device
@each_half_dtype
@pytest.mark.parametrize("rows", [1, 48])
def test_grouped_scores_and_values(device, dtype, rows):
    q, k = operands((2, 4, 4, rows, 128), (2, 4, 1, 200, 128), dtype)
    assert check(device, None, q, k.swapaxes(-1, -2))
    assert check(device, None, sample((2, 4, 4, rows, 200), dtype), k)


@st.composite
def any_call(draw, may_reverse):
    """The arguments of `check`."""
    sizes = st.integers(1, 5) | st.sampled_from([8, 16, 24, 64]) | st.integers(1, 80)
    rows, columns, depth = draw(sizes), draw(sizes), draw(sizes | st.integers(0, 300))
    pairs = st.sampled_from([(1, 1), (2, 2), (3, 1), (1, 3), (4, 2), (2, 6)])
    batch = draw(st.lists(pairs, max_size=3))
    shapes = [[pair[side] for pair in batch] for side in (0, 1)]
    shorter = draw(st.sampled_from(shapes))
    while shorter[:1] == [1]:
        del shorter[0]

    dtype = draw(st.sampled_from(list(DTYPES)))
    a, b = operands((*shapes[0], rows, depth), (*shapes[1], depth, columns), dtype)
    out = np.empty((*map(max, batch), rows, columns), draw(st.sampled_from([dtype, "float32"])))
    bias_dtype = draw(st.sampled_from([None, None, out.dtype, *DTYPES]))
    bias = None if bias_dtype is None else sample(columns, bias_dtype, seed=3)
    inputs = [None if x is None else draw(stored(x, may_reverse)) for x in (a, b, bias)]
    return *inputs, draw(stored(out, may_reverse, may_broadcast=False))


@each_matmul_kernel
def test_any_shapes_repeats_and_strides(device, kernel):
    served = []

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(any_call(may_reverse=not device.is_gpu))
    def check_call(call):
        served.append(check(device, kernel, *call))

    check_call()
    assert all(served) if is_general(kernel) else sum(served) >= 20 or is_specialist(kernel)


def seeded_call(seed, kernel=None):
    """The arguments and the options of `check`."""
    draw = Draw(seed, kernel)
    is_small = draw.rows * draw.columns * draw.depth < 2**21
    batches = [((3,), (3,)), ((4,), (2,)), ((2, 2, 2), (2, 2, 1)), ((1,), (3,)), ((2, 2), ())]
    a_batch, b_batch = draw.pick(*batches) if is_small and draw.chance(0.5) else ((), ())
    a = draw.stored(draw.values((*a_batch, draw.rows, draw.depth), draw.a_dtype))
    if draw.chance(0.7):
        b = draw.stored(draw.weights((*b_batch, draw.columns, draw.depth))).swapaxes(-1, -2)
    else:
        b = draw.stored(draw.weights((*b_batch, draw.depth, draw.columns)))
    shape = (*max(a_batch, b_batch), draw.rows, draw.columns)
    out = draw.stored(draw.values(shape, draw.out_dtype))
    bias = draw.stored(draw.values(draw.columns, draw.pick(draw.out_dtype, *DTYPES)))
    options = {
        "alpha": draw.pick(1, 1, 1, 0.3, -2),
        "beta": draw.pick(0, 0, 0, 1, -0.7),
        "activation": draw.pick(*ACTIVATIONS) if draw.chance(0.3) else None,
        "precision": draw.precision,
    }
    return (a, b, draw.pick(None, None, bias), out), options


@each_matmul_kernel
def test_seeded_calls(device, kernel):
    calls = (seeded_call(seed, kernel) for seed in range(160))
    served = [check(device, kernel, *arrays, **options) for arrays, options in calls]
    assert all(served) if is_general(kernel) else sum(served) >= 10


@each_matmul_kernel
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_whole_epilogue(device, kernel, activation):
    a, b = operands((2, 9, 64), (2, 64, 136), "bfloat16")
    bias, out = sample(136, seed=3), sample((2, 9, 136), seed=4)
    options = {"alpha": 0.125, "beta": -1.5, "activation": activation}
    for layout in (np.asarray, transposed):
        served = check(device, kernel, a, transposed(b), bias, layout(out), **options)
        assert served == (kernel != "cublaslt") or is_specialist(kernel)


@each_matmul_kernel
def test_an_alpha_of_zero_keeps_nan(device, kernel):
    a, b = operands((3, 64), (64, 24), "float16")
    a[1, 5] = np.nan
    out = result_of(device, kernel, a, transposed(b), (3, 24), "float16", alpha=0)
    assert_equal(out, [[0], [np.nan], [0]])


@each_device
@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "options"),
    [
        ("bfloat16", "bfloat16", {"activation": "gelu"}),
        ("float32", "float16", {}),
        ("float32", "bfloat16", {"precision": "narrow"}),
        ("float16", "float32", {"precision": "tf32", "activation": "silu"}),
    ],
)
def test_large_products_by_the_default_kernel(device, a_dtype, b_dtype, options):
    a, b = sample((1100, 136), a_dtype, seed=1), (sample((136, 1096), seed=2) / 8).astype(b_dtype)
    for layout in (np.asarray, transposed):
        assert check(device, None, a, layout(b), sample(1096, seed=3), **options)


@each_kernel("linear")
@each_dtype
@pytest.mark.parametrize("outer", [(), (1,), (2, 2), (1, 2, 1, 1, 2, 1, 1)])
def test_linear(device, kernel, dtype, outer):
    x, weight = operands((*outer, 72), (40, 72), dtype)
    x, weight, bias = device.put(x, weight, sample(40, dtype, seed=3))
    for given_bias in (None, bias):
        out = device.output((*outer, 40), dtype)
        if was_served(treadle.linear, x, weight, given_bias, out=out, kernel=kernel):
            assert_accurate(out, reference.linear(x, weight, given_bias))
        else:
            assert is_specialist(kernel)


@each_device
@each_half_dtype
def test_results_are_allocated_in_the_dtype_asked_for(device, dtype):
    x, weight = operands((3, 5, 32), (24, 32), dtype)
    x, weight = device.put(x.swapaxes(0, 1), weight)
    for out_dtype in (None, device.dtype("float32")):
        expected = reference.linear(x, weight, out_dtype=out_dtype)
        assert_accurate(treadle.linear(x, weight, out_dtype=out_dtype), expected)
        assert_accurate(treadle.matmul(x, weight.T, out_dtype=out_dtype), expected)


@each_device
def test_operands_may_overlap(device):
    signal = sample(200)
    windows = np.lib.stride_tricks.sliding_window_view(signal, 70)
    assert check(device, None, windows, windows.T)


@each_device
def test_output_may_interleave_with_an_input(device):
    fused, weight = device.put(*operands((5, 2, 32), (32, 32)))
    expected = reference.linear(fused[:, 0], weight)
    treadle.linear(fused[:, 0], weight, out=fused[:, 1])
    assert_accurate(fused[:, 1], expected)


@each_matmul_kernel
def test_nan_and_infinity_stay_in_their_rows_and_columns(device, kernel):
    a, b = operands((3, 37), (37, 21))
    a[1, 36], b[0, 20], b[36, 3] = np.inf, np.nan, -np.inf
    check_plain(device, kernel, a, b)
    check_plain(device, kernel, a, transposed(b))


@each_device
def test_calls_from_many_threads_repeat_bit_for_bit(device):
    sets = [device.put(*operands((rows, 256), (256, 320), "float16")) for rows in (1, 9, 70)]
    alone = [device.get(treadle.matmul(a, b)) for a, b in sets]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: treadle.matmul(*pair), sets * 8))
    for result, wanted in zip(results, alone * 8, strict=True):
        assert_equal(result, wanted)


# ---- Sizes and offsets ----


@each_matmul_kernel
@pytest.mark.parametrize("count", [1025, 65536])
def test_many_matrices(device, kernel, count):
    b = np.ones((count, 2, 1), np.float32)
    b[:, 0, 0] = np.arange(count)
    # With a copy of a for each matrix, the batch cannot be folded away.
    for a_shape in ((1, 2), (count, 1, 2)):
        out = result_of(device, kernel, np.ones(a_shape, np.float32), b, (count, 1, 1), "float32")
        assert_equal(out.reshape(count), np.arange(count) + 1)


@each_matmul_kernel
def test_many_aligned_matrices(device, kernel):
    count = 65537
    a = np.ones((count, 1, 8), np.float16)
    a[:, 0, 0] = np.arange(count) % 1000
    b = transposed(np.ones((count, 8, 8), np.float16))
    for options in ({}, {"activation": "relu"}):
        out = result_of(device, kernel, a, b, (count, 1, 8), "float16", **options)
        assert_equal(out, a[..., :1] + 7)


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (5, 2**30))
    wide, out = memory[:, :16], memory[:, 16:32]
    wide[...], b = device.put(*operands((5, 16), (16, 16), "float16"))
    batch = wide.reshape(5, 4, 4)
    calls = [(wide, b, out), (b[:2], wide.T, None), (batch, batch, None), (wide.T, b[:5], None)]
    for kernel in treadle.kernels("matmul", device.name):
        out[...] = np.nan
        for left, right, own_out in calls:
            expected = reference.matmul(left, right)
            result = device.output(expected.exact.shape, "float16") if own_out is None else own_out
            served = was_served(treadle.matmul, left, right, out=result, kernel=kernel)
            assert served == (kernel != "cublaslt") or is_specialist(kernel)
            if served:
                assert_accurate(result, expected)


@on_gpu
@pytest.mark.huge
def test_a_dense_operand_of_more_than_2_to_the_32_elements(device):
    x = vast(device, (2**25 + 64, 128))
    x[:-1], x[-1] = 1, 2
    weight = x[:8]
    batch = x.reshape(-1, 64, 128)
    # It is cut along its rows, its columns and its batch.
    for a, b in [(x, weight.T), (weight, x.T), (batch, batch[:, :8].mT)]:
        for kernel in treadle.kernels("matmul", device.name):
            if is_specialist(kernel) and treadle.explain("matmul", a, b).refusals[kernel]:
                continue
            out = treadle.matmul(a, b, kernel=kernel)
            sums = (out[7] if a is weight else out[..., 7]).reshape(-1)
            assert (sums[:-1] == 128).all(), kernel
            assert sums[-1] == 256, kernel


@each_device
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "shape"),
    [((0, 4), (4, 3), (0, 3)), ((2, 4), (4, 0), (2, 0)), ((0, 2, 4), (1, 4, 3), (0, 2, 3))],
)
def test_empty_results(device, a_shape, b_shape, shape):
    assert treadle.matmul(*device.put(*operands(a_shape, b_shape))).shape == shape


@each_matmul_kernel
@each_dtype
def test_an_empty_sum_is_the_bias(device, kernel, dtype):
    a, b = operands((2, 2, 0), (0, 70), dtype)
    for bias in (None, sample(70, dtype)):
        served = check(device, kernel, a, b, bias)
        assert served == (kernel != "cublaslt") or is_specialist(kernel)


# ---- Memory that the problem does not cover ----


@each_matmul_kernel
@each_dtype
def test_gaps_between_matrices(device, kernel, dtype):
    b = np.array([1, 2, 99, 99, 3, 4, 99, 99], dtype).reshape(2, 4, 1)[:, :2]
    out = result_of(device, kernel, np.ones((1, 2), dtype), b, (2, 1, 1), dtype)
    assert_equal(out.reshape(2), [3, 7])


@each_matmul_kernel
@each_dtype
@pytest.mark.parametrize("elements", [1, 2, 3])
def test_misaligned_and_padded_views(device, kernel, dtype, elements):
    tensors = [*operands((4, 64), (64, 72), dtype), sample(72, dtype), np.empty((4, 72), dtype)]
    check_plain(device, kernel, *(padded(x, elements) for x in tensors))
    for index, tensor in enumerate(tensors):
        moved = [*tensors[:index], misaligned(tensor, elements), *tensors[index + 1 :]]
        check_plain(device, kernel, *moved)


# ---- Range ----


@each_device
@pytest.mark.parametrize("rows", [1, 63, 64, 65])
def test_float32_output_passes_the_range_of_float16(device, rows):
    a, b = np.full((rows, 2), 256, np.float16), np.full((2, 1), 256, np.float16)
    for kernel in treadle.kernels("matmul", device.name):
        assert_equal(result_of(device, kernel, a, b, (rows, 1), "float32"), 131072)


@each_matmul_kernel
@each_half_dtype
@pytest.mark.parametrize("rows", [1, 8, 70])
def test_a_float32_operand_keeps_its_range_and_digits(device, kernel, dtype, rows):
    wide = sample((rows, 128)) * np.resize([1e20, 1e-20, 1], (rows, 1)).astype(np.float32)
    weight = sample((64, 128), dtype, seed=1)
    for a, b in [(wide, weight.T), (weight, wide.T)]:
        out = device.get(result_of(device, kernel, a, b, (len(a), b.shape[1]), "float32"))
        for row, own in zip(wide, out if a is wide else out.T, strict=True):
            assert_accurate(own, reference.linear(row, weight))


@each_matmul_kernel
@each_half_dtype
def test_narrow_rounds_to_nearest(device, kernel, dtype):
    wide, identity = sample((rows_for(kernel, 8), 128)), np.eye(128).astype(dtype)
    for a, b, wanted in [(wide, identity.T, wide), (identity, wide.T, wide.T)]:
        out = result_of(device, kernel, a, b, wanted.shape, "float32", precision="narrow")
        assert_equal(out, wanted.astype(dtype))


@each_matmul_kernel
def test_partial_sums_are_float32(device, kernel):
    # A shape that invites splitting the depth. Any part's sum overflows float16, yet they cancel.
    a, b = np.full((4, 16384), 64, np.float16), np.full((16384, 16), 16, np.float16)
    b[8192:] = -16
    b[0] = 17
    assert_equal(result_of(device, kernel, a, transposed(b), (4, 16), "float16"), 64)


@each_matmul_kernel
def test_float32_operands_keep_every_bit(device, kernel):
    a = sample((128, 4, 128))
    identity = np.tile(np.eye(128, dtype=np.float32), (128, 1, 1))
    assert_equal(result_of(device, kernel, a, identity, a.shape, "float32"), a)
