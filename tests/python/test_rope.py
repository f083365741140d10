"""`rope` against float64, for every kernel."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import assert_follows_the_current_stream, assert_refused, was_served
from harness import (
    DTYPES,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    each_dtype,
    each_kernel,
    on_gpu,
    sample,
)
from layouts import stored, vast
from treadle import reference

each_rope_kernel = each_kernel("rope")
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tables(rows, pairs, dtype="float32"):
    angles = np.arange(rows)[:, None] * 100.0 ** -(np.arange(pairs) / max(pairs, 1))
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def draw_positions(shape, rows):
    return np.random.default_rng(0).integers(rows, size=shape, dtype=np.int32)


def check(device, kernel, x, cos, sin, positions=None, *, out=None, **options):
    """Holds one call to the reference. `out` is a layout. False if the kernel declines."""
    out = device.output(x.shape, x.dtype) if out is None else device.output_like(out)
    x, cos, sin, options["positions"] = device.put(x, cos, sin, positions)
    if not was_served(treadle.rope, x, cos, sin, out=out, kernel=kernel, **options):
        assert kernel == "cuda_dense"
        return False
    assert_accurate(out, reference.rope(x, cos, sin, **options), f"{tuple(x.shape)}:")
    return True


@each_device
def test_which_channels_pair_and_which_way_they_turn(device):
    x = np.float32([[[1, 2, 3, 4, 5]]] * 2)
    x, cos, sin = device.put(x, np.float32([[1, 1], [0, -1]]), np.float32([[0, 0], [1, 0]]))
    for interleaved, turned in [(False, [-3, -2, 1, -4, 5]), (True, [-2, 1, -3, -4, 5])]:
        wanted = [[[1, 2, 3, 4, 5]], [turned]]
        assert_equal(treadle.rope(x, cos, sin, interleaved=interleaved), wanted)
        assert_equal(reference.rope(x, cos, sin, interleaved=interleaved).exact, wanted)


@each_rope_kernel
@each_dtype
@each_pairing
def test_head_sizes_and_table_dtypes(device, kernel, dtype, interleaved):
    for head_dim, pairs in [(64, 32), (80, 16), (528, 264), (2, 1), (59, 17), (5, 0)]:
        x = sample((2, 5, 3, head_dim), dtype, "outliers")
        for table_dtype in DTYPES if head_dim == 64 else ["float32"]:
            served = check(
                device, kernel, x, *tables(7, pairs, table_dtype), interleaved=interleaved
            )
            assert served or head_dim % 8


@each_rope_kernel
def test_positions_broadcast(device, kernel):
    x = sample((3, 5, 2, 32), "float16")
    for shape in [(3, 5), (5,), (1, 5), (3, 1), ()]:
        assert check(device, kernel, x, *tables(40, 16), draw_positions(shape, 40))
    assert check(device, kernel, x[0], *tables(40, 16), draw_positions(10, 40)[::2])


@each_rope_kernel
@each_pairing
def test_in_place_inside_fused_projections(device, kernel, interleaved):
    fused = sample((2, 700, 3, 2, 48), "bfloat16")
    qkv, cos, sin = device.put(fused, *tables(700, 16))
    k = qkv[:, :, 1]
    expected = reference.rope(k, cos, sin, interleaved=interleaved)
    assert treadle.rope(k, cos, sin, interleaved=interleaved, out=k, kernel=kernel) is k
    assert_accurate(k, expected)
    assert_equal(qkv[:, :, ::2], fused[:, :, ::2])


@each_rope_kernel
@settings(max_examples=30, suppress_health_check=[HealthCheck.differing_executors])
@given(data=st.data())
def test_any_layout(device, kernel, data):
    shape = data.draw(st.lists(st.integers(0, 4), min_size=2, max_size=3))
    pairs = data.draw(st.sampled_from([1, 3, 8, 16]))
    shape = (*shape, 2 * pairs + data.draw(st.sampled_from([0, 1, 8])))
    dtype, table_dtype = (data.draw(st.sampled_from(list(DTYPES))) for _ in range(2))
    arrays = sample(shape, dtype), *tables(6, pairs, table_dtype)
    arrays = [data.draw(stored(array, not device.is_gpu)) for array in arrays]
    out = data.draw(stored(np.zeros(shape, dtype), not device.is_gpu, may_broadcast=False))
    positions = draw_positions(shape[:-2], 6) if data.draw(st.booleans()) else None
    check(device, kernel, *arrays, positions, out=out, interleaved=data.draw(st.booleans()))


@each_rope_kernel
@pytest.mark.huge
def test_offsets_beyond_32_bits(device, kernel):
    x = vast(device, (3, 1, 1 << 30))[..., :16]
    x[...] = 1
    cos, sin = device.put(np.zeros((3, 8), np.float32), np.ones((3, 8), np.float32))
    assert_equal(treadle.rope(x, cos, sin, out=x, kernel=kernel), [-1] * 8 + [1] * 8)


@on_gpu
def test_streams_and_graphs(device):
    x, cos, sin = device.put(sample((4, 2, 24)), np.ones((4, 8), "f"), np.zeros((4, 8), "f"))
    out = device.output(x.shape, "float32")
    assert_follows_the_current_stream(device, lambda: treadle.rope(x, cos, sin, out=out), x, out, 1)


@each_rope_kernel
@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1])
def test_a_position_outside_the_table_is_reported(device, kernel, bad):
    x, cos, sin, positions = device.put(sample((2, 1, 16)), *tables(4, 8), np.int32([3, bad]))
    out = device.output(x.shape, "float32")
    message = "positions outside the rows" if device.is_gpu else f"holds {bad}, but cos has 4 rows"
    with pytest.raises(treadle.InvalidValueError, match=message):
        treadle.rope(x, cos, sin, positions=positions, out=out, kernel=kernel)
        treadle.check()
    assert_untouched(out[1])
    treadle.check()


def test_bad_arguments_are_named():
    x, (cos, sin) = sample((2, 3, 1, 8)), tables(3, 4)
    ranks = "[batch, tokens, heads, head size] or [tokens, heads, head size]"
    cases = [
        (ValueError, f"x has shape [1, 8], but must be {ranks}", {"x": x[0, 0]}),
        (ValueError, "cos has shape [4], but must be [positions, pairs]", {"cos": cos[0]}),
        (ValueError, "sin has shape [2, 4], but must have [3, 4]", {"sin": sin[:2]}),
        (TypeError, "sin is float16, but must be float32 as cos is", {"sin": sin.astype("e")}),
        (ValueError, "x has 3 tokens, but cos has only 2 rows", {"cos": cos[:2], "sin": sin[:2]}),
        (
            ValueError,
            "cos has 4 columns, one for each pair of channels, but x has head size 7",
            {"x": x[..., :7]},
        ),
        (TypeError, "positions is float32, but must be int32", {"positions": cos[0]}),
        (
            ValueError,
            "positions has shape [2], which does not broadcast to x's tokens [2, 3]",
            {"positions": np.int32([0, 1])},
        ),
        (ValueError, "out overlaps x", {"out": x[::-1]}),
    ]
    for kind, message, changes in cases:
        assert_refused(kind, message, treadle.rope, **{"x": x, "cos": cos, "sin": sin, **changes})
