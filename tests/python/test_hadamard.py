"""`hadamard` and `hadamard_pair` against float64, for every kernel."""

import functools
import itertools
import math
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import assert_follows_the_current_stream, was_served
from hadamard_cases import (
    BLOCKS,
    POWERS,
    TYPICAL_BLOCKS,
    kernel_has_code,  # noqa: F401
    kernels_with_code,
    skip_without_room,
    takes_any_layout,
    takes_dense,
    then_zeros,
)
from harness import (
    CUDA,
    DTYPES,
    assert_accurate,
    assert_equal,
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

pytestmark = pytest.mark.usefixtures("kernel_has_code")

each_hadamard_kernel = each_kernel("hadamard")


def check(device, kernel, x, pre=None, post=None, out=None, base=None, **options):
    """Holds one call to the reference. `out` is a layout. False if the kernel declines."""
    out = device.output(x.shape, x.dtype) if out is None else device.output_like(out)
    x, pre, post, base = device.put(x, pre, post, base)
    options |= {"pre": pre, "post": post, "base": base}
    if not was_served(treadle.hadamard, x, out=out, kernel=kernel, **options):
        return False
    label = f"{tuple(x.shape)}, block {options.get('block')}:"
    assert_accurate(out, reference.hadamard(x, **options), label)
    return True


def random_signs(order, dtype="float32"):
    return np.where(sample((order, order), seed=order) < 0, -1, 1).astype(dtype)


# ---- Values ----


@each_hadamard_kernel
def test_the_matrix_is_sylvesters(device, kernel):
    for block in POWERS[5:11]:
        index = np.arange(block)
        common_bits = sum((index[:, None] & index) >> bit & 1 for bit in range(10))
        identity = device.put(np.eye(block, dtype=np.float16))
        result = treadle.hadamard(identity, scale=math.sqrt(block), kernel=kernel)
        assert_equal(result, (-1) ** common_bits)


@each_hadamard_kernel
@each_dtype
def test_every_block(device, kernel, dtype):
    skip_without_room(device, kernel)
    for block in BLOCKS:
        x = sample((5, 3 * max(block, 8)) if block <= 1024 else (3, block), dtype)
        assert check(device, kernel, x, block=block) == takes_dense(kernel, dtype, block)


@each_hadamard_kernel
@pytest.mark.parametrize("block", [96, 2048, 28 * 512])
def test_more_tiles_than_a_gpu_holds_at_once(device, kernel, block):
    skip_without_room(device, kernel)
    if not takes_dense(kernel, "bfloat16", block):
        pytest.skip("the kernel is for other blocks")
    distinct = sample((7, block), "bfloat16")
    copies = (2**24 if device.is_gpu else 2**20) // distinct.size
    x = device.put(np.tile(distinct, (copies, 1, 1)))
    expected = reference.hadamard(x[0])
    treadle.hadamard(x, out=x, kernel=kernel)
    assert_accurate(x[0], expected)
    assert (x == x[0]).all()


@each_hadamard_kernel
@each_dtype
def test_sizes_around_the_tiles(device, kernel, dtype):
    # In blocks of 32: the CPU's runs are 8, the GPU's tiles 16, 32 or 128. The last has threads.
    for blocks in (1, 2, 7, 8, 9, 31, 32, 33, 127, 128, 129, 257, 9001):
        served = check(device, kernel, sample((blocks, 32), dtype))
        assert served == takes_dense(kernel, dtype)


@each_hadamard_kernel
@each_dtype
@each_distribution
def test_distributions_and_scales(device, kernel, dtype, distribution):
    x = sample((6, 512), dtype, distribution)
    for scale in (1, -3, 100, 1e-3, 0):
        assert check(device, kernel, x, block=128, scale=scale) == takes_dense(kernel, dtype)


@each_hadamard_kernel
@each_dtype
@pytest.mark.parametrize("factor_dtype", list(DTYPES))
def test_pre_and_post(device, kernel, dtype, factor_dtype):
    for block, length in ((64, 1216), (160, 480), (5120, 10240)):
        x = sample((3, length), dtype)
        pre, post = (sample(length, factor_dtype, seed=seed) for seed in (1, 2))
        for factors in ({"pre": pre}, {"post": post}, {"pre": pre, "post": post}):
            served = check(device, kernel, x, block=block, **factors)
            assert served == takes_dense(kernel, dtype, block, **dict.fromkeys(factors, True))


@each_hadamard_kernel
def test_in_place(device, kernel):
    for block in (32, 128, 1024):
        x = device.put(padded(sample((70, 2048), "bfloat16")))
        expected = reference.hadamard(x, block=block)
        assert treadle.hadamard(x, block=block, out=x, kernel=kernel) is x
        assert_accurate(x, expected)


@each_hadamard_kernel
def test_out_of_place_leaves_x_alone(device, kernel):
    original = sample((3, 128), "float16")
    x = device.put(original)
    assert_accurate(treadle.hadamard(x, kernel=kernel), reference.hadamard(x))
    assert_equal(x, original)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_adding_x_to_its_transform_eagerly_and_compiled():
    torch = pytest.importorskip("torch")

    def with_residual(x):
        return treadle.hadamard(x) + x

    for call in (with_residual, torch.compile(with_residual, backend="aot_eager")):
        x = torch.ones(64)
        assert_equal(call(x), then_zeros(8, 64) + 1)
        assert_equal(x, 1)


@each_hadamard_kernel
def test_nan_and_infinity_stay_in_their_blocks(device, kernel):
    x = sample((2, 256), "float16")
    x[0, 40], x[1, 255] = np.nan, -np.inf
    assert check(device, kernel, x, block=32)
    x = sample((3, 480), "float16")
    x[0, 170], x[1, 479] = np.nan, np.inf
    assert check(device, kernel, x, block=160) == takes_dense(kernel, "float16", 160)


@st.composite
def any_call(draw, may_reverse):
    """The arguments of `check`."""
    order = draw(st.none() | st.none() | st.integers(1, 45))
    if order is None:
        block = draw(st.sampled_from([block for block in BLOCKS if block <= 4096]))
    else:
        block = order * draw(st.sampled_from(POWERS[:8]))
    outer = draw(st.lists(st.integers(1, 4), max_size=3 if block <= 1024 else 1))
    shape = (*outer, block * draw(st.integers(1, 5)))
    dtypes = st.sampled_from(list(DTYPES))
    x = sample(shape, draw(dtypes))

    def factors(seed):
        dtype = draw(st.sampled_from([None, None, *DTYPES]))
        return dtype and draw(stored(sample(shape[-1], dtype, seed=seed), may_reverse))

    return {
        "x": draw(stored(x, may_reverse)),
        "pre": factors(1),
        "post": factors(2),
        "out": draw(stored(x, may_reverse, may_broadcast=False)),
        "base": order and draw(stored(random_signs(order, draw(dtypes)), may_reverse)),
        "block": block,
        "transpose": draw(st.booleans()),
    }


@each_hadamard_kernel
def test_any_shapes_and_strides(device, kernel):
    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(any_call(may_reverse=not device.is_gpu))
    def check_call(call):
        assert check(device, kernel, **call) or not takes_any_layout(kernel)

    check_call()


@each_hadamard_kernel
def test_any_dense_rows(device, kernel):
    # The kernels that need aligned rows get few of the calls above.
    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(
        block=st.sampled_from(
            [b for b in BLOCKS if b <= 8192 and takes_dense(kernel, "float16", b)]
        ),
        outer=st.lists(st.integers(1, 3), max_size=2),
        runs=st.integers(1, 5),
        gaps=st.tuples(*[st.sampled_from([0, 8, 40])] * 2),
        dtype=st.sampled_from(["float16", "bfloat16"]),
    )
    def check_call(block, outer, runs, gaps, dtype):
        x = sample((*outer, math.lcm(block, 8) * runs), dtype)
        assert check(device, kernel, padded(x, gaps[0]), out=padded(x, gaps[1]), block=block)

    check_call()


@each_hadamard_kernel
def test_dense_rows_in_any_order(device, kernel):
    x = sample((2, 3, 2, 3, 2, 3, 2, 64), "float16")
    assert check(device, kernel, padded(x).transpose(6, 4, 2, 0, 1, 3, 5, 7))
    assert check(device, kernel, np.broadcast_to(x[:, :1], x.shape), out=padded(x))


@on_gpu
def test_dense_calls_reach_the_dense_kernels(device):
    x, pre = device.put(sample((4, 128), "bfloat16"), sample(128))
    assert treadle.explain("hadamard", x).kernel == treadle.kernels("hadamard", device.name)[0]
    assert treadle.explain("hadamard", x, pre=pre).kernel == "cuda_dense"
    if "sm80_panels" in kernels_with_code(device):
        for block in (2048, 5120, 14336):
            x = device.put(sample((4, block), "bfloat16"))
            assert treadle.explain("hadamard", x).kernel == "sm80_panels"


# ---- Bases ----


@each_device
@pytest.mark.parametrize(
    ("order", "checksum"), [(12, 587766850), (20, 575189671), (28, 3597023286)]
)
def test_built_in_bases_are_orthogonal_and_never_change(device, order, checksum):
    identity = device.put(np.eye(order, dtype=np.float16))
    matrix = device.get(treadle.hadamard(identity, scale=math.sqrt(order))).T.astype(int)
    assert_equal(abs(matrix), 1)
    assert_equal(matrix @ matrix.T, order * np.eye(order))
    assert zlib.crc32(matrix.astype(np.int8).tobytes()) == checksum
    assert_equal(treadle.hadamard(identity, scale=math.sqrt(order), transpose=True), matrix)


@each_hadamard_kernel
def test_the_base_is_the_left_factor_of_the_kronecker_product(device, kernel):
    base = random_signs(5)
    matrix = np.kron(base, functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 4))
    identity, base = device.put(np.eye(80, dtype=np.float16), base)
    for transpose in (False, True):
        out = device.output((80, 80), "float16")
        options = {"scale": math.sqrt(80), "base": base, "transpose": transpose}
        served = was_served(treadle.hadamard, identity, out=out, kernel=kernel, **options)
        assert served == takes_dense(kernel, "float16", 80, order=5)
        assert_equal(out, (matrix if transpose else matrix.T) if served else np.nan)


