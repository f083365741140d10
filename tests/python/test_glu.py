"""`glu` and `gated` against float64, for every kernel."""

import functools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import INTEGER, assert_follows_the_current_stream, assert_refused, was_served
from harness import (
    CUDA,
    DTYPES,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    each_distribution,
    each_dtype,
    each_kernel,
    misaligned,
    on_gpu,
    ones,
    padded,
    sample,
)
from layouts import spread, stored, transposed, vast
from treadle import reference

each_gate_kernel = each_kernel("gated")
each_activation = pytest.mark.parametrize("activation", reference.ACTIVATIONS)

SILU_OF_ONE = np.float16(0.73106)


def takes_any_call(kernel):
    return kernel not in ("cuda_dense", "cuda_interleaved")


def arranged_for(kernel, gate, value):
    """Copies in the layout that a kernel is for. Rows are aligned, and NaN lies between them."""
    padding = 8 + -gate.shape[-1] % 8
    if kernel != "cuda_interleaved":
        return padded(gate, padding), padded(value, padding)
    both = padded(np.stack([gate, value], -1).reshape(*gate.shape[:-1], -1), 2 * padding)
    return both[..., 0::2], both[..., 1::2]


def run(device, kernel, gate, value, **options):
    """The device's gate and value in the kernel's own layout, and the result."""
    out = device.output_like(arranged_for(None, gate, value)[0])
    gate, value = device.put(*arranged_for(kernel, gate, value))
    return gate, value, treadle.gated(gate, value, out=out, kernel=kernel, **options)


def check(device, kernel, gate, value, **options):
    gate, value, out = run(device, kernel, gate, value, **options)
    assert_accurate(out, reference.gated(gate, value, **options), f"{tuple(gate.shape)}:")


def check_layout(device, kernel, gate, value, out):
    """Holds one call to the reference. `out` is a layout. False if the kernel declines."""
    gate, value = device.put(gate, value)
    out = device.output_like(out)
    if not was_served(treadle.gated, gate, value, out=out, kernel=kernel):
        return False
    assert_accurate(out, reference.gated(gate, value))
    return True


def operands(shape, dtype="float32", distribution="gaussian"):
    return sample(shape, dtype, distribution, seed=1), sample(shape, dtype, distribution, seed=2)


# ---- Values ----


@each_gate_kernel
@each_dtype
@each_distribution
def test_activations(device, kernel, dtype, distribution):
    for activation in reference.ACTIVATIONS:
        check(device, kernel, *operands((5, 203), dtype, distribution), activation=activation)


@each_device
@each_dtype
@each_activation
def test_every_16_bit_gate_is_right_to_its_own_size(device, dtype, activation):
    """A row's norm would hide the tails, where 1 + erf(x) and 1 + tanh(x) cancel."""
    patterns = np.arange(2**16, dtype=np.uint16).view("bfloat16" if dtype == "bfloat16" else "e")
    with np.errstate(invalid="ignore"):
        gate = patterns[np.isfinite(patterns)].astype(dtype)
    gate, value, out = run(device, None, gate, np.ones_like(gate), activation=activation)
    exact = reference.to_numpy(reference.gated(gate, value, activation=activation).exact)

    limits = ml_dtypes.finfo(DTYPES[dtype])
    rounding = float(limits.eps) / 2
    flushed = 2.0**-118  # a gate of about -100, times a sigmoid below float32's normal numbers
    np.testing.assert_allclose(
        device.get(out).astype(np.float64),
        exact,
        rtol=rounding + 5e-5,
        atol=max(float(limits.smallest_subnormal), flushed),
    )


@each_gate_kernel
@pytest.mark.parametrize(("alpha", "limit"), [(1, 3), (-0.5, 0.5), (0, 0), (2, math.inf)])
def test_the_constants_of_swiglu_oai(device, kernel, alpha, limit):
    gate, value = operands((3, 64), distribution="peaked")
    check(device, kernel, gate, value, activation="swiglu_oai", alpha=alpha, limit=limit)


@each_gate_kernel
@each_activation
def test_nan_propagates_and_infinite_gates_give_their_limits(device, kernel, activation):
    gate = np.tile(np.float16([np.nan, 1, -np.inf, np.inf]), 9)
    value = np.tile(np.float16([1, np.nan, 1, 1]), 9)
    highest = {"sigmoid": 1, "swiglu_oai": 14}.get(activation, np.inf)
    *_, out = run(device, kernel, gate, value, activation=activation)
    assert_equal(out, np.tile([np.nan, np.nan, 0, highest], 9))


@each_gate_kernel
@each_dtype
def test_sizes_around_the_tiles(device, kernel, dtype):
    # Packs and vectors hold 4 to 16, the CPU's copies 256, and the GPU's tiles 512 to 2,048.
    for width in (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 255, 256, 257, 511, 513, 1024, 2047, 2048, 2056):
        check(device, kernel, *operands((1, width), dtype))
        check(device, kernel, *operands((3, width), dtype))
    check(device, kernel, *operands((301, 1001), dtype))


