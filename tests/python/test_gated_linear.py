"""`gated_linear` against float64, for every kernel."""

import functools

import numpy as np
import pytest

import treadle
from calls import assert_follows_the_current_stream, assert_refused, was_served
from harness import (
    CUDA,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    each_dtype,
    each_kernel,
    ones,
    sample,
)
from layouts import transposed
from products import Draw, is_general, rows_for
from treadle import reference

each_gated_kernel = each_kernel("gated_linear")

# Ways to cut a gate's and a value's weights from [2 N, K].
CUTS = {
    "separate": lambda both: (both[: len(both) // 2].copy(), both[len(both) // 2 :].copy()),
    "halves": lambda both: (both[: len(both) // 2], both[len(both) // 2 :]),
    "up_first": lambda both: (both[len(both) // 2 :], both[: len(both) // 2]),
    "interleaved": lambda both: (both[::2], both[1::2]),
    "odd_gates": lambda both: (both[1::2], both[::2]),
    "unlike": lambda both: (both[: len(both) // 2], transposed(both[1::2])),
    "same": lambda both: (both[::2], both[::2]),
}


def check(device, kernel, x, w_gate, w_up, out=None, **options):
    """Holds one call to the reference. `out` is a layout. False if the kernel declines."""
    arrays = device.put(x, w_gate, w_up)
    out_dtype = None if out is None else out.dtype
    expected = reference.gated_linear(*arrays, out_dtype=out_dtype, **options)
    out = device.output_like(np.empty(expected.exact.shape, expected.dtype) if out is None else out)
    if not was_served(treadle.gated_linear, *arrays, out=out, kernel=kernel, **options):
        assert not is_general(kernel)
        return False
    assert_accurate(out, expected, f"{x.shape} by {w_gate.shape}, {options}:")
    return True


def layer(outer, columns, depth, dtype):
    """x, and both weights in one array."""
    both = sample((2 * columns, depth), seed=2) / max(depth, 1) ** 0.5
    return sample((*outer, depth), dtype, seed=1), both.astype(dtype)


def seeded_call(seed, kernel=None):
    draw = Draw(seed, kernel)
    x = draw.stored(draw.values((draw.rows, draw.depth), draw.a_dtype))
    if draw.rows % 2 == 0 and draw.chance(0.3):
        x = x.reshape(2, -1, draw.depth).swapaxes(0, 1)
    both = draw.stored(draw.weights((2 * draw.columns, draw.depth)))
    out = draw.stored(np.empty((*x.shape[:-1], draw.columns), draw.out_dtype))
    options = {"activation": draw.pick("silu", *reference.ACTIVATIONS), "precision": draw.precision}
    return (x, *draw.pick(*CUTS.values())(both), out), options


@each_gated_kernel
def test_seeded_calls(device, kernel):
    calls = (seeded_call(seed, kernel) for seed in range(120))
    assert sum(check(device, kernel, *arrays, **options) for arrays, options in calls) >= 8


@each_gated_kernel
@pytest.mark.parametrize("cut", CUTS)
def test_weight_layouts(device, kernel, cut):
    for rows, columns in [(3, 72), (3, 37), (70, 136), (40, 1)]:
        x, both = layer((rows_for(kernel, rows),), columns, 128, "bfloat16")
        check(device, kernel, x, *CUTS[cut](both))


@each_gated_kernel
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations(device, kernel, activation):
    x, both = layer((rows_for(kernel, 8),), 136, 256, "float16")
    constants = {"alpha": 1.25, "limit": 1.5} if activation == "swiglu_oai" else {}
    check(device, kernel, x, *CUTS["halves"](both), activation=activation, **constants)


@each_device
@each_dtype
@pytest.mark.parametrize("outer", [(), (2, 3), (2, 1, 2, 2, 2, 2, 2), (600,)])
def test_results_are_allocated(device, dtype, outer):
    x, both = layer(outer[::-1], 600, 40, dtype)
    # With its leading axes reversed, few of them fold into rows.
    arrays = device.put(np.moveaxis(x.T, 0, -1), *CUTS["separate"](both))
    assert_accurate(treadle.gated_linear(*arrays), reference.gated_linear(*arrays))


@each_device
@pytest.mark.parametrize(("rows", "columns", "depth"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_tensors(device, rows, columns, depth):
    x, both = layer((rows,), columns, depth, "float16")
    out = treadle.gated_linear(*device.put(x, *CUTS["halves"](both)))
    assert tuple(out.shape) == (rows, columns)
    assert_equal(out, 0)


@each_gated_kernel
def test_nan_stays_in_its_row_and_column(device, kernel):
    x, both = layer((rows_for(kernel, 5),), 40, 64, "bfloat16")
    x[1:2, 63] = both[7, 0] = both[40 + 9, 5] = np.nan
    check(device, kernel, x, *CUTS["halves"](both))


@each_kernel("gated_linear", [CUDA])
def test_follows_the_current_stream(device, kernel):
    rows = rows_for(kernel, 8)
    x, w_gate, w_up = device.put(*(np.ones((n, 64), np.float16) for n in (rows, 64, 64)))
    out = device.output((rows, 64), "float16")
    call = functools.partial(
        treadle.gated_linear, x, w_gate, w_up, activation="relu", out=out, kernel=kernel
    )
    assert_follows_the_current_stream(device, call, w_up, out, 64 * 64)


ERRORS = [
    ({"x": ones()}, ValueError, "x has shape [], but must be [..., K]"),
    ({"w_gate": ones(4)}, ValueError, "w_gate has shape [4], but must be [N, K]"),
    ({"w_gate": ones(3, 5)}, ValueError, "w_gate has 5 input features, but x has 4"),
    ({"w_up": ones(2, 4)}, ValueError, "w_up has shape [2, 4], but must have [3, 4]"),
    ({"x": ones(5, 4)}, ValueError, "out has shape [2, 3], but must have [5, 3]"),
    (
        {"w_up": ones(3, 4, dtype="float16")},
        TypeError,
        "w_up is float16, but must be float32 as w_gate is",
    ),
]


@each_device
@pytest.mark.parametrize(("changes", "kind", "message"), ERRORS)
def test_bad_inputs(device, changes, kind, message):
    valid = {"x": ones(2, 4), "w_gate": ones(3, 4), "w_up": ones(3, 4)}
    out = device.output((2, 3), "float32")
    arrays = device.put(*(valid | changes).values())
    assert_refused(kind, message, treadle.gated_linear, *arrays, out=out)
    assert_untouched(out)


@each_device
def test_overlapping_outputs(device):
    arrays = device.put(ones(4, 4), ones(4, 4), ones(4, 4))
    for name, out in zip(("x", "w_gate", "w_up"), arrays, strict=True):
        assert_refused(ValueError, f"out overlaps {name}", treadle.gated_linear, *arrays, out=out)
        assert_equal(out, 1)