@each_hadamard_kernel
@each_dtype
def test_transposed_families(device, kernel, dtype):
    for block in (12, 40, 28 * 8, 12 * 256, 5120):
        served = check(device, kernel, sample((3, 2 * block), dtype), block=block, transpose=True)
        assert served == takes_dense(kernel, dtype, block)


@each_device
@pytest.mark.parametrize("block", [20, 28, 5120, 14336])
def test_the_transpose_is_the_inverse(device, block):
    x = device.put(sample((2, block)))
    back = treadle.hadamard(treadle.hadamard(x), transpose=True)
    np.testing.assert_allclose(device.get(back), device.get(x), atol=1e-5)


@each_hadamard_kernel
@each_dtype
def test_a_callers_base(device, kernel, dtype):
    skip_without_room(device, kernel)
    sizes = [(1, 64), (2, 4096), (3, 8), (7, 1), (16, 256), (17, 2), (33, 512), (40, 128)]
    sizes += [(60, 512), (108, 128), (140, 4), (171, 16), (172, 1), (172, 64), (172, 128)]
    for (order, segment), base_dtype in zip(sizes, itertools.cycle(DTYPES)):
        block = order * segment
        x, base = sample((3, block), dtype), random_signs(order, base_dtype)
        served = check(device, kernel, x, base=base, transpose=order % 2 == 0)
        assert served == takes_dense(kernel, dtype, block, order=order)