@each_kernel("glu")
@each_dtype
@pytest.mark.parametrize("gate", ["first", "second", "even"])
def test_glu_cuts_any_axis(device, kernel, dtype, gate):
    x = device.put(sample((4, 6, 48), dtype))
    for dim in range(-3, 3):
        expected = reference.glu(x, dim, gate=gate, activation="gelu_quick")
        out = device.output(expected.exact.shape, dtype)
        options = {"gate": gate, "activation": "gelu_quick", "out": out, "kernel": kernel}
        alternates = gate == "even" and dim % 3 == 2
        made_for = "cuda_interleaved" if alternates else "cuda_dense"
        served = was_served(treadle.glu, x, dim, **options)
        assert served == (takes_any_call(kernel) or kernel == made_for)
        if served:
            assert_accurate(out, expected)


@each_device
def test_defaults_and_gate_positions(device):
    x = device.put(np.float32([0, 2, 0, 100]))
    assert_equal(treadle.glu(x), [0, 2])
    assert_equal(treadle.glu(x, gate="first", activation="relu"), [0, 200])
    assert_equal(treadle.glu(x, gate="even"), [1, 50])
    assert_equal(
        treadle.gated(*device.put(ones(dtype="float16"), ones(dtype="float16"))), SILU_OF_ONE
    )


@each_device
@pytest.mark.parametrize("index", [0, 1], ids=["gate", "value"])
def test_in_place(device, index):
    for kernel in set(treadle.kernels("gated", device.name)) - {"cuda_interleaved"}:
        inputs = device.put(*arranged_for(kernel, *operands((9, 1003), "bfloat16")))
        expected = reference.gated(*inputs)
        assert treadle.gated(*inputs, out=inputs[index], kernel=kernel) is inputs[index]
        assert_accurate(inputs[index], expected)


@each_device
@pytest.mark.parametrize("parts", [np.s_[:40, 40:], np.s_[::2, 1::2]], ids=["halves", "even"])
def test_in_place_in_a_fused_projection(device, parts):
    fused = device.put(sample((5, 80), "float16"))
    gate, value = (fused[:, part] for part in parts)
    expected, kept = reference.gated(gate, value), device.get(value)
    treadle.gated(gate, value, out=gate)
    assert_accurate(gate, expected)
    assert_equal(value, kept)


@st.composite
def any_call(draw, may_reverse):
    """The arguments of `check_layout`."""
    width = draw(st.sampled_from([8, 16, 64]) | st.integers(1, 300))
    shape = (*draw(st.lists(st.integers(1, 4), max_size=3)), width)
    gate, value = operands(shape, draw(st.sampled_from(list(DTYPES))))
    out = draw(stored(gate, may_reverse, may_broadcast=False))
    if draw(st.booleans()):
        return *arranged_for("cuda_interleaved", gate, value), out
    return draw(stored(gate, may_reverse)), draw(stored(value, may_reverse)), out


@each_gate_kernel
def test_any_shapes_and_strides(device, kernel):
    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(any_call(may_reverse=not device.is_gpu))
    def check_call(call):
        assert check_layout(device, kernel, *call) or not takes_any_call(kernel)

    check_call()


@each_gate_kernel
def test_eight_axes_that_cannot_be_joined(device, kernel):
    inputs = arranged_for(kernel, *operands((2, 3, 2, 3, 2, 3, 2, 8), "float16"))
    gate, value = (x.transpose(6, 5, 4, 3, 2, 1, 0, 7) for x in inputs)
    assert check_layout(device, kernel, gate, value, np.empty(gate.shape, gate.dtype))


@on_gpu
def test_dense_calls_reach_the_dense_kernels(device):
    x = device.put(sample((4, 128), "bfloat16"))
    assert treadle.explain("glu", x).kernel == "cuda_dense"
    assert treadle.explain("glu", x, gate="even").kernel == "cuda_interleaved"


# ---- Sizes and offsets ----


@each_device
@pytest.mark.parametrize(("shape", "halved"), [((0, 16), (0, 8)), ((3, 0), (3, 0))], ids=str)
def test_an_empty_call_leaves_the_next_one_working(device, shape, halved):
    assert treadle.glu(device.put(sample(shape))).shape == halved
    assert_equal(treadle.glu(device.put(np.float32([6, 0]))), 3)


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (5, 2**30))
    x, out = memory[:, :16], memory[:, 16:24]
    x[:-1], x[-1] = 0, 1
    for kernel in treadle.kernels("glu", device.name):
        out[...] = np.nan
        gate = "even" if kernel == "cuda_interleaved" else "first"
        treadle.glu(x, activation="silu", gate=gate, out=out, kernel=kernel)
        assert_equal(out, np.array([[0], [0], [0], [0], [SILU_OF_ONE]]))


@each_device
@pytest.mark.huge
def test_more_than_2_to_the_32_elements(device):
    x = vast(device, (2**32 + 11,), is_filled=True)
    for kernel in ["cuda_dense", "cuda_strided"] if device.is_gpu else [None]:
        x[...] = 1
        treadle.gated(x, x, out=x, kernel=kernel)
        for part in (x[:: 2**18], x[2**18 - 1 :: 2**18], x[-32:]):
            assert_equal(part, SILU_OF_ONE)


