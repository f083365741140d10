"""Ways to lay an array out in memory, beyond the harness's `padded` and `misaligned`."""

import math
import os

import numpy as np
import pytest
from hypothesis import strategies as st

from harness import misaligned, padded


def transposed(array):
    """A copy whose matrices are stored column by column."""
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def spread(array):
    """A copy with NaN between its elements, so that no axis is dense."""
    return padded(array[..., None], 1)[..., 0]


@st.composite
def stored(draw, array, may_reverse, may_broadcast=True):
    """`array` with its axes stored in any order, and perhaps gaps, an offset or a zero stride."""
    if draw(st.booleans()):
        return array  # or kernels that need every tensor dense would seldom get a call
    order = draw(st.just(range(array.ndim)) | st.permutations(range(array.ndim)))
    store = draw(st.sampled_from([np.ascontiguousarray, padded, misaligned, spread]))
    view = store(array.transpose(order)).transpose(np.argsort(order))
    axis = draw(st.integers(0, 4 * array.ndim))
    if axis < array.ndim and view.size:
        if may_reverse and draw(st.booleans()):
            return np.flip(view, axis)
        if may_broadcast:
            return np.broadcast_to(view[(slice(None),) * axis + (slice(1),)], view.shape)
    return view


def vast(device, shape, *, is_filled=False):
    """Gigabytes of unwritten float16, for a `huge` test. Skips it if they cannot be had.

    On the CPU only the pages that are touched exist, so say whether the test will touch them all.
    """
    size = 2 * math.prod(shape)
    shortage = f"needs {size / 2**30:.0f} GiB"
    if device.is_gpu:
        try:
            return device.torch.empty(shape, dtype=device.dtype("float16"), device=device.name)
        except device.torch.OutOfMemoryError:
            pytest.skip(shortage)
    if is_filled and os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 1.5 * size:
        pytest.skip(shortage)
    try:
        return np.empty(shape, np.float16)
    except MemoryError:
        pytest.skip(shortage)
