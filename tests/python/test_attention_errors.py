"""A bad attention call names its cause, and writes nothing."""

import numpy as np
import pytest

import treadle
from attention_harness import inputs, offsets, put_call, serving_kernels
from harness import assert_equal, assert_untouched, each_device, on_gpu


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
BAD_OPTIONS = [
    ({"window": (-1, 0)}, ValueError, "window has a side of -1"),
    ({"window": 4}, ValueError, "window must be a pair"),
    ({"window": (1.5, 0)}, TypeError, "window"),
    ({"q_offset": -1}, ValueError, "q_offset is -1"),
    ({"k_offset": 2**30}, ValueError, "k_offset is 1073741824"),
    ({"softcap": -1.0}, ValueError, "softcap is -1"),
    ({"softcap": float("inf")}, ValueError, "softcap is inf"),
    ({"alibi_slopes": zeros(2)}, ValueError, r"alibi_slopes has shape \[2\], .* to \[2, 4\]"),
    ({"alibi_slopes": zeros(4, dtype="int32")}, TypeError, "alibi_slopes is int32"),
    ({"sinks": zeros(1, 2, 4)}, ValueError, "sinks has shape"),
    ({"bias": zeros(7, 5)}, ValueError, r"bias has shape \[7, 5\], .* to \[2, 4, 5, 7\]"),
    ({"bias": zeros(2, 5, 7)}, ValueError, "bias has shape"),
    ({"bias": zeros(7, dtype="bool")}, TypeError, "bias is bool"),
    ({"mask": zeros(7)}, TypeError, "mask is float16, but must be bool or uint8"),
    ({"mask": zeros(1, 2, 4, 5, 7, dtype="bool")}, ValueError, "mask has shape"),
    (
        {"block_mask": zeros(2, 2, dtype="bool"), "block_size": (2, 4)},
        ValueError,
        r"block_mask has shape \[2, 2\], .* to \[2, 4, 3, 2\]",
    ),
    ({"block_mask": zeros(1, dtype="int32")}, TypeError, "block_mask is int32"),
    ({"block_size": (0, 4)}, ValueError, r"block_size is \[0, 4\]"),
    ({"dropout": 1.0}, ValueError, "dropout is 1"),
    ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
    ({"seed": 0.5}, TypeError, "seed must be an integer"),
    ({"seed": zeros(1, dtype="int32")}, TypeError, "seed is int32, but must be int64"),
    ({"seed": zeros(2, dtype="int64")}, ValueError, "seed has shape"),
    ({"q_lengths": zeros(3, dtype="int32")}, ValueError, "q_lengths has shape"),
    ({"kv_lengths": zeros(2, dtype="int64")}, TypeError, "kv_lengths is int64, but must be int32"),
    ({"kv_starts": zeros(2, 1, dtype="int32")}, ValueError, "kv_starts has shape"),
    ({"out_dtype": "int8"}, ValueError, "out_dtype is 'int8'"),
    ({"out_dtype": "float32"}, TypeError, "out is float16, but must be float32"),
]
BAD_PACKED = [
    ({"bias": zeros(3, 1, 5, 7)}, ValueError, r"bias has shape .* to \[2, 4\]"),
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
        for good, cases in [(DENSE, BAD_DENSE + BAD_OPTIONS), (PACKED, BAD_PACKED)]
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


@on_gpu
@pytest.mark.parametrize("name", ["k", "v", "mask", "kv_lengths", "out"])
def test_an_array_on_another_device(device, name):
    arrays = DENSE | {"mask": zeros(7, dtype="bool"), "kv_lengths": zeros(2, dtype="int32")}
    _, arguments = put_call(device, (), arrays | {"out": DENSE["q"]})
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ValueError, match=f"^attention: {name} is on cpu, but .* runs on cuda"):
        treadle.attention(**arguments)


@each_device
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_not_be_an_input(device, name):
    originals = dict(zip("qkv", inputs(5, 5), strict=True))
    _, arrays = put_call(device, (), originals)
    with pytest.raises(ValueError, match=f"^attention: out .*overlaps {name}"):
        treadle.attention(**arrays, out=arrays[name])
    assert_equal(arrays[name], originals[name])


@each_device
def test_out_may_not_overlap_an_option(device):
    out = device.output((2, 5, 4, 64), "float16")
    with pytest.raises(ValueError, match=r"^attention: out overlaps bias"):
        treadle.attention(*device.put(*DENSE.values()), bias=out[0, 0, 0, :7], out=out)
    assert_untouched(out)


@each_device
@pytest.mark.parametrize(
    ("good", "name", "value"),
    [
        pytest.param(good, name, value, id=f"{name}-{value.ravel()[-1]}")
        for good, name, value in [
            *(
                (DENSE, name, np.array([1, bad], np.int32))
                for name in ("q_lengths", "kv_lengths", "kv_starts")
                for bad in (-1, 8, 2**31 - 1)
            ),
            (PACKED, "kv_lengths", np.array([3, 3], np.int32)),
            (PACKED, "bias", zeros(2, 3)),
            (PACKED, "mask", zeros(3, 2, dtype="bool")),
            (PACKED | {"block_size": (1, 1)}, "block_mask", zeros(2, dtype="bool")),
        ]
    ],
)
def test_values_that_do_not_fit_a_sequence_are_reported(device, good, name, value):
    _, arguments = put_call(device, (), good | {name: value})
    for kernel in serving_kernels(**arguments):
        out = device.output(good["q"].shape, "float16")
        with pytest.raises(ValueError, match=name):
            treadle.attention(**arguments, out=out, kernel=kernel)
            treadle.check()
        if not device.is_gpu:
            assert_untouched(out)
    treadle.check()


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
