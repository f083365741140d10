"""Runs an attention call on every kernel that serves it, against one float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

import treadle
from harness import assert_accurate, assert_equal, sample
from treadle import QuantizedKV, reference
from treadle.reference import caches

HEAD_DIMS = (32, 64, 128, 256)

# The numbers of queries or keys in some kernel's tile.
TILES = (16, 48, 64, 80, 96, 128, 160, 176, 192, 256)

MASKINGS = {
    "full": {},
    "causal": {"causal": True},
    "top_left": {"causal": True, "align": "top_left"},
}

each_head_dim = pytest.mark.parametrize("head_dim", HEAD_DIMS)
each_masking = pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
full_and_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


def inputs(
    queries,
    keys,
    head_dim=64,
    dtype="float16",
    *,
    batch=1,
    heads=2,
    kv_heads=None,
    value_dim=None,
    distribution="gaussian",
):
    """Seeded NumPy q, k and v. With `batch=None` they lack that axis, as a packed batch does."""
    outer = () if batch is None else (batch,)
    kv_heads = kv_heads or heads
    shapes = [
        (*outer, queries, heads, head_dim),
        (*outer, keys, kv_heads, head_dim),
        (*outer, keys, kv_heads, value_dim or head_dim),
    ]
    return [sample(shape, dtype, distribution, seed=(i, *shape)) for i, shape in enumerate(shapes)]


def tokens(values, head_dim=64, dtype="float16"):
    """A [1, tokens, 1, head_dim] array in which every channel of token i is `values[i]`."""
    return np.array(values, dtype)[None, :, None, None].repeat(head_dim, -1)


def offsets(lengths, first=0):
    return np.cumsum([first, *lengths], dtype=np.int32)


def serving_kernels(q, k, v, **options):
    """The kernels that accept a call on a device's arrays. There is always one."""
    refusals = treadle.explain("attention", q, k, v, **options).refusals
    names = [name for name, refusal in refusals.items() if refusal is None]
    assert names, refusals
    return names


def put_call(device, arrays, options):
    """A call's NumPy arrays and options, with every array among them on the device."""
    parts = [(x.values, x.scales) if isinstance(x, QuantizedKV) else (x, None) for x in arrays]
    moved = device.put(*(part for pair in parts for part in pair))
    arrays = tuple(
        values if scales is None else replace(x, values=values, scales=scales)
        for x, values, scales in zip(arrays, moved[::2], moved[1::2], strict=True)
    )
    return arrays, {
        name: device.put(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }


def put_expected(device, expected):
    exact, allowed = device.put(expected.exact.copy(), expected.allowed.copy())
    return replace(expected, exact=exact, allowed=allowed)


def output_layouts(q, v, out_dtype=None):
    """Dense NumPy arrays with the shapes and dtypes of out and lse."""
    *outer, queries, heads, _ = q.shape
    out = np.empty(
        (*outer, queries, heads, caches.head_dim(v)), reference.dtype_name(out_dtype or q.dtype)
    )
    return out, np.empty((*outer, heads, queries), np.float32)


def run_each_kernel(device, q, k, v, *, layouts=None, **options):
    """(kernel, out, lse) of each kernel, for a device's arrays.

    Outputs start as NaN, between guards. Nothing waits for a GPU between kernels, since workers
    that share one then queue for it.
    """
    layouts = layouts or output_layouts(q, v, options.get("out_dtype"))
    kernels = serving_kernels(q, k, v, **options)
    outputs = zip(*(device.outputs_like(layout, len(kernels)) for layout in layouts), strict=True)
    runs = []
    for kernel, results in zip(kernels, outputs, strict=True):
        # A layout of the outputs may be more than a kernel takes.
        call = {"return_lse": True, "out": results, "kernel": kernel, **options}
        if treadle.explain("attention", q, k, v, **call).kernel is None:
            assert treadle.explain("attention", q, k, v, **{**call, "kernel": None}).kernel
            continue
        treadle.attention(q, k, v, **call)
        runs.append((kernel, *results))
    device.check_guards()
    return runs


def described_cache(x):
    if not isinstance(x, QuantizedKV):
        return str(x.shape)
    return f"{x.format} {x.values.shape} with scales {x.scales.shape}, rotated={x.rotated}"


def described(options):
    """The options, with each large array as its dtype, shape and strides."""
    return {
        name: f"{x.dtype} {x.shape} {x.strides}" if np.size(x) > 16 else x
        for name, x in options.items()
    }


def all_accurate(checks):
    """Whether `assert_accurate` would pass on each, with one wait for the device."""
    misses = sum((wanted.shares(result) > 1).sum() for result, wanted, _ in checks)
    return int(misses) == 0 and all(
        reference.dtype_name(result.dtype) == wanted.dtype for result, wanted, _ in checks
    )


def check(device, q, k, v, *, rows=None, layouts=None, on_host=False, **options):
    """Holds out and lse of NumPy inputs to the accuracy rule; with `rows`, only those queries.

    `on_host` computes the reference with NumPy. That is the quicker way for a batch of small
    sequences, each of which would wait for a GPU many times.
    """
    __tracebackhide__ = True
    keyed = f"k {described_cache(k)}, v {described_cache(v)}"
    call = f"q {q.shape}, {keyed}, {q.dtype}, {described(options)}"
    if on_host:
        expected = reference.attention_with_lse(q, k, v, rows=rows, **options)
        expected = [put_expected(device, wanted) for wanted in expected]
    arrays, options = put_call(device, (q, k, v), options)
    if not on_host:
        expected = reference.attention_with_lse(*arrays, rows=rows, **options)
    checks = []
    for kernel, out, lse in run_each_kernel(device, *arrays, layouts=layouts, **options):
        if rows is not None:
            out, lse = out[..., list(rows), :, :], lse[..., list(rows)]
        checks += [(out, expected[0], f"{kernel}: out:"), (lse, expected[1], f"{kernel}: lse:")]
    if all_accurate(checks):
        return
    failures = []
    for result, wanted, label in checks:
        try:
            assert_accurate(result, wanted, label)
        except AssertionError as failure:
            failures.append(str(failure))
    raise AssertionError("\n".join([call, *failures]))


def check_exactly(device, q, k, v, *, out, lse=None, **options):
    """Compares the results of NumPy inputs with `out` and `lse`, which broadcast."""
    __tracebackhide__ = True
    arrays, options = put_call(device, (q, k, v), options)
    for kernel, *results in run_each_kernel(device, *arrays, **options):
        for name, result, wanted in zip(("out", "lse"), results, (out, lse), strict=True):
            try:
                if wanted is not None:
                    assert_equal(result, wanted)
            except AssertionError as failure:
                raise AssertionError(f"{kernel}: {name}: {failure}") from None
