"""Attention on inputs built to expose one fault each: a lost key, a stale maximum, an overflow."""

import numpy as np
import pytest

from attention_harness import (
    check,
    check_exactly,
    each_head_dim,
    each_masking,
    full_and_causal,
    inputs,
    run_each_kernel,
    tokens,
)
from harness import each_device, each_dtype, sample


def signs(length, head_dim, dtype):
    """Keys of equal norm, so that each is nearest to itself."""
    return np.sign(sample((1, length, 2, head_dim), seed=7)).astype(dtype)


@each_device
@each_dtype
@each_head_dim
def test_each_query_picks_its_own_key(device, dtype, head_dim):
    # Among random scores, one key paired with the wrong value would change little.
    k, v = signs(500, head_dim, dtype), inputs(1, 500, head_dim, dtype)[2]
    order = np.random.default_rng(0).permutation(500)
    check(device, (16 * k[:, order]).astype(dtype), k, v)


@each_device
@each_head_dim
@pytest.mark.parametrize("step", [0, 1], ids=["last_visible", "first_hidden"])
@pytest.mark.parametrize(
    ("queries", "keys", "align"),
    [(400, 400, "bottom_right"), (300, 437, "bottom_right"), (300, 437, "top_left")],
)
def test_the_best_key_lies_beside_the_diagonal(device, head_dim, step, queries, keys, align):
    k, v = signs(keys, head_dim, "float16"), inputs(1, keys, head_dim)[2]
    diagonal = np.arange(queries) + (keys - queries if align == "bottom_right" else 0)
    check(device, 16 * k[:, (diagonal + step) % keys], k, v, causal=True, align=align)


@each_device
@each_head_dim
@each_masking
def test_every_visible_key_counts_once(device, head_dim, masking):
    # With equal weights and one-hot values, a channel counts the keys that it stands for.
    q, k, _ = inputs(300, 555, head_dim, heads=1)
    v = np.eye(head_dim, dtype=np.float16)[None, np.arange(555) % head_dim, None]
    check(device, np.zeros_like(q), k, v, **masking)


@each_device
@each_dtype
@each_head_dim
@pytest.mark.parametrize("queries", [1, 70])
def test_scores_that_rise_or_fall_from_tile_to_tile(device, dtype, head_dim, queries):
    # Neighbouring rows differ in slope, so that some rescale their sums while others do not.
    q, k, v = inputs(queries, 1100, head_dim, dtype, heads=1)
    q[..., -1] = np.resize([40, -40, 0, 3, 12, -1, 100], queries)[:, None]
    k[..., -1] = np.linspace(0, head_dim**0.5, 1100)[:, None]
    check(device, q, k, v)


@each_device
@each_dtype
@each_head_dim
def test_one_score_leaps_above_the_maximum_so_far(device, dtype, head_dim):
    # One query in 64 meets a key that leaps by its own amount: less than float16 holds as a
    # weight, more, more than float32 holds. Each head has that key in another tile.
    leaps = [6, 12, 14, 15, 16, 19, 21, 23, 60, 100]
    q, k, v = inputs(64 * len(leaps), 512, head_dim, dtype, heads=3)
    q[..., -1] = k[..., -1] = 0
    q[0, 37::64, :, -1] = np.array(leaps)[:, None]
    k[0, [130, 300, 511], [0, 1, 2], -1] = head_dim**0.5
    check(device, q, k, v)


@each_device
@each_head_dim
@each_masking
@pytest.mark.parametrize("scale", [0.0, 1e-42, 1e-3, 0.9, -0.11])
def test_scales(device, head_dim, masking, scale):
    # Under the bottom right mask the first rows see no key, and -inf times zero is NaN.
    check(device, *inputs(230, 200, head_dim, heads=1), scale=scale, **masking)
    check(device, *inputs(2, 70, head_dim), scale=scale, **masking)


@each_device
@each_dtype
@pytest.mark.parametrize(("scale", "wanted"), [(1e30, 3), (-1e30, 1)])
def test_a_huge_scale_picks_one_key(device, dtype, scale, wanted):
    q, k, v = (tokens(x, dtype=dtype) for x in ([1] * 20, [1, 3, 2], [1, 3, 2]))
    check_exactly(device, q, k, v, scale=scale, out=wanted)


@each_device
@each_head_dim
@pytest.mark.parametrize("length", [1, 256])
def test_huge_scores_leave_no_residue(device, head_dim, length):
    x = tokens([133120] * length, head_dim, "bfloat16")
    check_exactly(device, x, x, x, out=133120)


@each_device
@each_dtype
@each_head_dim
@pytest.mark.parametrize("query", [40, -40, -60000])
def test_equal_scores_beyond_float16(device, dtype, head_dim, query):
    # The negative ones lie far below the zero that a key past the end would score.
    for repeats in (1, 128):
        q, k, v = (tokens(x * repeats, head_dim, dtype) for x in ([query], [40, 40], [1, 3]))
        check_exactly(device, q, k, v, out=2)


@each_device
@each_head_dim
@pytest.mark.parametrize("value", [100, 65504])
@pytest.mark.parametrize("queries", [1, 65])
def test_sums_beyond_float16(device, head_dim, value, queries):
    q, k, v = (tokens(x, head_dim) for x in ([0] * queries, [1] * 4096, [value] * 4096))
    check_exactly(device, q, k, v, out=value)


@each_device
@each_head_dim
@full_and_causal
@pytest.mark.parametrize("queries", [3, 200])
def test_nan_reaches_only_the_rows_that_read_it(device, head_dim, causal, queries):
    q, k, v = inputs(queries, 200, head_dim, batch=2, heads=3)
    q[0, 1, 0, 5] = k[0, 0, 1, 5] = v[1, 0, 2, 5] = np.nan
    wanted = np.zeros(q.shape, bool)
    wanted[0, 1, 0] = wanted[0, :, 1] = wanted[1, :, 2, 5] = True
    for kernel, out, _ in run_each_kernel(device, *device.put(q, k, v), causal=causal):
        np.testing.assert_array_equal(np.isnan(device.get(out)), wanted, kernel)
