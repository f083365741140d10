"""`linear` and `gated_linear` on quantized weights against float64, for every kernel."""

import functools
import itertools

import numpy as np
import pytest

import treadle
from calls import assert_follows_the_current_stream, was_served
from harness import (
    DTYPES,
    assert_accurate,
    assert_equal,
    each_device,
    each_kernel,
    misaligned,
    on_gpu,
    padded,
    sample,
)
from layouts import spread, transposed, vast
from quantized_weights import CODEBOOKS, RATES, TYPES, USUAL, WEIGHT_LAYOUTS, random_weight
from treadle import reference

each_product_kernel = each_kernel("quantized_linear")

ROWS = (1, 2, 15, 16, 17, 64, 65, 1000)


class Case:
    """One call on NumPy arrays. Its reference is computed once, for all kernels."""

    def __init__(self, x, *weights, bias=None, out=None, **options):
        self.x, self.weights, self.bias, self.options = x, weights, bias, options
        self.out = np.empty((*x.shape[:-1], weights[0].shape[0]), x.dtype) if out is None else out
        self.name = "linear" if len(weights) == 1 else "gated_linear"

    @functools.cached_property
    def expected(self):
        arguments = self.x, *self.weights, *[self.bias] * (self.bias is not None)
        return getattr(reference, self.name)(*arguments, out_dtype=self.out.dtype, **self.options)

    def check(self, device, kernel):
        """False if the kernel declines."""
        arguments = device.put(self.x), *[weight.map(device.put) for weight in self.weights]
        options = self.options | ({} if self.bias is None else {"bias": device.put(self.bias)})
        out = device.output_like(self.out)
        device.poison_allocator()
        if not was_served(
            getattr(treadle, self.name), *arguments, out=out, kernel=kernel, **options
        ):
            return False
        label = f"{self.x.dtype} {self.x.shape} by {self.weights}, {self.options}:"
        assert_accurate(out, self.expected, label)
        return True


def check_all(device, kernel, cases):
    """The CPU's packed kernels serve every call, as must the choice that no name forces."""
    served = [case.check(device, kernel) for case in cases]
    if kernel is None or kernel.startswith("packed"):
        assert all(served)
    if not any(served):
        pytest.skip("serves none of these calls")


def inputs(rows, k, dtype, scale=1.0):
    return (sample((rows, k), "float32", "outliers", seed=rows) * scale).astype(dtype)


def every_type():
    for kind, rows, dtype in itertools.product(TYPES, ROWS, DTYPES):
        n, k = (32, 256) if rows == 1000 else (96, 512)
        yield Case(inputs(rows, k, dtype), random_weight(kind, n, k))


