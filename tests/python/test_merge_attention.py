"""`merge_attention` against float64, for every kernel."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from attention_harness import inputs
from calls import assert_follows_the_current_stream, assert_refused, was_served
from harness import (
    DTYPES,
    assert_accurate,
    assert_equal,
    each_device,
    each_dtype,
    each_kernel,
    on_gpu,
    sample,
)
from layouts import stored
from treadle import reference

each_merge_kernel = each_kernel("merge_attention")


def parts(count, shape, dtype="float32"):
    """Seeded outs and lses. One row in five is empty, and holds NaN."""
    *outer, rows, heads, _ = shape
    outs = [sample(shape, dtype, seed=(1, at)) for at in range(count)]
    lses = [sample((*outer, heads, rows), "float32", "peaked", seed=(2, at)) for at in range(count)]
    for out, lse in zip(outs, lses, strict=True):
        is_empty = lse < -3.4
        lse[is_empty], out[is_empty.swapaxes(-1, -2)] = -np.inf, np.nan
    return outs, lses


def put(device, *lists):
    return [[device.put(array) for array in arrays] for arrays in lists]


def check(device, kernel, outs, lses, layouts=None):
    """Holds one call to the reference. False if the kernel declines."""
    layouts = layouts or (outs[0], lses[0])
    results = tuple(device.output_like(layout) for layout in layouts)
    outs, lses = put(device, outs, lses)
    if not was_served(treadle.merge_attention, outs, lses, out=results, kernel=kernel):
        assert kernel == "cuda_dense"
        return False
    expected = reference.merge_attention(outs, lses, out_dtype=results[0].dtype)
    for result, wanted in zip(results, expected, strict=True):
        assert_accurate(result, wanted, f"{len(outs)} of {tuple(outs[0].shape)}:")
    return True


@each_merge_kernel
@each_dtype
def test_counts_and_head_sizes(device, kernel, dtype):
    for count, head_dim in [(1, 64), (2, 128), (3, 512), (32, 8), (2, 1), (5, 59)]:
        assert check(device, kernel, *parts(count, (2, 7, 3, head_dim), dtype)) or head_dim % 8
    assert check(device, kernel, *parts(2, (900, 4, 72), dtype))


@each_device
def test_shards_of_the_keys_merge_into_the_whole(device):
    q, k, v = device.put(*inputs(9, 70, 32, "float32", batch=2))
    shards = [slice(*ends) for ends in pairwise([0, 1, 1, 40, 70])]
    results = [treadle.attention(q, k[:, at], v[:, at], return_lse=True) for at in shards]
    merged = treadle.merge_attention(*zip(*results, strict=True))
    for result, wanted in zip(merged, reference.attention_with_lse(q, k, v), strict=True):
        assert_accurate(result, wanted)


@each_merge_kernel
def test_an_empty_part_changes_nothing(device, kernel):
    out = np.float16([0, 0, 5]).reshape(1, 3, 1, 1).repeat(64, -1)
    lse = np.float32([[[-np.inf, -np.inf, 0.3]]])
    outs, lses = put(device, [np.full_like(out, np.nan), out], [np.full_like(lse, -np.inf), lse])
    merged = treadle.merge_attention(outs, lses, kernel=kernel)
    assert_equal(merged[0], out)
    assert_equal(merged[1], lse)


@each_merge_kernel
def test_huge_sums_do_not_overflow_and_nan_propagates(device, kernel):
    outs = np.float16([1, 3]).reshape(2, 1, 1, 1) * np.ones((2, 4, 1, 8), np.float16)
    lses = np.float32([[[1e30, -1e30, 500, np.nan]], [[1e30, -1e30, 1000, 0]]])
    out, lse = treadle.merge_attention(*device.put(outs, lses), kernel=kernel)
    assert_equal(out[:, 0, 0], [2, 2, 3, np.nan])
    assert_equal(lse, np.float32([1e30, -1e30, 1000, np.nan]))


@each_device
def test_the_results_dtype(device):
    (first, second), lses = parts(2, (3, 2, 8), "bfloat16")
    for outs, out_dtype, wanted in [
        ([first, second], None, "bfloat16"),
        ([first, second], "float32", "float32"),
        ([first, second.astype("float32")], None, "float32"),
    ]:
        out, _ = treadle.merge_attention(*put(device, outs, lses), out_dtype=out_dtype)
        assert_accurate(out, reference.merge_attention(outs, lses, out_dtype=wanted)[0])


@each_merge_kernel
@settings(max_examples=25, suppress_health_check=[HealthCheck.differing_executors])
@given(data=st.data())
def test_any_layout(device, kernel, data):
    shape = data.draw(st.lists(st.integers(0, 4), min_size=2, max_size=3))
    outs, lses = parts(data.draw(st.integers(1, 3)), (*shape, data.draw(st.sampled_from([3, 16]))))
    outs = [np.nan_to_num(out).astype(data.draw(st.sampled_from(list(DTYPES)))) for out in outs]
    layouts = [data.draw(stored(x[-1], not device.is_gpu, False)) for x in (outs, lses)]
    outs, lses = ([data.draw(stored(x, not device.is_gpu)) for x in xs] for xs in (outs, lses))
    check(device, kernel, outs, lses, layouts)


@on_gpu
def test_streams_and_graphs(device):
    part, sums = device.put(sample((4, 2, 16)), np.zeros((2, 4), np.float32))
    out = device.output(part.shape, "float32"), device.output(sums.shape, "float32")
    assert_follows_the_current_stream(
        device, lambda: treadle.merge_attention([part] * 2, [sums] * 2, out=out), part, out[0], 1
    )
    np.testing.assert_allclose(device.get(out[1]), math.log(2), rtol=1e-6)


def test_bad_arguments_are_named():
    (a, b), (x, y) = parts(2, (4, 2, 8))
    counts = "outs has {} parts and lses has {}, but they must have as many, and at least one"
    cases = [
        (ValueError, counts.format(0, 0), [], [], None),
        (ValueError, counts.format(2, 1), [a, b], [x], None),
        (
            ValueError,
            "there are 33 parts, but there must be from 1 to 32",
            [a] * 33,
            [x] * 33,
            None,
        ),
        (
            ValueError,
            "outs[1] has shape [3, 2, 8], but must have [4, 2, 8]",
            [a, b[:3]],
            [x, y],
            None,
        ),
        (ValueError, "lses[1] has shape [4, 2], but must have [2, 4]", [a, b], [x, y.T], None),
        (TypeError, "lses[0] is float16, but must be float32", [a], [x.astype("e")], None),
        (ValueError, "out overlaps outs[1]", [a, b], [x, y], (b, None)),
        (ValueError, "lse overlaps lses[0]", [a, b], [x, y], (None, x)),
        (ValueError, "out must be a pair, of arrays or None", [a], [x], b),
    ]
    for kind, message, outs, lses, out in cases:
        assert_refused(kind, message, treadle.merge_attention, outs, lses, out=out)
    with pytest.raises(treadle.DTypeError, match=r"outs\[1\] is a NoneType"):
        treadle.merge_attention([a, None], [x, y])
    with pytest.raises(treadle.DTypeError, match="lses must be a sequence of arrays"):
        treadle.merge_attention([a], None)
