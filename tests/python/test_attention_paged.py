"""Keys and values in pages: any page size and layout, every option, graphs and bad tables."""

from functools import partial

import numpy as np
import pytest

import treadle
from attention_batches import GARBAGE, Batch, check, put, unused
from attention_harness import check_exactly, inputs, offsets, serving_kernels, tokens
from attention_options import OPTIONS, Sizes, random_options
from harness import (
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    misaligned,
    padded,
)
from treadle import reference

each_page_size = pytest.mark.parametrize("page_size", [1, 3, 16, 24, 64, 256])

# Every paged call has lengths.
PAGED_OPTIONS = [name for name in OPTIONS if name != "kv_lengths"]


def int32(values):
    return np.array(values, np.int32)


@each_device
@each_page_size
def test_decoding(device, page_size):
    keys = [0, 1, page_size, page_size + 1, 2 * page_size - 1, 127, 128, 1300]
    check(device, **Batch.of(1, keys, 128, "bfloat16").paged(page_size))


@each_device
@each_page_size
@pytest.mark.parametrize("head_dim", [64, 128])
def test_prefills_among_decodes(device, page_size, head_dim):
    queries, keys = [1, 200, 0, 1, 17, 16, 129, 4, 30], [900, 200, 50, 0, 300, 16, 385, 65, 10]
    batch = Batch.of(queries, keys, head_dim, heads=4)
    check(device, **batch.paged(page_size, packed=True), causal=True)


@each_device
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_prefill(device, head_dim, causal):
    batch = Batch.of(260, [260, 515], head_dim, "bfloat16", heads=2, kv_heads=1)
    check(device, **batch.paged(16), causal=causal)


@each_device
def test_packed_rows_of_no_sequence_are_zero(device):
    call = Batch.of([1, 20, 3], [70, 90, 200]).paged(16, packed=True)
    spare = unused((5, *call["q"].shape[1:]), "float16")
    call["q"] = np.concatenate([spare[:2], call["q"], spare])
    call["cu_seqlens_q"] += 2
    check(device, **call, causal=True)


# ---- Layouts -------------------------------------------------------------------------------------


def head_major(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)


def fused(k, v, axis):
    return np.moveaxis(np.stack([k, v], axis), axis, 0)


LAYOUTS = {
    "head-major": lambda k, v: (head_major(k), head_major(v)),
    "only v head-major": lambda k, v: (k, head_major(v)),
    "k and v in one page": partial(fused, axis=1),
    "k and v in one row": partial(fused, axis=3),
    "padded rows": lambda k, v: (padded(k), padded(v, 24)),
    "misaligned": lambda k, v: (misaligned(k), misaligned(v, 3)),
    "channels first": lambda k, v: (np.asfortranarray(k), np.asfortranarray(v)),
}


@each_device
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("page_size", [3, 64])
def test_layouts_of_pages(device, layout, page_size):
    call = Batch.of([1, 5, 70], [400, 64, 150]).paged(page_size, packed=True)
    call["k"], call["v"] = layout(call["k"], call["v"])
    check(device, **call, causal=True)


@each_device
def test_strided_table_and_lengths(device):
    call = Batch.of([2, 2, 33], [300, 17, 100]).paged(16, packed=True)
    call["page_table"] = np.asfortranarray(call["page_table"])
    call["kv_lengths"] = call["kv_lengths"].repeat(3)[::3]
    check(device, **call)


@each_device
def test_sequences_share_pages(device):
    call = Batch.of(1, [200, 200, 200]).paged(16)
    call["page_table"] = np.broadcast_to(call["page_table"][:1], call["page_table"].shape)
    check(device, **call | {"kv_lengths": int32([200, 33, 160])})


@each_device
@pytest.mark.parametrize("queries", [1, 40])
def test_a_length_that_fills_the_table(device, queries):
    call = Batch.of(queries, [96, 96]).paged(24)
    check(device, **call | {"page_table": call["page_table"][:, :4].copy()})


@each_device
def test_no_pages_and_no_entries(device):
    q, k, v = inputs(1, 16, batch=2)
    call = {"kv_lengths": int32([0, 0]), "out": 0, "lse": -np.inf}
    check_exactly(device, q, k[:0], v[:0], page_table=GARBAGE.reshape(2, 2), **call)
    check_exactly(device, q, k, v, page_table=np.empty((2, 0), np.int32), **call)


# ---- Options -------------------------------------------------------------------------------------


def check_options(device, batch, names, page_size, packed, seed, **more):
    heads = batch.q.shape[1]
    rooms = batch.queries if packed else np.full_like(batch.queries, batch.queries.max())
    options = random_options(names, Sizes(heads, rooms, batch.keys), seed)
    if "q_lengths" in options:
        options["q_lengths"] = np.minimum(options["q_lengths"], batch.queries)
    call = batch.paged(page_size, packed=packed, kv_starts=options.get("kv_starts"), seed=seed)
    check(device, **call | options | more)