def every_rate():
    """Each codebook meets each dtype and count of rows, at one rate or another."""
    for (r, rate), (c, codebook) in itertools.product(enumerate(RATES), enumerate(CODEBOOKS)):
        for at, rows in enumerate(ROWS):
            if rows <= 2 or (at + r + c) % 3 == 0:
                dtype, k = list(DTYPES)[(at + r // 3 + c) % 3], 128 if rows == 1000 else 256
                yield Case(inputs(rows, k, dtype), random_weight((rate, codebook), 128, k))
    for codebook, rows in itertools.product(("mcg", "mul1"), (1, 70)):
        weight = random_weight((3, codebook, 0x9E3779B1), 128, 256)
        yield Case(inputs(rows, 256, "float16"), weight)


def ragged_sizes():
    dtypes = itertools.cycle(DTYPES)
    for kind, rows in itertools.product(TYPES, (1, 7, 33)):
        block = treadle.GgufWeight.TYPES[kind].weights
        for n, k in (1, block), (37, 9 * block if block == 32 else 768):
            yield Case(inputs(rows, k, next(dtypes)), random_weight(kind, n, k))
    for rows, (n, k) in itertools.product((1, 3, 16, 70), ((1, 1), (129, 127), (300, 264))):
        yield Case(inputs(rows, k, next(dtypes)), random_weight((2.5, "mcg"), n, k))


def large_sizes():
    """Long sums, which blocks may share; and more outputs or rows than one task takes."""
    for kind in USUAL:
        for rows, n, k in (1, 40, 7424), (5, 136, 4096), (40, 24, 4352), (2, 1160, 256):
            yield Case(inputs(rows, k, "bfloat16"), random_weight(kind, n, k))
    for kind in "Q5_K", (6, "3inst"):
        yield Case(inputs(530, 256, "float32"), random_weight(kind, 530, 256))


def extreme_activations():
    """Near the ends of what their dtype holds."""
    sizes = {"float16": (2**-14, 2**7), "bfloat16": (1e-30, 1e30), "float32": (1e-30, 1e30)}
    for kind, rows, dtype in itertools.product(USUAL, (2, 70), DTYPES):
        weight = random_weight(kind, 40, 512)
        for size in sizes[dtype]:
            yield Case(inputs(rows, 512, dtype, size), weight)
        # Sums of such inputs lie far beyond float16, before they are scaled or rotated back.
        largest = np.full((rows, 512), 60000, dtype)
        yield Case(largest, weight, out=np.empty((rows, 40), np.float32))


def biases_and_results():
    for kind, rows, dtype in itertools.product(USUAL, (3, 70), DTYPES):
        x, weight = inputs(rows, 256, dtype), random_weight(kind, 72, 256)
        yield Case(x, weight, bias=sample((72,), dtype))
        other = spread(sample((72,), "float16" if dtype == "float32" else "float32"))
        yield Case(x, weight, bias=other, out=np.empty((rows, 72), np.float32))


def layouts():
    dtypes = itertools.cycle(["float16", "bfloat16", "float32", "bfloat16", "float16"])
    for kind, rows in itertools.product(USUAL, (2, 24)):
        weight = random_weight(kind, 40, 256)
        for store in padded, misaligned, spread, transposed:
            x = inputs(rows, 256, next(dtypes))
            yield Case(store(x), weight)
            yield Case(x, weight, out=store(np.empty((rows, 40), x.dtype)))
        yield Case(np.broadcast_to(x[:1], x.shape), weight)
    for kind, rows, store in itertools.product((*TYPES, (3, "mul1")), (1, 24), WEIGHT_LAYOUTS):
        yield Case(inputs(rows, 256, next(dtypes)), store(random_weight(kind, 40, 256)))


def leading_axes():
    for kind in USUAL:
        weight, x = random_weight(kind, 40, 256), sample((3, 4, 5, 256), "float16")
        for view in x, x[0, 0, 0], x[:, :, -1:], x[:, :3, :2], x.swapaxes(0, 2):
            yield Case(view, weight)
        # Only the first matrix is aligned.
        uneven = padded(x.reshape(3, -1), 1)[:, : 4 * 256].reshape(3, 4, 256)
        yield Case(uneven, weight, out=padded(np.empty((3, 160), x.dtype), 1).reshape(3, 4, 40))


def gated():
    pairs = [(kind, kind) for kind in (*TYPES, (4, "3inst"), (3.5, "mul1"))]
    pairs += [
        ("Q4_K", "Q6_K"),
        ("Q8_0", "Q5_K"),
        ((2, "mcg"), (6, "mcg")),
        ((4, "mul1"), (4, "3inst")),
    ]
    dtypes, activations = itertools.cycle(DTYPES), itertools.cycle(reference.ACTIVATIONS)
    for pair, rows in itertools.product(pairs, (1, 7, 16, 70)):
        weights = [random_weight(kind, 136, 512, seed) for seed, kind in enumerate(pair)]
        yield Case(inputs(rows, 512, next(dtypes)), *weights, activation=next(activations))


GROUPS = [
    every_type,
    every_rate,
    ragged_sizes,
    large_sizes,
    extreme_activations,
    biases_and_results,
    layouts,
    leading_axes,
    gated,
]


@functools.cache
def cases_of(group):
    return list(group())


each_group = pytest.mark.parametrize("group", GROUPS)


@each_product_kernel
@each_group
def test_kernel(device, kernel, group):
    check_all(device, kernel, cases_of(group))


@on_gpu
@each_group
def test_some_kernel_serves_every_call(device, group):
    check_all(device, None, cases_of(group))


@each_product_kernel
def test_a_nan_spoils_only_its_own_row(device, kernel):
    served = []
    for kind, rows in itertools.product(USUAL, (3, 40)):
        x, weight = inputs(rows, 256, "float16"), random_weight(kind, 128, 256).map(device.put)
        clean, spoilt = (device.output((rows, 128), "float16") for _ in range(2))
        served.append(was_served(treadle.linear, device.put(x), weight, out=clean, kernel=kernel))
        if served[-1]:
            x[1, 200] = np.nan
            treadle.linear(device.put(x), weight, out=spoilt, kernel=kernel)
            assert_equal(spoilt, np.where(np.arange(rows)[:, None] == 1, np.nan, device.get(clean)))
    if not any(served):
        pytest.skip("serves none of these calls")


@each_device
@pytest.mark.parametrize("kind", USUAL, ids=str)
def test_results_are_allocated_like_x(device, kind):
    on_host = random_weight(kind, 40, 256)
    weight = on_host.map(device.put)
    for shape, out_dtype in itertools.product([(256,), (2, 3, 256), (0, 256)], (None, "float32")):
        x = device.put(sample(shape, "bfloat16"))
        out = treadle.linear(x, weight, out_dtype=out_dtype)
        assert type(out) is type(x)
        assert_accurate(out, reference.linear(x, on_host, out_dtype=out_dtype))


@each_device
@pytest.mark.huge
def test_offsets_beyond_32_bits(device):
    memory = vast(device, (5, 2**30))
    x, out, halves = memory[:, :256], memory[:, 256:261], memory[:, 512:584]
    rows, blocks = inputs(5, 256, "float16"), halves.view(device.dtype("uint8"))
    gguf, exl3 = random_weight("Q4_K", 5, 256), random_weight((4, "mcg"), 5, 256)
    x[...], blocks[...] = device.put(rows, gguf.blocks)
    for on_host, weight in (gguf, treadle.GgufWeight(blocks, "Q4_K")), (exl3, exl3.map(device.put)):
        refusals = treadle.explain("linear", x, weight, out=out).refusals
        serving = [kernel for kernel, refusal in refusals.items() if refusal is None]
        assert serving
        for kernel in serving:
            out[...] = np.nan
            treadle.linear(x, weight, out=out, kernel=kernel)
            assert_accurate(device.get(out), reference.linear(rows, on_host), kernel)


def test_a_weight_may_have_no_outputs():
    weight = treadle.GgufWeight(np.empty((0, 34), np.uint8), "Q8_0")
    assert treadle.linear(sample((3, 32)), weight).shape == (3, 0)
    assert weight.dequantize().shape == (0, 32)


def test_rows_of_a_weight_may_run_backwards():
    weight = random_weight("Q4_K", 40, 256).map(lambda blocks: blocks[::-1])
    for x in sample((1, 256)), sample((20, 256)):
        assert_accurate(treadle.linear(x, weight), reference.linear(x, weight))


@each_device
def test_explain_lists_the_quantized_kernels(device):
    x, weight = device.put(sample((2, 256))), random_weight("Q4_0", 8, 256).map(device.put)
    for call in ("linear", x, weight), ("gated_linear", x, weight, weight):
        explanation = treadle.explain(*call)
        assert list(explanation.refusals) == treadle.kernels("quantized_linear")
        assert explanation.kernel in treadle.kernels("quantized_linear", device)


@on_gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_follows_the_current_stream(device, rows):
    one = np.frombuffer(np.float16(1).tobytes() + bytes([1] * 32), np.uint8)
    weight = treadle.GgufWeight(device.put(np.tile(one, (64, 8))), "Q8_0")
    x, out = device.put(sample((rows, 256), "float16")), device.output((rows, 64), "float16")
    assert_follows_the_current_stream(
        device, lambda: treadle.linear(x, weight, out=out), x, out, 256
    )
