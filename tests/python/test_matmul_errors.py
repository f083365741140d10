"""What `matmul` and `linear` refuse, and in which words."""

import numpy as np
import pytest

import treadle
from calls import INTEGER, assert_refused
from harness import (
    assert_equal,
    assert_untouched,
    each_device,
    ones,
)

HALF = ones(2, 4, dtype="float16")

# What replaces a valid call's arguments, and the message.
MATMUL_ERRORS = [
    ({"a": ones(4)}, ValueError, "a has shape [4], but must be [..., M, K]"),
    ({"b": ones(4)}, ValueError, "b has shape [4], but must be [..., K, N]"),
    ({"b": ones(5, 3)}, ValueError, "b has 5 rows, but a has 4 columns"),
    (
        {"a": ones(4, 2, 4), "b": ones(6, 4, 3)},
        ValueError,
        "on batch axis -3, a has size 4 and b has size 6, but one must divide the other",
    ),
    ({"a": ones(2, 2, 4)}, ValueError, "out has shape [2, 3], but must have [2, 2, 3]"),
    ({"bias": ones(2)}, ValueError, "bias has shape [2], but must have [3]"),
    ({"bias": ones(1, 3)}, ValueError, "bias has shape [1, 3], but must have [3]"),
    ({"a": ones(2, 4, dtype="int32")}, TypeError, f"a {INTEGER}"),
    ({"b": ones(4, 3, dtype="int32")}, TypeError, f"b {INTEGER}"),
    ({"bias": ones(3, dtype="int32")}, TypeError, f"bias {INTEGER}"),
    (
        {"a": HALF, "b": ones(4, 3, dtype="bfloat16")},
        TypeError,
        "b is bfloat16, but must be float16 as a is, or float32",
    ),
]

LINEAR_ERRORS = [
    ({"x": ones()}, ValueError, "x has shape [], but must be [..., K]"),
    ({"weight": ones(1, 3, 4)}, ValueError, "weight has shape [1, 3, 4], but must be [N, K]"),
    ({"weight": ones(3, 5)}, ValueError, "weight has 5 input features, but x has 4"),
    ({"x": ones(4)}, ValueError, "out has shape [2, 3], but must have [3]"),
    ({"bias": ones(4)}, ValueError, "bias has shape [4], but must have [3]"),
    (
        {"x": HALF, "weight": ones(3, 4, dtype="bfloat16")},
        TypeError,
        "weight is bfloat16, but must be float16 as x is, or float32",
    ),
]


@each_device
@pytest.mark.parametrize(
    ("operation", "changes", "kind", "message"),
    [("matmul", *row) for row in MATMUL_ERRORS] + [("linear", *row) for row in LINEAR_ERRORS],
)
def test_bad_inputs(device, operation, changes, kind, message):
    valid = {
        "matmul": {"a": ones(2, 4), "b": ones(4, 3), "bias": None},
        "linear": {"x": ones(2, 4), "weight": ones(3, 4), "bias": None},
    }
    left, right, bias = device.put(*(valid[operation] | changes).values())
    out = device.output((2, 3), "float32")
    assert_refused(kind, message, getattr(treadle, operation), left, right, bias=bias, out=out)
    assert_untouched(out)


@each_device
@pytest.mark.parametrize(
    ("dtypes", "allowed"),
    [
        (("float32", "float32"), "float32 as a is"),
        (("float16", "float16"), "float16 as a is, or float32"),
        (("float32", "float16"), "float16 as b is, or float32"),
    ],
)
def test_bad_output_dtype(device, dtypes, allowed):
    a, b = device.put(*(ones(2, 2, dtype=dtype) for dtype in dtypes))
    out = device.output((2, 2), "bfloat16")
    assert_refused(
        TypeError, f"out is bfloat16, but must be {allowed}", treadle.matmul, a, b, out=out
    )
    assert_untouched(out)


@each_device
def test_overlapping_outputs(device):
    a, b, other = device.put(ones(4, 4), ones(4, 4), ones(4, 4))
    assert_refused(ValueError, "out overlaps a", treadle.matmul, a, b, out=a)
    assert_refused(ValueError, "out overlaps weight", treadle.linear, a, b, out=b)
    assert_refused(ValueError, "out overlaps bias", treadle.linear, a, b, other[3], out=other)
    folded = device.put(np.lib.stride_tricks.as_strided(ones(16), (4, 4), (8, 4)))
    message = "out overlaps itself: its shape is [4, 4] and its strides are [2, 1]"
    assert_refused(ValueError, message, treadle.matmul, a, b, out=folded)
    for array in (a, b, other, folded):
        assert_equal(array, 1)


@each_device
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1e39}, "alpha is 1e+39, but must be within float32's range"),
        ({"beta": np.inf}, "beta is inf, but must be within float32's range"),
        (
            {"activation": "swiglu_oai"},
            "activation is swiglu_oai, which needs a value beside its gate: use gated_linear",
        ),
    ],
)
def test_bad_options(device, options, message):
    a, out = device.put(ones(2, 2)), device.output((2, 2), "float32")
    assert_refused(ValueError, message, treadle.matmul, a, a, out=out, **options)
    assert_untouched(out)