@each_device
@pytest.mark.parametrize("name", PAGED_OPTIONS)
def test_each_option(device, name):
    batch = Batch.of([1, 5, 16, 40, 1], [700, 130, 64, 200, 3])
    check_options(device, batch, [name], 16, True, seed=len(name))


@each_device
@pytest.mark.parametrize("seed", range(48))
def test_options_together(device, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    sequences, kv_heads = pick(1, 3, 5), pick(1, 2, 3)
    queries = random.integers(0, pick(2, 5, 17, 70), sequences)
    keys = random.integers(0, pick(20, 300, 1200), sequences)
    batch = Batch.of(
        np.maximum(queries, np.arange(sequences) == 0),
        np.maximum(keys, np.arange(sequences) == 0),
        pick(32, 64, 64, 96, 128, 128, 256),
        pick("float16", "bfloat16"),
        heads=kv_heads * pick(1, 3, 4, 8),
        kv_heads=kv_heads,
    ).stored(pick("plain", "plain", "plain", "int8 rotated", "int4", "fp8 per-tensor"))
    names = [name for name in PAGED_OPTIONS if random.random() < 0.3]
    more = {"num_splits": pick(None, None, 1, 3, 16), "batch_invariant": pick(False, False, True)}
    check_options(device, batch, names, pick(1, 3, 16, 24, 64), pick(False, True), seed, **more)


# ---- Hard cases ----------------------------------------------------------------------------------


@each_device
@pytest.mark.parametrize("queries", [1, 20])
def test_the_tail_of_a_page_is_not_read(device, queries):
    k, v = (unused((8, 16, 1, 64), "float16") for _ in "kv")
    k[5, :2], v[5, :2] = 0, tokens([1, 3])[0]
    call = {"page_table": int32([[5, 0, 1, 2]]), "kv_lengths": int32([2])}
    check_exactly(device, tokens([0] * queries), k, v, **call, out=2)


@each_device
@pytest.mark.huge
@pytest.mark.parametrize("queries", [1, 20])
def test_a_page_beyond_2_to_the_31_elements(device, queries):
    shape, dtype = (65537, 256, 2, 64), device.dtype("float16")
    if device.is_gpu:
        cache = device.torch.empty(shape, dtype=dtype, device=device.name)
    else:
        cache = np.empty(shape, dtype)
    k, v = cache[:, :, :1], cache[:, :, 1:]
    k[0], v[0], k[65536], v[65536] = 0, 1, 0, 5
    q, table, lengths = device.put(tokens([0] * queries), int32([[65536]]), int32([1]))
    options = {"page_table": table, "kv_lengths": lengths}
    for kernel in serving_kernels(q, k, v, **options):
        assert_equal(treadle.attention(q, k, v, kernel=kernel, **options), 5)


def captured(device, run):
    """A function that repeats `run`: on a GPU, by replaying a graph of it."""
    if not device.is_gpu:
        return run
    graph = device.torch.cuda.CUDAGraph()
    with device.torch.cuda.graph(graph):
        run()
    return graph.replay


@each_device
@pytest.mark.parametrize("storage", ["plain", "int8 rotated"])
def test_replays_read_new_lengths_and_tables(device, storage):
    steps = [
        ([1, 1, 1, 1], [5, 0, 9, 1]),
        ([1, 60, 0, 4], [2000, 700, 30, 64]),
        ([16, 1, 1, 17], [16, 1999, 1200, 17]),
        ([0, 0, 1, 0], [0, 0, 2048, 0]),
    ]
    whole = Batch.of([80, 0, 0, 0], [2048] * 4, 128).stored(storage)
    host = whole.paged(16, packed=True) | {"causal": True}
    pages = host["page_table"][:, :128].ravel()
    arrays, options = put(device, host)
    kernels = [None, *serving_kernels(*arrays, **options)]
    outs = device.outputs_like(host["q"], len(kernels))
    replays = [
        captured(device, partial(treadle.attention, *arrays, out=out, kernel=kernel, **options))
        for kernel, out in zip(kernels, outs, strict=True)
    ]

    for seed, (queries, keys) in enumerate(steps):
        host["page_table"][:, :128] = np.random.default_rng(seed).permutation(pages).reshape(4, -1)
        host |= {"cu_seqlens_q": offsets(queries), "kv_lengths": int32(keys)}
        for name in ("page_table", "cu_seqlens_q", "kv_lengths"):
            options[name][...] = device.put(host[name])
        expected = reference.attention(**host)
        for kernel, out, replay in zip(kernels, outs, replays, strict=True):
            out[...] = np.nan
            replay()
            assert_accurate(out, expected, f"{kernel}: step {seed}:")


# ---- Bad tables and lengths ----------------------------------------------------------------------


def check_fault(device, good, bad, message):
    """The last sequence of `bad` is at fault, and the others are those of `good`."""
    arrays, options = put(device, bad)
    kernels = serving_kernels(*arrays, **options)
    expected = reference.attention(**good)
    for kernel, out in zip(kernels, device.outputs_like(bad["q"], len(kernels)), strict=True):
        with pytest.raises(treadle.InvalidValueError, match=message):
            treadle.attention(*arrays, out=out, kernel=kernel, **options)
            treadle.check()
        treadle.check()
        if device.is_gpu:
            assert (expected.shares(out)[:-1] <= 1).all(), kernel
        else:
            assert_untouched(out)


@each_device
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("page_size", "entry", "page"),
    [(16, 0, -1), (16, 18, "pages"), (1, 150, 2**31 - 1), (256, 1, -(2**31))],
)
def test_a_bad_page_is_reported(device, queries, page_size, entry, page):
    good = Batch.of(queries, [100, 300]).paged(page_size)
    table = good["page_table"].copy()
    table[1, entry] = len(good["k"]) if page == "pages" else page
    check_fault(device, good, good | {"page_table": table}, "page_table")


