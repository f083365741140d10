"""What `hadamard` and `hadamard_pair` refuse, and in which words."""

import math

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

NO_MATRIX = "but without a base it must be a power of two times 1, 12, 20 or 28"
SQUARE = "but must be a square matrix of order 1 to 172"

# What replaces a valid call's arguments, and the message.
ERRORS = [
    ({"x": ones()}, ValueError, "x has shape [], but must have an axis to transform"),
    ({"x": ones(2, 24, dtype="int32")}, TypeError, f"x {INTEGER}"),
    ({"x": ones(3, 24)}, ValueError, "out has shape [2, 24], but must have [3, 24]"),
    ({"x": ones(2, 24, dtype="float16")}, TypeError, "out is float32, but must be float16 as x is"),
    ({"pre": ones(8)}, ValueError, "pre has shape [8], but must have [24]"),
    ({"post": ones(1, 24)}, ValueError, "post has shape [1, 24], but must have [24]"),
    ({"post": ones(24, dtype="int32")}, TypeError, f"post {INTEGER}"),
    ({"block": 6}, ValueError, f"block is 6, {NO_MATRIX}"),
    ({"block": -8}, ValueError, "block is -8, but must be from 1 to 32768"),
    ({"block": 65536}, ValueError, "block is 65536, but must be from 1 to 32768"),
    ({"base": ones(2, 4)}, ValueError, f"base has shape [2, 4], {SQUARE}"),
    ({"base": ones(4)}, ValueError, f"base has shape [4], {SQUARE}"),
    ({"base": ones(0, 0)}, ValueError, f"base has shape [0, 0], {SQUARE}"),
    ({"base": ones(176, 176)}, ValueError, f"base has shape [176, 176], {SQUARE}"),
    ({"base": ones(4, 4, dtype="int32")}, TypeError, f"base {INTEGER}"),
    (
        {"base": ones(4, 4), "block": 12},
        ValueError,
        "block is 12, but must be a power of two times the order of base, which is 4",
    ),
    (
        {"block": 16},
        ValueError,
        "block is 16, which does not divide the last axis of x, whose shape is [2, 24]",
    ),
    ({"scale": math.inf}, ValueError, "scale is inf, but must be within float32's range"),
    ({"scale": math.nan}, ValueError, "scale is NaN, but must be a number"),
]


@each_device
@pytest.mark.parametrize(("changes", "kind", "message"), ERRORS)
def test_bad_inputs(device, changes, kind, message):
    given = {"x": ones(2, 24), "block": 8} | changes
    arguments = {
        name: device.put(v) if np.ndim(v) or name == "x" else v for name, v in given.items()
    }
    out = device.output((2, 24), "float32")
    assert_refused(kind, message, treadle.hadamard, out=out, **arguments)
    assert_untouched(out)


@each_device
@pytest.mark.parametrize(
    ("x2", "block", "kind", "message"),
    [
        (
            ones(2, 8, dtype="float16"),
            None,
            TypeError,
            "x2 is float16, but must be float32 as x1 is",
        ),
        (
            ones(2, 4),
            None,
            ValueError,
            "x1 has a last axis of 8 and x2 of 4, so block must be given",
        ),
        (
            ones(2, 4),
            8,
            ValueError,
            "block is 8, which does not divide the last axis of x2, whose shape is [2, 4]",
        ),
    ],
)
def test_a_bad_second_input_leaves_the_first_output_unwritten(device, x2, block, kind, message):
    out = device.output((2, 8), "float32")
    xs = device.put(ones(2, 8), x2)
    assert_refused(kind, message, treadle.hadamard_pair, *xs, block=block, out=(out, None))
    assert_untouched(out)


@each_device
def test_overlapping_outputs(device):
    x, y, z = device.put(ones(8, 8), ones(8, 8), ones(8, 8))
    assert_refused(ValueError, "out overlaps x", treadle.hadamard, x, out=x.T)
    assert_refused(ValueError, "out overlaps x", treadle.hadamard, x[1:], out=x[:-1])
    assert_refused(ValueError, "out overlaps pre", treadle.hadamard, x, pre=x[0], out=x)
    assert_refused(ValueError, "out overlaps base", treadle.hadamard, x, base=y, out=y)
    assert_refused(ValueError, "out[0] overlaps x2", treadle.hadamard_pair, x, y, out=(y, x))
    assert_refused(ValueError, "out[0] overlaps out[1]", treadle.hadamard_pair, x, y, out=(z, z))
    for array in (x, y, z):
        assert_equal(array, 1)


@each_device
def test_an_axis_with_no_hadamard_matrix(device):
    message = f"block defaults to the last axis, which is 11008, {NO_MATRIX}"
    assert_refused(ValueError, message, treadle.hadamard, device.put(ones(11008)))
