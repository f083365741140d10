"""`glu_backward` and `gated_backward` against float64, for every kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from calls import assert_follows_the_current_stream, assert_refused
from gradient_checks import check_gradients, few_examples, takes_any_call
from harness import (
    DTYPES,
    assert_equal,
    each_device,
    each_dtype,
    each_kernel,
    on_gpu,
    padded,
    sample,
)
from layouts import stored, vast
from treadle import reference

each_gate_kernel = each_kernel("gated_backward")
each_activation = pytest.mark.parametrize("activation", reference.ACTIVATIONS)


def operands(shape, dtype):
    return [sample(shape, dtype, "peaked", seed=seed) for seed in range(3)]


def check_gated(device, kernel, arrays, layouts=None, **options):
    into = tuple(map(device.output_like, layouts or arrays[1:]))
    return check_gradients("gated_backward", device.put(*arrays), into, kernel, **options)


def check_glu(device, kernel, d_out, x, **options):
    arrays, out = device.put(d_out, x), device.output_like(x)
    return check_gradients("glu_backward", arrays, out, kernel, **options)


@each_gate_kernel
@each_dtype
@each_activation
def test_accuracy(device, kernel, dtype, activation):
    d_out, x = sample((5, 328), dtype, seed=1), sample((5, 656), dtype, "peaked", seed=2)
    for gate in ("first", "second", "even"):
        served = check_glu(device, kernel, d_out, x, activation=activation, gate=gate)
        assert served == (kernel != ("cuda_dense" if gate == "even" else "cuda_interleaved"))
    arrays = operands((5, 328), dtype)
    for given_arrays in [arrays] if activation == "swiglu_oai" else [arrays, arrays[:2]]:
        served = check_gated(device, kernel, given_arrays, activation=activation)
        assert served == (kernel != "cuda_interleaved")


@each_gate_kernel
@each_dtype
def test_rows_that_end_within_a_pack(device, kernel, dtype):
    for width in (1, 7, 19, 1035):
        arrays = [padded(x, -width % 8 + 8) for x in operands((3, width), dtype)]
        halves = check_gated(device, kernel, arrays)
        x = padded(sample((3, 2 * width), dtype), -2 * width % 8 + 8)
        pairs = check_glu(device, kernel, arrays[0], x, gate="even")
        assert halves or pairs or width == 1


@each_device
@each_activation
def test_the_tails_keep_their_relative_accuracy(device, activation):
    reach = {"gelu": 12, "gelu_tanh": 9}.get(activation, 40)
    sizes = np.linspace(3, reach, 200, dtype=np.float32)
    gate = np.concatenate([-sizes, sizes])
    arrays = device.put(np.ones_like(gate), gate, np.ones_like(gate))
    results = treadle.gated_backward(*arrays, activation=activation)
    expected = reference.gated_backward(*arrays, activation=activation)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(device.get(result), reference.to_numpy(wanted.exact), rtol=3e-5)


@each_device
@each_activation
def test_extreme_gates_have_the_limiting_slopes(device, activation):
    gate = np.float32([-np.inf, -3e38, -1e20, 1e20, 3e38, np.inf, np.nan])
    arrays = device.put(np.ones_like(gate), gate, np.ones_like(gate))
    top = 0 if activation in ("sigmoid", "swiglu_oai") else 1
    d_gate, _ = treadle.gated_backward(*arrays, activation=activation)
    assert_equal(d_gate, [0, 0, 0, top, top, top, np.nan])


@each_device
def test_slopes_at_the_corners(device):
    ones, gate, value = device.put(*map(np.float32, ([1] * 4, [2, 3, 0, 2], [2, 1, -2, -3])))
    assert_equal(treadle.gated_backward(ones, gate, activation="relu"), [1, 1, 0, 1])
    options = {"activation": "swiglu_oai", "alpha": 0, "limit": 2}  # so that sigmoid gives 1 / 2
    d_gate, d_value = treadle.gated_backward(ones, gate, value, **options)
    assert_equal(d_gate, [1.5, 0, -0.5, -0.5])
    assert_equal(d_value, [1, 1, 0, 0])


@each_gate_kernel
@few_examples
@given(data=st.data())
def test_any_layout(device, kernel, data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 8, 24]), min_size=1, max_size=3))
    dtype, reverses = data.draw(st.sampled_from(list(DTYPES))), not device.is_gpu
    arrays = operands(shape, dtype)[: data.draw(st.sampled_from([2, 3]))]
    inputs = [data.draw(stored(x, reverses)) for x in arrays]
    layouts = [data.draw(stored(x, reverses, may_broadcast=False)) for x in arrays[1:]]
    assert check_gated(device, kernel, inputs, layouts) or not takes_any_call(kernel)

    dim = data.draw(st.integers(0, len(shape) - 1))
    x = np.concatenate([arrays[1], arrays[0]], dim)
    x = data.draw(stored(x, reverses, may_broadcast=False))
    gate = data.draw(st.sampled_from(["first", "second", "even"]))
    assert check_glu(device, kernel, inputs[0], x, dim=dim, gate=gate) or not takes_any_call(kernel)


@pytest.mark.huge
@each_device
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (3, 2**31))
    d_out, gate, d_gate = (memory[:, start : start + 8] for start in (0, 8, 16))
    d_out[...], gate[...], d_gate[...] = 3, 1, 0
    treadle.gated_backward(d_out, gate, activation="relu", into=(d_gate,))
    assert_equal(d_gate, 3)


@on_gpu
def test_streams_and_graphs(device):
    d_out, gate, d_gate = device.put(*(np.ones((4, 64), np.float16) for _ in range(3)))

    def call():
        treadle.gated_backward(d_out, gate, activation="relu", into=(d_gate,))

    assert_follows_the_current_stream(device, call, d_out, d_gate, 1)


def test_bad_arguments_are_named():
    x, wide, gated = sample((2, 4)), sample((2, 8)), treadle.gated_backward
    assert_refused(ValueError, "swiglu_oai needs a value", gated, x, x, activation="swiglu_oai")
    assert_refused(ValueError, "d_gate overlaps d_out", gated, x, x.copy(), into=(x,))
    assert_refused(ValueError, "d_value overlaps d_gate", gated, x, x, x, into=(x.copy(),) * 2)
    assert_refused(ValueError, "into must be a tuple of 2 arrays or None", gated, x, x, x, into=[x])
    assert_refused(ValueError, "dx overlaps x", treadle.glu_backward, x, wide, out=wide)
    with pytest.raises(ValueError, match=r"glu_backward: d_out has shape \[2, 8\].*\[2, 4\]"):
        treadle.glu_backward(wide, wide)
    with pytest.raises(TypeError, match=r"gated_backward: d_out is float16.*float32"):
        gated(x.astype(np.float16), x)