@each_hadamard_kernel
@each_dtype
def test_a_base_may_hold_any_numbers(device, kernel, dtype):
    x, base = sample((3, 10 * 32), dtype), sample((10, 10), dtype, seed=1)
    assert check(device, kernel, x, base=base) == takes_dense(kernel, dtype, 320, order=10)


# ---- Pairs ----


@each_kernel("hadamard_pair")
@each_dtype
@pytest.mark.parametrize("rows", [(1, 1), (3, 70), (70, 3), (0, 2), (2, 0)], ids=str)
def test_a_pair_equals_two_calls(device, kernel, dtype, rows):
    xs = device.put(sample((rows[0], 384), dtype, seed=1), sample((rows[1], 2, 128), dtype, seed=2))
    long, short = device.put(sample(384, "float16", seed=3), sample(128, seed=4))
    neither = (None, None)
    for pre, post in [(neither, neither), ((long, None), (None, short)), (neither, (long, short))]:
        outs = tuple(device.output(x.shape, dtype) for x in xs)
        options = {"block": 128, "scale": 2, "kernel": kernel}
        served = was_served(treadle.hadamard_pair, *xs, pre=pre, post=post, out=outs, **options)
        assert served == takes_dense(
            kernel, dtype, pre=pre is not neither, post=post is not neither
        )
        for x, x_pre, x_post, out in zip(xs, pre, post, outs, strict=True) if served else ():
            assert_equal(out, treadle.hadamard(x, pre=x_pre, post=x_post, **options))


