"""`cache_append` against float64, for every kernel and format."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import treadle
from calls import assert_follows_the_current_stream, assert_refused
from harness import (
    CPU,
    DTYPES,
    assert_accurate,
    assert_equal,
    each_device,
    each_dtype,
    each_kernel,
    on_gpu,
    sample,
)
from layouts import stored, vast
from treadle import QuantizedKV, reference

FORMATS = ("int8", "int4", "fp8", "fp8 by tensor")
UNWRITTEN = 0xFF  # in every byte: NaN in all the float types

each_append_kernel = each_kernel("cache_append")
each_format = pytest.mark.parametrize("format", FORMATS)
each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def blank(shape, dtype, layout="dense"):
    """[pages, page size, heads, channels], with unwritten bytes between, before and behind."""
    pages, rows, heads, channels = shape
    gaps = {"dense": 0, "head-major": 0, "padded": 16, "misaligned": 1, "spread": channels}[layout]
    sizes = (heads, rows) if layout == "head-major" else (rows, heads)
    memory = np.empty((pages + 2, *sizes, channels + gaps), dtype)
    memory.view(np.uint8)[...] = UNWRITTEN
    view = memory[1:-1, ..., ::2] if layout == "spread" else memory[1:-1, ..., gaps:]
    return view.swapaxes(1, 2) if layout == "head-major" else view


def new_cache(device, shape, format, *, rotated=False, layout="dense", scale=0.25):
    """`format` is one of `FORMATS`, or a dtype."""
    if format not in FORMATS:
        return device.put(blank(shape, format, layout))
    *outer, channels = shape
    width = channels // 2 if format == "int4" else channels
    values = blank((*outer, width), np.int8 if format == "int8" else np.uint8, layout)
    scales = blank((*outer, channels // 32), np.float16, layout)
    scales = np.float32([scale]) if format == "fp8 by tensor" else scales
    return QuantizedKV(*device.put(values, scales), format.split()[0], rotated)


def written_parts(cache):
    if not isinstance(cache, QuantizedKV):
        return [cache]
    return [cache.values, cache.scales][: 2 if cache.scales.ndim == 4 else 1]


def memory_behind(device, view):
    """All the bytes of its buffer, which `device.put` made."""
    if device is CPU:
        return view.base
    whole = device.torch.empty(0, dtype=device.torch.uint8, device=view.device)
    return device.get(whole.set_(view.untyped_storage()))


def assert_written_only(device, cache, slots):
    """No byte has changed but those of these slots, in the cache or around it."""
    for part in written_parts(cache):
        if 0 not in part.shape:
            rows = device.get(part)[np.divmod(np.array(slots, int), part.shape[1])]
            inside = np.count_nonzero(np.ascontiguousarray(rows).view(np.uint8) != UNWRITTEN)
            assert np.count_nonzero(memory_behind(device, part) != UNWRITTEN) == inside


def tables(rows, pairs, dtype="float32"):
    angles = sample((rows, pairs), seed=7)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def draw_slots(shape, capacity, dtype=np.int32):
    """All different, and one in four negative."""
    slots = np.random.default_rng(0).permutation(capacity)[: np.prod(shape, dtype=int)]
    slots[2::4] = -1 - slots[2::4]
    return slots.astype(dtype).reshape(shape)


def check(device, kernel, k, v, caches, slots, q=None, angles=None, positions=None, **options):
    """Holds one call to the reference. False if the kernel declines."""
    is_kept = slots >= 0
    kept, rotary = slots[is_kept], {}
    if angles is not None:
        rotary = {"cos": angles[0], "sin": angles[1], "positions": positions, **options}
        options |= {name: device.put(rotary[name]) for name in ("cos", "sin", "positions")}
    arguments = *device.put(k, v), *caches, device.put(slots)
    options["q"] = device.put(q)
    if treadle.explain("cache_append", *arguments, **options).refusals[kernel]:
        assert kernel == "cuda_dense"
        return False
    assert treadle.cache_append(*arguments, **options, kernel=kernel) is None
    treadle.check()

    hosted = [on_host(device, cache) for cache in caches]
    both = reference.cache_append(k, v, *hosted, **rotary)
    for name, expected, cache, copy in zip("kv", both, caches, hosted, strict=True):
        expected = replace(
            expected, exact=expected.exact[is_kept], allowed=expected.allowed[is_kept]
        )
        assert expected.error(reference.read_slots(copy, kept)) <= 1, f"{name} of {k.shape}"
        assert_written_only(device, cache, kept)
    if q is not None:
        assert_accurate(device.get(options["q"]), reference.rope(q, **rotary))
    return True


def on_host(device, cache):
    if not isinstance(cache, QuantizedKV):
        return device.get(cache)
    return replace(cache, values=device.get(cache.values), scales=device.get(cache.scales))


def stored_rows(device, kernel, rows, format, dtype="float16", **options):
    """The cache, on the host, after each of `rows` has gone to a page of its own as k and as v."""
    x = device.put(np.array(rows).astype(dtype)[:, None])
    caches = [new_cache(device, (len(x), 1, *x.shape[1:]), format, **options) for _ in "kv"]
    slots = device.put(np.arange(len(x)))
    treadle.cache_append(x, x, *caches, slots, kernel=kernel)
    k_cache, v_cache = (on_host(device, cache) for cache in caches)
    assert_equal(k_cache.values, v_cache.values)
    return k_cache


@each_append_kernel
@each_dtype
@each_pairing
def test_plain_caches(device, kernel, dtype, interleaved):
    for head_dim, value_dim, pairs in [(64, 64, 32), (80, 8, 16), (528, 16, 264), (59, 3, 17)]:
        q, k = (sample((2, 5, heads, head_dim), dtype, "outliers", seed=heads) for heads in (6, 3))
        v = sample((2, 5, 3, value_dim), dtype)
        for table_dtype in DTYPES if head_dim == 64 else ["float32"]:
            caches = [new_cache(device, (4, 3, 3, x.shape[-1]), dtype) for x in (k, v)]
            slots, angles = draw_slots((2, 5), 12), tables(5, pairs, table_dtype)
            served = check(device, kernel, k, v, caches, slots, q, angles, interleaved=interleaved)
            assert served or head_dim % 8


@each_append_kernel
@each_format
@pytest.mark.parametrize("rotated", [False, True], ids=["", "rotated"])
def test_quantized_caches(device, kernel, format, rotated):
    for dtype, head_dim, angles, interleaved in [
        ("float16", 128, tables(37, 64), False),
        ("bfloat16", 96, tables(37, 24), True),
        ("bfloat16", 32, None, False),
    ]:
        k, v = (sample((37, 3, size), dtype, "outliers", seed=size) for size in (head_dim, 64))
        options = {"rotated": rotated, "layout": "head-major"}
        caches = [new_cache(device, (8, 5, *x.shape[1:]), format, **options) for x in (k, v)]
        slots = draw_slots(37, 40, np.int64)
        assert check(device, kernel, k, v, caches, slots, None, angles, interleaved=interleaved)


@each_append_kernel
@each_pairing
def test_keys_and_queries_get_the_bits_that_rope_gives(device, kernel, interleaved):
    fused = sample((2, 700, 3, 2, 48), "bfloat16")
    qkv, cos, sin, positions = device.put(fused, *tables(9, 16), np.int32([[8], [3]]))
    q, k, v = (qkv[:, :, part] for part in range(3))
    options = {"positions": positions, "interleaved": interleaved, "kernel": kernel}
    turned_q, turned_k = (treadle.rope(x, cos, sin, **options) for x in (q, k))
    caches = [new_cache(device, k.shape, "bfloat16") for _ in "kv"]
    slots = device.put(np.arange(1400, dtype=np.int32).reshape(2, 700))
    treadle.cache_append(k, v, *caches, slots, q=q, cos=cos, sin=sin, **options)
    for result, wanted in zip([q, *caches], [turned_q, turned_k, v], strict=True):
        assert_equal(result, wanted)
    assert_equal(qkv[:, :, 1:], fused[:, :, 1:])


@each_append_kernel
@each_format
def test_every_kernel_writes_the_same_bytes(device, kernel, format):
    rows = sample((200, 96), distribution="outliers") * np.geomspace(1e-9, 1e6, 200)[:, None]
    ours = stored_rows(device, kernel, rows, format, "bfloat16", rotated=True)
    theirs = stored_rows(CPU, "vector_baseline", rows, format, "bfloat16", rotated=True)
    assert_equal(ours.values, theirs.values)
    assert_equal(ours.scales, theirs.scales)


@each_append_kernel
def test_the_bytes_of_the_integer_formats(device, kernel):
    cache = stored_rows(device, kernel, [[-254, 1, 3, 5, 100] + [0] * 27], "int8")
    assert_equal(cache.scales, 2)
    assert_equal(cache.values, [-127, 0, 2, 2, 50] + [0] * 27)
    for sign in (1, -1):
        cache = stored_rows(
            device, kernel, [sign * np.array([-16, 2, 15.5, -6] + [0] * 28)], "int4"
        )
        assert_equal(cache.scales, 2 * sign)
        assert_equal(cache.values, [0x90, 0x5F] + [0x88] * 14)


@each_append_kernel
def test_fp8_rounds_every_float16_as_ml_dtypes_does(device, kernel):
    rows = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 256)
    cache = stored_rows(device, kernel, rows, "fp8 by tensor", scale=1)
    with np.errstate(invalid="ignore"):
        wanted = rows.astype(np.float32).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    assert_equal(reference.dequantize(cache)[:, 0, 0], wanted.astype(np.float32))


@each_append_kernel
@each_format
def test_large_values_saturate_within_float16(device, kernel, format):
    peaks = np.array([65504, -65504, 1e30, -1e30, np.inf, -np.inf])
    rows = np.pad(peaks[:, None], [(0, 0), (0, 31)])
    decoded = reference.dequantize(
        stored_rows(device, kernel, rows, format, "bfloat16", scale=1000)
    )
    shares = decoded[:, 0, 0, 0] / np.copysign(65504, peaks)
    assert ((shares > 0.97) & (shares <= 1)).all()
    assert_equal(decoded[..., 1:], 0)


@each_append_kernel
@each_format
def test_zeros_stay_and_nan_spoils_only_its_group(device, kernel, format):
    rows = np.zeros((2, 96))
    rows[0, 37], rows[1, 63] = np.nan, -np.nan
    for rotated in (False, True):
        decoded = reference.dequantize(stored_rows(device, kernel, rows, format, rotated=rotated))
        assert np.isnan(decoded[:, 0, 0][np.isnan(rows)]).all()
        assert_equal(decoded[..., :32], 0)
        assert_equal(decoded[..., 64:], 0)


@each_append_kernel
@pytest.mark.parametrize("format", FORMATS[:3])
def test_values_whose_scale_is_subnormal(device, kernel, format):
    x = sample((40, 1, 32)) * np.geomspace(1e-9, 1e-1, 40)[:, None, None]
    caches = [new_cache(device, (40, 1, 1, 32), format) for _ in "kv"]
    assert check(device, kernel, *[x.astype("bfloat16")] * 2, caches, np.arange(40))


@each_append_kernel
@settings(max_examples=40, suppress_health_check=[HealthCheck.differing_executors])
@given(data=st.data())
def test_any_layout(device, kernel, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    def lay_out(array, **options):
        return data.draw(stored(array, not device.is_gpu, **options))

    tokens = tuple(data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=2)))
    dtype, heads, head_dim = choose("float16", "bfloat16"), choose(1, 3), choose(32, 96)
    k, v = (lay_out(sample((*tokens, heads, size), dtype, seed=size)) for size in (head_dim, 64))
    page_size = choose(1, 3, 16)
    caches = [
        new_cache(
            device,
            (-(-16 // page_size), page_size, *x.shape[-2:]),
            choose(dtype, *FORMATS),
            rotated=choose(False, True),
            layout=choose("dense", "head-major", "padded", "misaligned", "spread"),
        )
        for x in (k, v)
    ]
    slots = np.asfortranarray(draw_slots(tokens, 16, choose(np.int32, np.int64)))
    if choose(False, True):
        check(device, kernel, k, v, caches, slots)
        return
    q = lay_out(sample((*tokens, 2, head_dim), dtype, seed=1), may_broadcast=False)
    angles = [lay_out(table) for table in tables(6, choose(0, 1, 3, 8, 16), choose(*DTYPES))]
    positions = choose(None, slots % 6, np.array(5))
    positions = None if positions is None else positions.astype(np.int32)
    check(
        device, kernel, k, v, caches, slots, q, angles, positions, interleaved=choose(False, True)
    )


@each_append_kernel
@pytest.mark.huge
def test_a_page_stride_of_2_to_the_30(device, kernel):
    memory = vast(device, (5, 1, 1, 1 << 30))
    memory[..., :32] = 7
    x, slots = device.put(np.ones((1, 1, 16), np.float16), np.int32([4]))
    treadle.cache_append(x, x, memory[..., :16], memory[..., 16:32], slots, kernel=kernel)
    assert_equal(memory[4, ..., :32], 1)
    assert_equal(memory[:4, ..., :32], 7)


@each_append_kernel
@pytest.mark.parametrize("format", ["float16", "int4"])
@pytest.mark.parametrize("bad", [np.int32(6), np.int32(2**31 - 1), np.int64(2**32)])
def test_appending_to_a_full_cache_is_reported(device, kernel, format, bad):
    x, slots = device.put(sample((2, 1, 32), "float16"), np.array([5, bad], bad.dtype))
    caches = [new_cache(device, (2, 3, 1, 32), format) for _ in "kv"]
    message = "slot past the end" if device.is_gpu else f"holds {bad}, but the cache has 6 slots"
    with pytest.raises(treadle.InvalidValueError, match=message):
        treadle.cache_append(x, x, *caches, slots, kernel=kernel)
        treadle.check()
    for cache in caches:
        assert_written_only(device, cache, [5] if device.is_gpu else [])
    treadle.check()


@each_device
def test_a_cache_without_pages_takes_only_negative_slots(device):
    x, cache = device.put(sample((1, 1, 8)), np.empty((0, 4, 1, 8), np.float32))
    treadle.cache_append(x, x, cache, cache, device.put(np.int32([-1])))
    with pytest.raises(treadle.InvalidValueError, match="slot"):
        treadle.cache_append(x, x, cache, cache, device.put(np.int32([0])))
        treadle.check()


@each_append_kernel
@pytest.mark.parametrize("bad", [-1, 4])
def test_a_position_outside_the_table_is_reported(device, kernel, bad):
    x, slots, cos, sin = device.put(sample((1, 1, 16)), np.int32([0]), *tables(4, 8))
    caches = [new_cache(device, (1, 1, 1, 16), "float32") for _ in "kv"]
    options = {"cos": cos, "sin": sin, "positions": device.put(np.int32([bad]))}
    with pytest.raises(treadle.InvalidValueError, match="positions"):
        treadle.cache_append(x, x, *caches, slots, **options, kernel=kernel)
        treadle.check()
    assert_written_only(device, caches[0], [])


@on_gpu
def test_streams_and_graphs(device):
    x, slots = device.put(sample((4, 2, 24)), np.int32([3, 0, 1, 2]))
    caches = device.outputs_like(np.empty((2, 2, 2, 24), np.float32), 2)
    assert_follows_the_current_stream(
        device, lambda: treadle.cache_append(x, x, *caches, slots), x, caches[1], 1
    )


def test_a_compiled_function_changes_the_cache():
    torch = pytest.importorskip("torch")

    def step(q, k, cache):
        treadle.cache_append(k + 1, k * 2, cache[0], cache[1], torch.tensor([2]))
        return treadle.attention(q.transpose(1, 2), cache[0], cache[1]), cache.sum()

    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 8)
    eager, compiled = torch.zeros(2, 2, 1, 4, 2, 8)
    results = torch.compile(step, backend="aot_eager")(q, k, compiled)
    for result, wanted in zip(results, step(q, k, eager), strict=True):
        assert torch.equal(result, wanted)
        assert result.stride() == wanted.stride()
    assert torch.equal(compiled[1, 0, 2], 2 * k[0])


def test_bad_arguments_are_named():
    x, (cos, sin) = sample((3, 2, 32), "float16"), tables(3, 4)
    cache, other = np.zeros((2, 4, 2, 2, 32), np.float16)
    int8 = new_cache(CPU, cache.shape, "int8")
    good = {"k": x, "v": x, "k_cache": cache, "v_cache": other, "slots": np.int32([0, 1, 2])}
    rotary = {"cos": cos, "sin": sin}
    ranks = "[batch, tokens, heads, head size] or [tokens, heads, head size]"
    layout = "[pages, page size, heads, head size]"
    cases = [
        (ValueError, f"k has shape [2, 32], but must be {ranks}", {"k": x[0]}),
        (ValueError, "v has shape [3, 1, 32], but must have [3, 2, 32]", {"v": x[:, :1]}),
        (TypeError, "v is float32, but must be float16 as k is", {"v": x.astype("f")}),
        (ValueError, f"k_cache has shape [2, 2, 32], but must be {layout}", {"k_cache": cache[0]}),
        (
            TypeError,
            "v_cache is float32, but must be float16 as v is",
            {"v_cache": other.astype("f")},
        ),
        (
            ValueError,
            "k_cache has 2 heads of size 8, but k has 2 of size 32",
            {"k_cache": cache[..., :8]},
        ),
        (
            ValueError,
            "v_cache has 3 pages of 2 slots, but k_cache has 4 of 2",
            {"v_cache": other[1:]},
        ),
        (TypeError, "slots is float32, but must be int32 or int64", {"slots": cos[:, 0]}),
        (ValueError, "slots has shape [1], but must have [3]", {"slots": np.int32([0])}),
        (ValueError, "q is given, but needs both cos and sin", {"q": x.copy()}),
        (ValueError, "cos is given, but needs both cos and sin", {"cos": cos}),
        (ValueError, "q has shape [2, 2, 32], but must have [3, 2, 32]", {"q": x[1:], **rotary}),
        (ValueError, "k has 3 tokens, but cos has only 2 rows", {"cos": cos[1:], "sin": sin[1:]}),
        (ValueError, "q overlaps k", {"q": x, **rotary}),
        (ValueError, "k_cache overlaps v_cache", {"v_cache": cache}),
        (
            ValueError,
            "k_cache.scales overlaps v_cache.scales",
            {"k_cache": int8, "v_cache": replace(int8, values=int8.values.copy())},
        ),
        (ValueError, "k_cache is read-only", {"k_cache": np.broadcast_to(cache, cache.shape)}),
    ]
    for kind, message, changes in cases:
        assert_refused(kind, message, treadle.cache_append, **good | changes)