@each_device
def test_a_bad_page_of_a_quantized_cache_is_reported(device):
    good = Batch.of(1, [100, 300]).stored("int4").paged(16)
    table = good["page_table"].copy()
    table[1, 7] = 1 << 30
    check_fault(device, good, good | {"page_table": table}, "page_table")


@each_device
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("length", [-1, 129, 2**31 - 1])
def test_a_length_past_the_table_is_reported(device, queries, length):
    good = Batch.of(queries, [100, 128]).paged(16)
    good["page_table"] = good["page_table"][:, :8].copy()
    check_fault(device, good, good | {"kv_lengths": int32([100, length])}, "kv_lengths")


@each_device
def test_a_mask_shorter_than_a_sequence_is_reported(device):
    good = Batch.of(1, [100, 128]).paged(16)
    check_fault(device, good, good | {"mask": np.ones(127, bool)}, "too short")


GOOD = Batch.of(1, [20, 40]).paged(16)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"kv_lengths": None}, ValueError, "page_table is given without kv_lengths"),
        ({"page_table": np.zeros((2, 5), np.int64)}, TypeError, "page_table is int64, but must be"),
        ({"page_table": int32([0, 1])}, ValueError, r"page_table has shape \[2\], but must be"),
        ({"page_table": int32([[0] * 5])}, ValueError, "page_table has .* for a batch of 2"),
        ({"page_table": int32([[1] * 3, [1, 1, 8]])}, ValueError, r"page_table\[1, 2\] is 8, .* 8"),
        ({"kv_lengths": int32([0, 81])}, ValueError, r"kv_lengths\[1\] is 81, .* 80 tokens"),
        ({"k": GOOD["k"][0]}, ValueError, r"k has .* must be \[pages, page size, heads, head size"),
        ({"k": GOOD["k"][:, :0]}, ValueError, "k has .* a page must have a row"),
        ({"v": GOOD["v"][:, :8]}, ValueError, "v has shape .* must match k's"),
        ({"mask": np.ones((2, 40), bool)}, ValueError, "mask has shape .* does not broadcast"),
        ({"num_splits": 129}, ValueError, "num_splits is 129, but must be from 1 to 128"),
        ({"num_splits": -1}, ValueError, "num_splits is -1"),
        ({"num_splits": 1.5}, TypeError, "num_splits cannot be used"),
        (
            {
                "q": GOOD["q"][:, 0],
                "cu_seqlens_q": offsets([1, 1]),
                "cu_seqlens_k": offsets([1, 1]),
            },
            ValueError,
            "cu_seqlens_k is given with page_table",
        ),
    ],
)
def test_messages(change, kind, message):
    with pytest.raises(kind, match=f"^attention: {message}") as caught:
        treadle.attention(**GOOD | change)
    assert isinstance(caught.value, treadle.Error)


def test_out_may_not_overlap_the_table():
    memory = np.ones(GOOD["q"].size // 2, np.int32)
    out = memory.view(np.float16).reshape(GOOD["q"].shape)
    with pytest.raises(ValueError, match=r"out .*page_table"):
        treadle.attention(**GOOD | {"page_table": memory.reshape(2, -1)}, out=out)


def test_the_cpu_reads_no_entry_that_a_window_hides():
    good = Batch.of([1, 30], [200, 200]).paged(16, packed=True) | {"window": (50, 0)}
    table = good["page_table"].copy()
    table[0, :9] = table[1, :7] = -1
    assert_accurate(treadle.attention(**good | {"page_table": table}), reference.attention(**good))
