"""`attention_probs` against float64 and against `attention`, for every kernel."""

import inspect

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from attention_harness import around, inputs, offsets, put_call, tokens
from attention_options import OPTIONS, Sizes, hide_with_nan, random_options
from calls import assert_refused
from harness import DTYPES, assert_accurate, assert_equal, each_device, each_kernel, sample
from layouts import stored
from treadle import reference

each_probs_kernel = each_kernel("attention_probs")


def check(device, kernel, q, k, *, out=None, **options):
    """Holds one call on NumPy arrays to the reference. `out` is a layout."""
    if out is None:
        out = np.empty(Sizes.of(q, k).scores, options.get("out_dtype", q.dtype))
    out = device.output_like(out)
    (q, k), options = put_call(device, (q, k), options)
    treadle.attention_probs(q, k, out=out, kernel=kernel, **options)
    expected = reference.attention_probs(q, k, sizes=out.shape[2:], **options)
    assert_accurate(out, expected, f"q {tuple(q.shape)}, k {tuple(k.shape)}, {list(options)}:")


def test_it_has_attentions_options():
    theirs = dict(inspect.signature(treadle.attention).parameters)
    del theirs["v"], theirs["return_lse"]
    theirs["k"] = theirs["k"].replace(annotation=theirs["q"].annotation)  # it takes no QuantizedKV
    assert dict(inspect.signature(treadle.attention_probs).parameters) == theirs


@each_probs_kernel
def test_sizes_around_the_tiles(device, kernel):
    for queries, keys, head_dim in zip(
        around(8, 16), around(32, 64), [1, 31, 32, 33, 128, 512], strict=True
    ):
        q, k, _ = inputs(queries, keys, head_dim, batch=2, kv_heads=1, distribution="peaked")
        check(device, kernel, q, k)
        check(device, kernel, q, k, window=(20, 0))
    for queries, keys in [(0, 3), (3, 0)]:
        check(device, kernel, *inputs(queries, keys)[:2])


@each_probs_kernel
def test_each_option(device, kernel):
    for name in OPTIONS:
        arrays = inputs(19, 150, 24, batch=3, heads=4, kv_heads=2)
        options = random_options([name], Sizes.of(*arrays[:2]), 1)
        hide_with_nan(*arrays, **options)
        check(device, kernel, *arrays[:2], **options)


@each_probs_kernel
@settings(max_examples=40, suppress_health_check=[HealthCheck.differing_executors])
@given(data=st.data())
def test_any_options_and_layouts(device, kernel, data):
    lengths = st.lists(st.sampled_from([0, 1, 9, 40, 70]), min_size=3, max_size=3).filter(any)
    queries, keys = (np.array(data.draw(lengths)) for _ in range(2))
    dtype = data.draw(st.sampled_from(list(DTYPES)))
    if data.draw(st.booleans()):
        arrays = inputs(queries.sum() + 3, keys.sum(), 20, dtype, batch=None, kv_heads=1)
        sizes = Sizes(2, queries, keys)
        options = {"cu_seqlens_q": offsets(queries, first=2), "cu_seqlens_k": offsets(keys)}
        shape = np.add(sizes.scores, (0, 0, data.draw(st.integers(0, 9)), 1))
    else:
        arrays = inputs(queries.max(), keys.max(), 20, dtype, batch=3)
        sizes, options = Sizes.of(*arrays[:2]), {}
        shape = sizes.scores
    names = data.draw(st.lists(st.sampled_from(list(OPTIONS)), unique=True))
    options |= random_options(names, sizes, data.draw(st.integers(0, 999)))
    hide_with_nan(*arrays, **options)
    q, k = (data.draw(stored(x, False, False)) for x in arrays[:2])
    out = data.draw(stored(np.zeros(shape, options.get("out_dtype", dtype)), False, False))
    check(device, kernel, q, k, out=out, **options)


@each_device
def test_the_weights_are_those_that_attention_applies(device):
    arrays = inputs(33, 70, 32, "float32", batch=2)
    options = {"dropout": 0.3, "seed": 5, "causal": True, "sinks": sample(2), "q_offset": 7}
    (q, k, v), options = put_call(device, arrays, options)
    weights = device.get(treadle.attention_probs(q, k, **options))
    out = device.get(treadle.attention(q, k, v, **options))
    np.testing.assert_allclose(np.einsum("bhij,bjhd->bihd", weights, arrays[2]), out, atol=1e-5)


@each_probs_kernel
def test_empty_rows_and_huge_scores(device, kernel):
    q, k = device.put(
        tokens([133120] * 3, dtype="bfloat16"), tokens([133120] * 2, dtype="bfloat16")
    )
    for scale in (None, 1e35, -1e35, 0):
        weights = treadle.attention_probs(q, k, causal=True, scale=scale, kernel=kernel)
        assert_equal(weights, [[0, 0], [1, 0], [0.5, 0.5]])


@each_device
def test_an_out_that_is_too_short_for_a_sequence_is_reported(device):
    q, k, _, cu = device.put(*inputs(9, 9, batch=None), offsets([2, 7]))
    for sizes in [(6, 7), (7, 6)]:
        with pytest.raises(treadle.InvalidValueError, match="too short for"):
            treadle.attention_probs(q, k, cu_seqlens_q=cu, out=device.output((2, 2, *sizes), "e"))
            treadle.check()


def test_bad_arguments_are_named():
    q, k, _ = inputs(4, 4, 4, heads=4)
    needs_out = "out is required for a packed batch, as [batch, heads, most queries, most keys]"
    cases = [
        (ValueError, needs_out, {"q": q[0], "k": k[0], "cu_seqlens_q": offsets([4])}),
        (ValueError, "k has 3 heads, which does not divide q's 4", {"k": k[:, :, :3]}),
        (ValueError, "out has shape [4, 4, 4], but must have [1, 4, 4, 4]", {"out": q[0].copy()}),
        (ValueError, "out overlaps k", {"out": k}),
        (
            TypeError,
            "out is float16, but must be float32",
            {"out": q.copy(), "out_dtype": "float32"},
        ),
        (NotImplementedError, "num_splits is not supported", {"num_splits": 2}),
    ]
    for kind, message, changes in cases:
        assert_refused(kind, message, treadle.attention_probs, **{"q": q, "k": k, **changes})
