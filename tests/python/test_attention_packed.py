"""Attention over packed batches, whose sequences lie end to end along one axis."""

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
from harness import DTYPES, assert_equal, assert_untouched, each_device, each_dtype


def packed(q_lengths, k_lengths, head_dim=64, dtype="float16", *, before=0, after=0, **shape):
    """[q, k, v] and their offsets as options, with rows of NaN before and after the sequences."""
    q_offsets, k_offsets = offsets(q_lengths, before), offsets(k_lengths, before)
    rows = int(q_offsets[-1]) + after, int(k_offsets[-1]) + after
    arrays = inputs(*rows, head_dim, dtype, batch=None, **shape)
    for array in arrays:
        array[:before] = array[len(array) - after :] = np.nan
    return arrays, {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets}


@each_device
@each_head_dim
@full_and_causal
def test_lengths_around_tile_edges(device, head_dim, causal):
    lengths = np.random.default_rng(0).permutation([1, 2, 385, *around(*TILES)])
    arrays, options = packed(lengths, lengths, head_dim, heads=2, kv_heads=1)
    check(device, *arrays, cu_seqlens_q=options["cu_seqlens_q"], causal=causal)


@each_device
@each_dtype
@each_head_dim
@each_masking
def test_unequal_and_empty_sequences(device, dtype, head_dim, masking):
    q_lengths = [0, 0, 1, 200, 130, 0, 5, 64, 260, 1, 0]
    k_lengths = [0, 9, 1100, 0, 333, 0, 1, 64, 70, 0, 3]
    arrays, options = packed(q_lengths, k_lengths, head_dim, dtype, heads=3, kv_heads=1)
    check(device, *arrays, **options, **masking)


@each_device
@pytest.mark.parametrize(
    ("head_dim", "causal"), [(32, False), (64, True), (128, True), (256, False)]
)
def test_hundreds_of_short_sequences(device, head_dim, causal):
    lengths = np.random.default_rng(head_dim).integers(0, 24, 300)
    lengths[100:170] = 0  # more than a warp looks at in one step
    lengths[[31, 32, 250]] = 200
    arrays, options = packed(lengths, lengths, head_dim, "bfloat16", heads=4, kv_heads=2)
    check(device, *arrays, causal=causal, **options)


@each_device
def test_more_sequences_than_a_grid_axis_holds(device):
    q, k, v = inputs(70000, 70000, 32, batch=None, heads=1)
    check_exactly(device, q, k, v, cu_seqlens_q=offsets([1] * 70000), causal=True, out=v)


@each_device
@each_head_dim
@full_and_causal
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_neighbours_never_reach_a_sequence(device, head_dim, causal, poison):
    # Every other sequence is poisoned, and a weight of zero would not hide it.
    lengths = [3, 1, 200, 63, 1, 130, 7, 177, 190, 64, 5, 270, 9]
    arrays, options = packed(lengths, lengths, head_dim)
    is_poisoned = np.repeat(np.arange(len(lengths)) % 2 == 0, lengths)
    for array in arrays:
        array[is_poisoned] = poison
    with np.errstate(invalid="ignore"):
        check(device, *arrays, causal=causal, rows=np.flatnonzero(~is_poisoned).tolist(), **options)


@each_device
@each_head_dim
def test_two_keys_among_nan(device, head_dim):
    q, k, v = (
        tokens(x, head_dim)[0] for x in ([0], [0, 0] + [np.nan] * 126, [1, 3] + [np.nan] * 126)
    )
    check_exactly(device, q, k, v, cu_seqlens_q=offsets([1]), cu_seqlens_k=offsets([2]), out=2)


@each_device
@each_head_dim
@pytest.mark.parametrize(
    ("lengths", "before", "after"),
    [([4], 0, 2), ([70, 130], 3, 500), ([128], 300, 0), ([0, 0], 5, 5), ([], 0, 200)],
)
def test_rows_outside_the_offsets_give_zero(device, head_dim, lengths, before, after):
    arrays, options = packed(lengths, lengths, head_dim, before=before, after=after)
    check(device, *arrays, causal=True, **options)


@each_device
@each_head_dim
def test_a_query_without_keys_and_keys_without_a_query(device, head_dim):
    q, k, v, out = (tokens(x, head_dim)[0] for x in ([0] * 3, [1] * 5, [9, 9, 9, 1, 3], [2, 2, 0]))
    options = {"cu_seqlens_q": offsets([0, 2, 1]), "cu_seqlens_k": offsets([3, 2, 0])}
    check_exactly(device, q, k, v, out=out, **options)


@each_device
def test_no_keys_at_all(device):
    arrays, options = packed([3, 200], [0, 0])
    check_exactly(device, *arrays, out=0, lse=-np.inf, **options)


@each_device
def test_strided_offsets(device):
    arrays, options = packed([70, 0, 130], [9, 4, 200])
    both = np.stack(list(options.values()), axis=1)
    check(device, *arrays, cu_seqlens_q=both[:, 0], cu_seqlens_k=both[:, 1])


@each_device
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    "bad",
    [
        [0, 100, 200, 301],
        [0, 200, 100, 300],
        [-1, 100, 200, 300],
        [0, 2**31 - 1, 200, 300],
        [0, -(2**31), 2**31 - 1, 300],
        [300, 0, 300, 0],
    ],
    ids=str,
)
def test_bad_offsets_are_reported(device, name, bad):
    arrays, good = packed([100] * 3, [100] * 3)
    (q, k, v), options = put_call(device, arrays, good | {name: np.array(bad, np.int32)})
    for kernel in serving_kernels(q, k, v, **options):
        out, lse = device.output(q.shape, "float16"), device.output((2, 300), "float32")
        with pytest.raises(ValueError, match="cu_seqlens" if device.is_gpu else rf"{name}\[\d\]"):
            treadle.attention(q, k, v, return_lse=True, out=(out, lse), kernel=kernel, **options)
            treadle.check()
        if not device.is_gpu:
            assert_untouched(out)
    check(device, *arrays, **good)
    treadle.check()


@each_device
def test_one_sequence_equals_a_batch_of_one(device):
    q, k, v = device.put(*(tokens(x) for x in ([0] * 2, [1] * 2, [1, 3])))
    out = treadle.attention(q[0], k[0], v[0], causal=True, cu_seqlens_q=device.put(offsets([2])))
    assert_equal(out, tokens([1, 2])[0])
    assert_equal(treadle.attention(q, k, v, causal=True), tokens([1, 2]))


lengths = st.integers(0, 9) | st.integers(0, 270) | st.sampled_from(around(*TILES))


@each_device
@settings(max_examples=40)
@given(
    sequences=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=6),
    head_dim=st.sampled_from([*HEAD_DIMS, 24]),
    dtype=st.sampled_from(list(DTYPES)),
    group=st.integers(1, 3),
    before=st.sampled_from([0, 1, 130]),
    after=st.sampled_from([0, 1, 130]),
    masking=st.sampled_from(list(MASKINGS.values())),
)
def test_any_packed_call(device, sequences, head_dim, dtype, group, before, after, masking):
    shape = {"before": before, "after": after, "heads": 2 * group, "kv_heads": 2}
    arrays, options = packed(*zip(*sequences, strict=True), head_dim, dtype, **shape)
    check(device, *arrays, **options, **masking)
    treadle.check()