@each_kernel("hadamard_pair")
def test_a_pair_shares_its_base(device, kernel):
    xs = device.put(*(sample((rows, 576), "float16", seed=rows) for rows in (3, 5)))
    outs = tuple(device.output(x.shape, "float16") for x in xs)
    options = {"base": device.put(random_signs(36)), "transpose": True}
    served = was_served(treadle.hadamard_pair, *xs, out=outs, kernel=kernel, **options)
    assert served == takes_dense(kernel, "float16", 576, order=36)
    for x, out in zip(xs, outs, strict=True) if served else ():
        assert_accurate(out, reference.hadamard(x, **options))


@each_kernel("hadamard_pair")
def test_a_pair_rotates_fused_queries_and_keys_in_place(device, kernel):
    original = sample((33, 8, 64), "float16")
    fused = device.put(original)
    q, k, v = fused[:, :4], fused[:, 4:6], fused[:, 6:]
    expected = reference.hadamard(fused[:, :6])
    treadle.hadamard_pair(q, k, out=(q, k), kernel=kernel)
    assert_accurate(fused[:, :6], expected)
    assert_equal(v, original[:, 6:])


@each_device
def test_a_pair_may_mix_layouts_and_share_its_input(device):
    x = device.put(sample((64, 64), "bfloat16"))
    first, second = treadle.hadamard_pair(x, x.T)
    assert_accurate(first, reference.hadamard(x))
    assert_accurate(second, reference.hadamard(x.T))


# ---- Sizes and offsets ----


@each_device
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 8)], ids=str)
def test_empty_tensors(device, shape):
    assert treadle.hadamard(device.put(sample(shape))).shape == shape


@each_device
@pytest.mark.huge
def test_more_than_2_to_the_32_elements(device):
    x = vast(device, (2**26 + 1, 64), is_filled=True)
    for kernel in kernels_with_code(device) if device.is_gpu else [None]:
        x[...] = 1
        treadle.hadamard(x.reshape(-1), block=64, out=x.reshape(-1), kernel=kernel)
        assert_equal(x[:: 2**12], then_zeros(8, 64))
        assert_equal(x[2**12 - 1 :: 2**12], then_zeros(8, 64))


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (5, 2**30))
    x, out = memory[:, :64], memory[:, 64:128]
    x[...] = device.put(sample((5, 64), "float16"))
    for kernel in kernels_with_code(device):
        out[...] = np.nan
        treadle.hadamard(x, out=out, kernel=kernel)
        assert_accurate(out, reference.hadamard(x))


