"""A bad attention call names its cause, and writes nothing."""

import numpy as np
import pytest

import treadle
from attention_harness import inputs, offsets, put_call
from harness import assert_equal, assert_untouched, each_device


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


DENSE = {"q": zeros(2, 5, 4, 64), "k": zeros(2, 7, 2, 64), "v": zeros(2, 7, 2, 64)}
PACKED = {name: x[0] for name, x in DENSE.items()} | {"cu_seqlens_q": offsets([2, 3])}

# What differs from a good call, the error, and what its message says.
BAD_DENSE = [
    ({"k": zeros(2, 7, 3, 64)}, ValueError, "k has 3 heads, which does not divide q's 4"),
    ({"k": zeros(2, 7, 0, 64)}, ValueError, "k has 0 heads"),
    ({"k": zeros(3, 7, 2, 64)}, ValueError, "k has a batch of 3, but q has 2"),
    ({"k": zeros(2, 7, 2, 32)}, ValueError, "k has head size 32, but q has 64"),
    ({"v": zeros(2, 6, 2, 64)}, ValueError, "v has shape .* must match k's"),
    ({"v": zeros(2, 7, 4, 64)}, ValueError, "v has shape .* must match k's"),
    ({"q": zeros(5, 4, 64)}, ValueError, "q has shape .* without cu_seqlens_q"),
    ({"q": zeros(2, 5, 4, 513), "k": zeros(2, 7, 2, 513)}, ValueError, "q has head size 513"),
    ({"q": zeros(2, 5, 4, 0), "k": zeros(2, 7, 2, 0)}, ValueError, "q has head size 0"),
    ({"q": zeros(2, 6, 4, 64)}, ValueError, "out has shape"),
    ({"v": zeros(2, 7, 2, 64, dtype="float32")}, TypeError, "v .*float32.*float16"),
    ({"q": zeros(2, 5, 4, 64, dtype="float64")}, TypeError, "q .*float64"),
    ({"q": zeros(2, 5, 4, 64, dtype="int32")}, TypeError, "q .*int32"),
    ({"scale": float("inf")}, ValueError, "scale"),
    ({"scale": 1e39}, ValueError, "scale"),
    ({"scale": "1"}, TypeError, "scale"),
    ({"align": "left"}, ValueError, "align"),
    ({"cu_seqlens_k": offsets([7])}, ValueError, "cu_seqlens_k is given without cu_seqlens_q"),
    ({"kernel": "fastest"}, ValueError, "no kernel named 'fastest'"),
]
BAD_PACKED = [
    ({"q": DENSE["q"]}, ValueError, "q has shape .* with cu_seqlens_q"),
    ({"cu_seqlens_q": np.array([0, 5], np.int64)}, TypeError, "cu_seqlens_q .*int64.*int32"),
    ({"cu_seqlens_q": zeros(0, dtype="int32")}, ValueError, "cu_seqlens_q has shape"),
    ({"cu_seqlens_q": zeros(1, 3, dtype="int32")}, ValueError, "cu_seqlens_q has shape"),
    ({"cu_seqlens_k": offsets([7])}, ValueError, "cu_seqlens_k has shape"),
]


@each_device
@pytest.mark.parametrize(
    ("good", "changes", "error", "message"),
    [
        pytest.param(good, *case, id=case[2])
        for good, cases in [(DENSE, BAD_DENSE), (PACKED, BAD_PACKED)]
        for case in cases
    ],
)
def test_bad_arguments(device, good, changes, error, message):
    out = device.output(good["q"].shape, "float16")
    _, arguments = put_call(device, (), good | changes)
    with pytest.raises(error, match=f"^attention: .*{message}") as caught:
        treadle.attention(**arguments, out=out)
    assert isinstance(caught.value, treadle.Error)
    assert_untouched(out)


@each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [((2, 5, 4), "float32", ValueError), ((2, 4, 5), "float16", TypeError)],
)
def test_bad_lse(device, shape, dtype, error):
    out, lse = device.output((2, 5, 4, 64), "float16"), device.output(shape, dtype)
    with pytest.raises(error, match=r"^attention: lse "):
        treadle.attention(*device.put(*DENSE.values()), return_lse=True, out=(out, lse))
    assert_untouched(out)
    assert_untouched(lse)


@each_device
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_not_be_an_input(device, name):
    originals = dict(zip("qkv", inputs(5, 5), strict=True))
    _, arrays = put_call(device, (), originals)
    with pytest.raises(ValueError, match=f"^attention: out .*overlaps {name}"):
        treadle.attention(**arrays, out=arrays[name])
    assert_equal(arrays[name], originals[name])


@each_device
def test_a_kernel_that_does_not_serve_the_call_says_why(device):
    arrays = device.put(*inputs(5, 5, 24, "float32"))
    refusals = treadle.explain("attention", *arrays).refusals
    refusals = {kernel: reason for kernel, reason in refusals.items() if reason}
    if not refusals:
        pytest.skip("every kernel of this build serves it")
    for kernel, reason in refusals.items():
        out = device.output((1, 5, 2, 24), "float32")
        with pytest.raises(NotImplementedError) as caught:
            treadle.attention(*arrays, out=out, kernel=kernel)
        assert f"{kernel} {reason}" in str(caught.value)
        assert_untouched(out)


@pytest.mark.parametrize(
    "option",
    [
        {"window": (1, 0)},
        {"softcap": 30.0},
        {"dropout": 0.1},
        {"q_offset": 1},
        {"num_splits": 2},
        {"out_dtype": "float32"},
        {"batch_invariant": True},
        *({name: zeros(1)} for name in ("alibi_slopes", "sinks", "bias", "mask", "block_mask")),
        *({name: offsets([1])} for name in ("q_lengths", "kv_lengths", "kv_starts", "page_table")),
    ],
    ids=lambda option: next(iter(option)),
)
def test_missing_options_are_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=f"^attention: {next(iter(option))} "):
        treadle.attention(**DENSE, **option)
