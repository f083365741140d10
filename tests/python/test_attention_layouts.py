"""Attention on views: permuted, padded, misaligned, broadcast, interleaved and far apart."""

import numpy as np
import pytest

import treadle
from attention_harness import (
    check,
    each_head_dim,
    inputs,
    offsets,
    output_layouts,
    serving_kernels,
)
from harness import assert_accurate, each_device, each_dtype, misaligned, padded
from treadle import reference


def stored_as(*order):
    """A layout that holds the axes in this order."""
    return lambda x: np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def window(x):
    """A view with NaN before and after it along every axis, as a slice of a cache has."""
    margins = (1,) * (x.ndim - 1) + (8,)
    whole = np.full(
        [size + 2 * m for size, m in zip(x.shape, margins, strict=True)], np.nan, x.dtype
    )
    view = whole[tuple(slice(m, -m) for m in margins)]
    view[...] = x
    return view


def every_other_channel(x):
    return np.stack([x, np.full_like(x, np.nan)], -1)[..., 0]


LAYOUTS = {
    "bhsd": stored_as(0, 2, 1, 3),
    "sbhd": stored_as(1, 0, 2, 3),
    "hbsd": stored_as(2, 0, 1, 3),
    "bhds": stored_as(0, 2, 3, 1),
    "window": window,
    "odd_rows": lambda x: padded(x, 3),
    "every_other_channel": every_other_channel,
    "misaligned_1": lambda x: misaligned(x, 1),
    "misaligned_2": lambda x: misaligned(x, 2),
    "misaligned_3": lambda x: misaligned(x, 3),
    "misaligned_8": lambda x: misaligned(x, 8),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
}


@each_device
@each_head_dim
@pytest.mark.parametrize("layout", ["bhsd", "sbhd", "window"])
def test_common_layouts(device, head_dim, layout):
    for queries in (1, 150):
        q, k, v = inputs(queries, 201, head_dim, batch=2, heads=4, kv_heads=2)
        out, lse = output_layouts(q, v)
        q, k, v, out = map(LAYOUTS[layout], (q, k, v, out))
        check(device, q, k, v, causal=True, layouts=(out, lse))


@each_device
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "queries"), [("float16", 70), ("bfloat16", 2), ("float32", 70)])
def test_one_array_in_another_layout(device, layout, dtype, queries):
    for index in range(4):
        q, k, v = inputs(queries, 90, 64, dtype, batch=2)
        arrays = [q, k, v, *output_layouts(q, v)]
        arrays[index] = LAYOUTS[layout](arrays[index])
        check(device, *arrays[:3], layouts=arrays[3:])


@each_device
@pytest.mark.parametrize("layout", [stored_as(0, 2, 1), stored_as(2, 1, 0), window, misaligned])
def test_strided_lse(device, layout):
    q, k, v = inputs(150, 90, batch=2, heads=3)
    out, lse = output_layouts(q, v)
    check(device, q, k, v, layouts=(out, layout(lse)))


@each_device
@each_head_dim
@pytest.mark.parametrize("layout", [stored_as(1, 0, 2), window], ids=["htd", "window"])
def test_packed_views(device, head_dim, layout):
    q, k, v = inputs(300, 300, head_dim, batch=None, heads=4, kv_heads=2)
    out, lse = output_layouts(q, v)
    options = {"cu_seqlens_q": offsets([130, 1, 169]), "layouts": (layout(out), window(lse))}
    check(device, *map(layout, (q, k, v)), causal=True, **options)


@each_device
@each_dtype
@each_head_dim
def test_slices_of_one_projection(device, dtype, head_dim):
    fused = inputs(150, 1, head_dim, dtype, batch=2, heads=4 + 2 + 2)[0]
    check(device, fused[:, :, :4], fused[:, :, 4:6], fused[:, :, 6:], causal=True)


@each_device
def test_one_array_as_all_three_inputs(device):
    x = inputs(150, 1)[0]
    check(device, x, x, x)


@each_device
@pytest.mark.parametrize("axis", range(4), ids=["batch", "tokens", "heads", "channels"])
def test_broadcast_inputs(device, axis):
    for index in range(3):
        arrays = inputs(70, 150, batch=2)
        arrays[index] = np.broadcast_to(arrays[index].take([0], axis), arrays[index].shape)
        check(device, *arrays)


@each_device
@pytest.mark.parametrize("queries", [1, 70])
def test_the_stride_of_an_axis_of_one_means_nothing(device, queries):
    def odd(x):
        strides = [6 if size == 1 else step for size, step in zip(x.shape, x.strides, strict=True)]
        return np.lib.stride_tricks.as_strided(x, strides=strides)

    check(device, *map(odd, inputs(queries, 70, heads=1)))


@pytest.mark.huge
@each_device
@pytest.mark.parametrize("axis", range(3), ids=["batch", "tokens", "heads"])
def test_offsets_beyond_32_bits(device, axis):
    arrays = device.put(*inputs(5, 5, batch=5, heads=5))
    expected = reference.attention(*arrays)
    strides = [5 * 5 * 64, 5 * 64, 64, 1]
    strides[axis] = 2**30
    count, apart = 2**32 + 2**16, 2**13
    if device.is_gpu:
        memory = device.torch.empty(count, dtype=device.torch.float16, device="cuda")
        views = [memory.as_strided((5, 5, 5, 64), strides, i * apart) for i in range(4)]
    else:
        memory, strides = np.empty(count, np.float16), [2 * stride for stride in strides]
        views = [np.ndarray((5, 5, 5, 64), "f2", memory, 2 * i * apart, strides) for i in range(4)]
    *far, out = views
    for view, array in zip(far, arrays, strict=True):
        view[...] = array
    for kernel in serving_kernels(*far, out=out):
        out[...] = np.nan
        assert_accurate(treadle.attention(*far, out=out, kernel=kernel), expected, kernel)