# ---- Memory that the problem does not cover ----


@each_gate_kernel
@each_dtype
def test_misaligned_and_strided_views(device, kernel, dtype):
    tensors = [*operands((3, 64), dtype), np.empty((3, 64), dtype)]
    for index, tensor in enumerate(tensors):
        shifted = [misaligned(tensor, elements) for elements in (1, 2, 3)]
        for view in (*shifted, padded(tensor, 1), spread(tensor), transposed(tensor)):
            moved = [*tensors[:index], view, *tensors[index + 1 :]]
            assert check_layout(device, kernel, *moved) == takes_any_call(kernel)
    for elements in (1, 2, 3):
        both = misaligned(sample((3, 128), dtype), elements)
        served = check_layout(device, kernel, both[:, 0::2], both[:, 1::2], tensors[-1])
        assert served == takes_any_call(kernel)


# ---- Streams and graphs ----


@each_kernel("gated", [CUDA])
def test_follows_the_current_stream(device, kernel):
    gate, value, out = run(device, kernel, 3 * ones(4, 64), ones(4, 64))
    call = functools.partial(treadle.gated, gate, value, activation="relu", out=out, kernel=kernel)
    assert_follows_the_current_stream(device, call, value, out, 3)


@on_gpu
def test_a_launch_that_starts_early_waits_for_its_input(device):
    # In a graph the launches overlap. Each doubles what the one before it wrote.
    gate, value = device.put(2 * ones(2**16), ones(2**16))
    graph = device.torch.cuda.CUDAGraph()
    with device.torch.cuda.graph(graph):
        for kernel in ["cuda_dense", "cuda_strided"] * 16:
            treadle.gated(gate, value, activation="relu", out=value, kernel=kernel)
    graph.replay()
    assert_equal(value, 2.0**32)


# ---- Errors ----


# A call's arrays and options, and the message. Its output is float32 [2, 3].
GLU_ERRORS = [
    ([ones(2, 6, dtype="int32")], {}, TypeError, f"x {INTEGER}"),
    ([ones(2, 6, dtype="float16")], {}, TypeError, "out is float32, but must be float16 as x is"),
    ([ones(2, 8)], {}, ValueError, "out has shape [2, 3], but must have [2, 4]"),
    (
        [ones(2, 7)],
        {},
        ValueError,
        "x has shape [2, 7], but axis -1 must have an even size to be cut in two, and 7 is odd",
    ),
    ([ones(2, 6)], {"dim": 2}, IndexError, "dim is 2, but x of shape [2, 6] has no such axis"),
    ([ones(2, 6)], {"dim": -3}, IndexError, "dim is -3, but x of shape [2, 6] has no such axis"),
    ([ones()], {}, IndexError, "dim is -1, but x of shape [] has no such axis"),
]

VALID = [ones(2, 3), ones(2, 3)]
GATED_ERRORS = [
    ([ones(2, 3, dtype="int32")] * 2, {}, TypeError, f"gate {INTEGER}"),
    (
        [VALID[0], ones(2, 3, dtype="float16")],
        {},
        TypeError,
        "value is float16, but must be float32 as gate is",
    ),
    ([VALID[0], ones(3)], {}, ValueError, "value has shape [3], but must have [2, 3]"),
    ([ones(3, 2)] * 2, {}, ValueError, "out has shape [2, 3], but must have [3, 2]"),
    (VALID, {"alpha": math.inf}, ValueError, "alpha is inf, but must be within float32's range"),
    (VALID, {"limit": -1}, ValueError, "limit is -1, but must be zero or more"),
    (VALID, {"limit": math.nan}, ValueError, "limit is NaN, but must be a number"),
]


@each_device
@pytest.mark.parametrize(
    ("operation", "arrays", "options", "kind", "message"),
    [(treadle.glu, *row) for row in GLU_ERRORS] + [(treadle.gated, *row) for row in GATED_ERRORS],
)
def test_bad_inputs(device, operation, arrays, options, kind, message):
    out = device.output((2, 3), "float32")
    assert_refused(kind, message, operation, *map(device.put, arrays), out=out, **options)
    assert_untouched(out)


@each_device
@pytest.mark.parametrize(("name", "a_choice"), [("activation", "swiglu_oai"), ("gate", "even")])
def test_an_unknown_name_lists_the_choices(device, name, a_choice):
    with pytest.raises(ValueError, match=f"glu: {name} is 'odd'.*{a_choice}"):
        treadle.glu(device.put(ones(2)), **{name: "odd"})


@each_device
def test_overlapping_outputs(device):
    x, y = device.put(ones(4, 4), ones(4, 4))
    assert_refused(ValueError, "out overlaps x", treadle.glu, x, out=x[:, :2])
    assert_refused(ValueError, "out overlaps gate", treadle.gated, x, y, out=x.T)
    assert_refused(ValueError, "out overlaps value", treadle.gated, x[1:], y[1:], out=y[:-1])
    for array in (x, y):
        assert_equal(array, 1)
