"""`merge_attention_backward` against float64, for every kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from calls import assert_refused
from gradient_checks import check_gradients, few_examples, takes_any_call
from harness import DTYPES, assert_equal, each_dtype, each_kernel, sample
from layouts import stored

each_merge_kernel = each_kernel("merge_attention_backward")


def operands(count, shape, dtype="float32"):
    """d_out, outs, lses and d_lse."""
    rows = (*shape[:-3], shape[-2], shape[-3])
    outs = [sample(shape, dtype, seed=seed) for seed in range(count + 1)]
    lses = [sample(rows, "float32", "peaked", seed=100 + seed) for seed in range(count + 1)]
    return outs[0], outs[1:], lses[1:], lses[0]


def check(device, kernel, d_out, outs, lses, d_lse=None, layouts=None):
    """The gradients, or None if the kernel declines."""
    into = tuple([device.output_like(x) for x in arrays] for arrays in layouts or (outs, lses))
    arguments = device.put(d_out), *([device.put(x) for x in arrays] for arrays in (outs, lses))
    name, d_lse = "merge_attention_backward", device.put(d_lse)
    return into if check_gradients(name, arguments, into, kernel, d_lse=d_lse) else None


@each_merge_kernel
@each_dtype
def test_counts_and_head_sizes(device, kernel, dtype):
    for count, size in [(1, 8), (2, 128), (3, 59), (6, 1), (7, 80), (2, 1032), (32, 24)]:
        served = check(device, kernel, *operands(count, (2, 7, 3, size), dtype))
        assert bool(served) == (size % 8 == 0 or takes_any_call(kernel))


@each_merge_kernel
def test_packed_parts_of_mixed_dtypes_without_d_lse(device, kernel):
    d_out, outs, lses, _ = operands(3, (70, 3, 64))
    outs = [out.astype(dtype) for out, dtype in zip(outs, DTYPES, strict=True)]
    assert check(device, kernel, d_out, outs, lses)


@each_merge_kernel
def test_empty_rows_get_zeros_and_huge_sums_do_not_overflow(device, kernel):
    d_out, outs, lses, d_lse = operands(3, (4, 1, 16))
    for part, row in [(0, 0), (1, 0), (2, 0), (1, 1)]:
        outs[part][row], lses[part][0, row] = np.nan, -np.inf
    d_out[0], d_lse[0, 0] = np.nan, np.inf
    lses[0][0, 2] = lses[1][0, 2] = 1e30
    d_outs, d_lses = check(device, kernel, d_out, outs, lses, d_lse)
    assert all(np.isfinite(device.get(x)).all() for x in (*d_outs, *d_lses))
    assert_equal(d_outs[1][:2], 0)
    assert_equal(d_lses[1][0, :2], 0)
    assert_equal(d_outs[0][2], d_out[2] / 2)


@each_merge_kernel
@few_examples
@given(data=st.data())
def test_any_layout(device, kernel, data):
    sizes = data.draw(st.lists(st.sampled_from([0, 1, 2, 5]), min_size=2, max_size=3))
    shape = (*sizes, data.draw(st.sampled_from([1, 3, 16])))
    d_out, outs, lses, d_lse = operands(2, shape, data.draw(st.sampled_from(list(DTYPES))))

    def laid_out(arrays, may_broadcast=True):
        return [data.draw(stored(x, not device.is_gpu, may_broadcast)) for x in arrays]

    layouts = laid_out(outs, False), laid_out(lses, False)
    d_out, d_lse = laid_out([d_out, d_lse])
    served = check(device, kernel, d_out, laid_out(outs), laid_out(lses), d_lse, layouts)
    assert served or not takes_any_call(kernel)


def test_new_results_are_like_their_parts():
    d_out, outs, lses, _ = operands(32, (2, 1, 8), "float16")
    d_outs, d_lses = treadle.merge_attention_backward(d_out, outs, lses)
    for gradient, part in zip(d_outs + d_lses, outs + lses, strict=True):
        assert (gradient.shape, gradient.dtype) == (part.shape, part.dtype)
    plan = treadle.explain("merge_attention_backward", d_out, outs, lses)
    assert plan.kernel == treadle.kernels("merge_attention_backward", "cpu")[0]


def test_bad_arguments_are_named():
    d_out, outs, lses, _ = operands(2, (2, 1, 8))
    backward, spare = treadle.merge_attention_backward, np.empty_like(d_out)
    for into, message in [
        (([outs[1], None], None), "d_outs[0] overlaps outs[1]"),
        (([spare, spare], None), "d_outs[1] overlaps d_outs[0]"),
        ((None, [None, lses[0]]), "d_lses[1] overlaps lses[0]"),
        (([spare], None), "into[0] must be a tuple of 2 arrays or None"),
    ]:
        assert_refused(ValueError, message, backward, d_out, outs, lses, into=into)
    with pytest.raises(ValueError, match=r"d_out has shape \[1, 1, 8\]"):
        backward(d_out[:1], outs, lses)