@on_gpu
@pytest.mark.huge
def test_a_row_is_cut_into_launches_between_blocks(device):
    x = vast(device, (2**30 // 96 + 2, 96))
    x[...] = device.put(sample(96, "float16"))
    expected = reference.hadamard(x[:1])
    treadle.hadamard(x.reshape(-1), block=96, out=x.reshape(-1))
    assert_accurate(x[:1], expected)
    assert (x[-4:] == x[0]).all()


@on_gpu
@pytest.mark.huge
def test_factors_follow_a_row_that_takes_several_launches(device):
    x, post = vast(device, (2, 2**30 + 64))
    x[...], post[:-64], post[-64:] = 1, 1, 2
    treadle.hadamard(x, block=64, post=post, out=x)
    assert_equal(x[-128:], np.r_[then_zeros(8, 64), then_zeros(16, 64)])


# ---- Memory that the problem does not cover ----


@each_hadamard_kernel
def test_the_left_half_of_wider_rows(device, kernel):
    x = sample((2, 128), "float16")
    view, dense = device.put(padded(x, 128), x)
    assert_equal(treadle.hadamard(view, kernel=kernel), treadle.hadamard(dense, kernel=kernel))


@each_hadamard_kernel
@each_dtype
def test_misaligned_and_strided_views(device, kernel, dtype):
    x = sample((3, 128), dtype)
    tensors = [x, sample(128, dtype, seed=1), sample(128, dtype, seed=2), x]
    for index, tensor in enumerate(tensors):
        views = [spread(tensor), *(misaligned(tensor, elements) for elements in (1, 2, 3))]
        if tensor is x:
            views += [padded(x, 1), transposed(x)]
        for view in views:
            moved = [*tensors[:index], view, *tensors[index + 1 :]]
            assert check(device, kernel, *moved) == takes_any_layout(kernel)


@each_hadamard_kernel
@pytest.mark.parametrize("block", TYPICAL_BLOCKS)
def test_strided_views_of_each_kind_of_block(device, kernel, block):
    skip_without_room(device, kernel)
    x, pre = sample((2, block), "bfloat16"), sample(block, seed=1)
    served = check(device, kernel, spread(x), spread(pre), out=transposed(x))
    assert served == takes_any_layout(kernel)


# ---- Range ----


@each_hadamard_kernel
def test_sums_pass_the_range_of_float16(device, kernel):
    x = device.put(np.full(128, 1024, np.float16))
    assert_equal(treadle.hadamard(x, kernel=kernel), then_zeros(11584, 128))


@each_hadamard_kernel
def test_sums_do_not_overflow_float32_before_they_are_scaled(device, kernel):
    x = device.put(np.full(256, 2.0**123, "bfloat16"))
    assert_equal(treadle.hadamard(x, kernel=kernel), then_zeros(2.0**127, 256))


@each_hadamard_kernel
def test_bfloat16_results_round_to_nearest_even(device, kernel):
    # Each result is a + b or a - b, which float32 holds exactly. Many are ties.
    x = np.zeros((2048, 256), "bfloat16")
    x[:, :2] = np.random.default_rng(0).integers(-255, 256, (2048, 2)) * [1, 0.25]
    a, b = x[:, :1].astype(np.float32), x[:, 1:2].astype(np.float32)
    expected = np.tile(np.hstack([a + b, a - b]), 128).astype("bfloat16")
    assert_equal(treadle.hadamard(device.put(x), scale=16, kernel=kernel), expected)


@each_device
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
def test_a_nan_of_all_ones_does_not_round_to_zero(device, bits):
    x, base = device.put(ones(128, dtype="bfloat16"), np.uint32([[bits]]).view(np.float32))
    assert_equal(treadle.hadamard(x, base=base), np.nan)


@each_hadamard_kernel
def test_subnormal_float16_inputs_count(device, kernel):
    x = device.put(np.full(256, 2.0**-24, np.float16))
    assert_equal(treadle.hadamard(x, kernel=kernel), then_zeros(2.0**-20, 256))


@each_hadamard_kernel
@pytest.mark.parametrize(
    ("x", "name", "factor", "result"),
    [
        (then_zeros(1024, 128), "pre", 64, 5792),
        (np.full(128, 8192), "post", 0.25, then_zeros(23168, 128)),
    ],
    ids=["pre", "post"],
)
def test_factors_are_applied_in_float32(device, kernel, x, name, factor, result):
    x, factors = device.put(x.astype(np.float16), np.full(128, factor, np.float16))
    out = device.output(128, "float16")
    served = was_served(treadle.hadamard, x, out=out, kernel=kernel, **{name: factors})
    assert served == takes_dense(kernel, "float16", **{name: True})
    assert_equal(out, result if served else np.nan)


# ---- Streams and graphs ----


@each_kernel("hadamard", [CUDA])
def test_follows_the_current_stream(device, kernel):
    x, out = device.put(ones(4, 64, dtype="float16")), device.output((4, 64), "float16")
    call = functools.partial(treadle.hadamard, x, out=out, kernel=kernel)
    assert_follows_the_current_stream(device, call, x, out, then_zeros(8, 64))


@each_kernel("hadamard", [CUDA])
def test_a_launch_that_starts_early_waits_for_its_input(device, kernel):
    # Two transforms restore small integers exactly. In a graph the launches overlap.
    original = (np.arange(2**16) % 7).astype(np.float16).reshape(-1, 64)
    x, y = device.put(original), device.output(original.shape, "float16")
    graph = device.torch.cuda.CUDAGraph()
    with device.torch.cuda.graph(graph):
        for _ in range(16):
            treadle.hadamard(x, out=y, kernel=kernel)
            treadle.hadamard(y, scale=-1, out=x, kernel=kernel)
    graph.replay()
    assert_equal(x, original)
