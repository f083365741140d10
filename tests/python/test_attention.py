"""Dense attention: lengths, masks, heads and head sizes, on every kernel that serves each call."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from attention_harness import (
    HEAD_DIMS,
    MASKINGS,
    TILES,
    around,
    check,
    check_exactly,
    each_head_dim,
    each_masking,
    full_and_causal,
    inputs,
    offsets,
    put_call,
    serving_kernels,
    tokens,
)
from harness import (
    DISTRIBUTIONS,
    DTYPES,
    assert_accurate,
    each_device,
    each_distribution,
    each_dtype,
    each_half_dtype,
    kernels,
    on_gpu,
)
from treadle import reference


@each_device
@each_dtype
@each_head_dim
def test_one_tile_with_new_outputs(device, dtype, head_dim):
    q, k, v = device.put(*inputs(64, 64, head_dim, dtype))
    out, lse = reference.attention_with_lse(q, k, v)
    for kernel in [None, *serving_kernels(q, k, v)]:
        device.poison_allocator()
        assert_accurate(treadle.attention(q, k, v, kernel=kernel), out, kernel)
        both = treadle.attention(q, k, v, return_lse=True, kernel=kernel)
        assert_accurate(both[0], out, kernel)
        assert_accurate(both[1], lse, kernel)


@each_device
def test_every_kernel_serves_some_of_these_tests(device):
    reached = set()
    for head_dim in HEAD_DIMS:
        for masking in MASKINGS.values():
            for queries, keys in [(1, 4099), (64, 64), (777, 777)]:
                q, k, v = device.put(*inputs(queries, keys, head_dim, heads=1))
                reached.update(serving_kernels(q, k, v, **masking))
                packing = {"cu_seqlens_q": device.put(offsets([1]))}
                reached.update(serving_kernels(q[0], k[0], v[0], **packing, **masking))
    # Turing's code leaves out the kernels for large heads.
    refusals = treadle.explain("attention", *device.put(*inputs(1, 1, 32))).refusals
    unbuilt = {name for name, why in refusals.items() if why and "needs code for" in why}
    assert reached == set(kernels("attention", device)) - unbuilt


@on_gpu
@each_half_dtype
@each_head_dim
@each_masking
def test_hopper_kernels_are_chosen_on_hopper(device, dtype, head_dim, masking):
    if device.torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    for batch, packing in [(2, {}), (None, {"cu_seqlens_q": offsets([100, 200])})]:
        arrays = inputs(300, 300, head_dim, dtype, batch=batch, heads=4, kv_heads=2)
        arrays, options = put_call(device, arrays, masking | packing)
        explanation = treadle.explain("attention", *arrays, **options)
        assert explanation.kernel.startswith("sm90_"), str(explanation)


@each_device
@each_head_dim
@full_and_causal
def test_lengths_around_tile_edges(device, head_dim, causal):
    for length in [1, 2, 3, *around(8, *TILES, 2 * 176, 2 * 192)]:
        check(device, *inputs(length, length, head_dim), causal=causal)


@each_device
@each_head_dim
@each_masking
def test_unequal_lengths(device, head_dim, masking):
    # In the bottom right corner, the diagonal is shifted by less than, just and over a tile.
    pairs = [(5, 300), (64, 193), (100, 101), (128, 256), (129, 304), (130, 257), (193, 577)]
    for short, long in pairs:
        check(device, *inputs(short, long, head_dim, "bfloat16", batch=2, heads=1), **masking)
        check(device, *inputs(long, short, head_dim, "bfloat16", batch=2, heads=1), **masking)


@each_device
@each_dtype
@each_head_dim
@each_distribution
def test_several_tiles_each_way(device, dtype, head_dim, distribution):
    # More key tiles than a pipeline has stages.
    arrays = inputs(200, 777, head_dim, dtype, heads=2, kv_heads=1, distribution=distribution)
    check(device, *arrays)
    check(device, *arrays, causal=True)


@each_device
@each_head_dim
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (9, 3), (7, 1), (16, 2)])
def test_grouped_heads(device, head_dim, heads, kv_heads):
    for queries, keys, causal in [(3, 70, True), (37, 130, False), (131, 131, True)]:
        arrays = inputs(queries, keys, head_dim, batch=2, heads=heads, kv_heads=kv_heads)
        check(device, *arrays, causal=causal)


@each_device
@each_dtype
@each_head_dim
def test_decoding(device, dtype, head_dim):
    for queries, keys, heads, kv_heads in [
        (1, 1, 8, 2),
        (1, 129, 3, 3),
        (1, 4099, 4, 1),
        (2, 1025, 6, 2),
        (5, 1300, 1, 1),
        (1, 300, 71, 1),
        (4, 2200, 8, 1),
    ]:
        arrays = inputs(queries, keys, head_dim, dtype, heads=heads, kv_heads=kv_heads)
        check(device, *arrays, causal=True)


@each_device
@each_dtype
@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [(1, 1), (7, 7), (8, 8), (40, 40), (80, 80), (96, 96), (192, 128), (64, 128), (512, 512)],
)
def test_other_head_sizes(device, dtype, head_dim, value_dim):
    for queries in (1, 3, 70):
        check(device, *inputs(queries, 131, head_dim, dtype, value_dim=value_dim), causal=True)


@each_device
def test_every_head_size(device):
    for head_dim in [*range(1, 257), 512]:
        check(device, *inputs(17, 20, head_dim, heads=1), causal=True)


@each_device
@each_head_dim
@full_and_causal
def test_long_sequences(device, head_dim, causal):
    length = 10000 if device.is_gpu else 2000
    rows = None if device.is_gpu else [*range(0, length, 97), length - 1]
    check(device, *inputs(length, length, head_dim, heads=1), causal=causal, rows=rows)


@on_gpu
@each_head_dim
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys", "masking"),
    [
        (5, 24, 600, 600, "causal"),
        (7, 18, 400, 530, "full"),
        (37, 30, 20, 50, "full"),  # one key tile each
        (11, 12, 700, 200, "causal"),  # most tiles see no key
    ],
)
def test_many_more_tiles_than_multiprocessors(
    device, head_dim, batch, heads, queries, keys, masking
):
    torch = device.torch
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(batch, *shape, head_dim, generator=generator, device="cuda").bfloat16()
        for shape in [(queries, heads), (keys, heads // 3), (keys, heads // 3)]
    )
    options = MASKINGS[masking]
    expected = reference.attention_with_lse(q, k, v, **options)
    for kernel in serving_kernels(q, k, v, **options):
        runs = []
        for _ in range(3):
            out = torch.full_like(q, np.nan), q.new_full((batch, heads, queries), np.nan).float()
            runs.append(
                treadle.attention(q, k, v, return_lse=True, out=out, kernel=kernel, **options)
            )
        for wanted, first, *repeats in zip(expected, *runs, strict=True):
            assert_accurate(first, wanted, kernel)
            assert all(torch.equal(first, again) for again in repeats), f"{kernel} does not repeat"


@each_device
@pytest.mark.parametrize("head_dim", [8, 32])
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(device, head_dim, batch, heads):
    q, k, v = inputs(1, 1, head_dim, batch=batch, heads=heads)
    check_exactly(device, q, k, v, out=v)


@each_device
@each_head_dim
def test_rows_that_see_no_key(device, head_dim):
    q, k, v, out = (tokens(x, head_dim) for x in ([0, 0, 0], [1], [5], [0, 0, 5]))
    check_exactly(device, q, k, v, causal=True, out=out, lse=[-np.inf, -np.inf, 0])


@each_device
@each_head_dim
@each_masking
def test_no_keys(device, head_dim, masking):
    check_exactly(device, *inputs(200, 0, head_dim, batch=2), out=0, lse=-np.inf, **masking)


@each_device
@pytest.mark.parametrize("shape", [(0, 5, 2, 64), (2, 0, 2, 64), (2, 5, 0, 64)])
def test_empty_results(device, shape):
    q = device.put(np.zeros(shape, np.float16))
    out, lse = treadle.attention(q, q, q, return_lse=True)
    assert tuple(out.shape) == shape
    assert tuple(lse.shape) == (shape[0], shape[2], shape[1])
    check(device, *inputs(5, 5))


lengths = st.integers(1, 400) | st.sampled_from(around(*TILES))


@each_device
@settings(max_examples=60)
@given(
    queries=lengths,
    keys=lengths,
    head_dim=st.sampled_from(HEAD_DIMS * 2) | st.integers(1, 130),
    dtype=st.sampled_from(list(DTYPES)),
    batch=st.integers(1, 2),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    masking=st.sampled_from(list(MASKINGS.values())),
    scale=st.sampled_from([None, 0.03, -0.05]),
    distribution=st.sampled_from(DISTRIBUTIONS),
)
def test_any_dense_call(
    device, queries, keys, head_dim, dtype, batch, kv_heads, group, masking, scale, distribution
):
    shape = {"batch": batch, "heads": group * kv_heads, "kv_heads": kv_heads}
    arrays = inputs(queries, keys, head_dim, dtype, distribution=distribution, **shape)
    check(device, *arrays, scale=scale, **masking)
