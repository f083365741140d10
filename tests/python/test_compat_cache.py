"""flash-attn's calls on a cache, against the float64 references on a dense copy."""

import inspect
import math

import numpy as np
import pytest

import treadle
from harness import CUDA, TorchDevice, assert_accurate, assert_equal, on_gpu, sample
from treadle import reference
from treadle.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

torch = pytest.importorskip("torch")

CAPACITY = 48
LENGTHS = [0, 45, 15]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return CUDA if request.param == "cuda" else TorchDevice("cpu")


def normal(device, *shape, seed):
    return device.put(sample((*shape, 64), "float16", seed=seed))


def int32(device, values):
    return device.put(np.array(values, np.int32))


def dense_caches(device):
    """NaN beyond each sequence."""
    caches = [normal(device, 3, CAPACITY, 2, seed=seed) for seed in (1, 2)]
    for cache in caches:
        for row, length in zip(cache, LENGTHS, strict=True):
            row[length:] = math.nan
    return caches


def stored_as(device, dense, layout):
    """(caches, their options, the index that gathers a dense copy). A layout may be a page size."""
    size = layout if isinstance(layout, int) else CAPACITY
    count = 3 * CAPACITY // size
    order = (
        np.arange(count) if layout == "dense" else np.random.default_rng(1).permutation(count) + 1
    )
    table = int32(device, order.reshape(3, -1))
    caches = [x.new_full((count + 2, size, *x.shape[2:]), math.nan) for x in dense]
    for cache, x in zip(caches, dense, strict=True):
        cache[table.flatten()] = x.reshape(count, size, *x.shape[2:])
    named = {"dense": {}, "indexed": {"cache_batch_idx": table[:, 0]}}
    return caches, named.get(layout, {"block_table": table}), table


each_layout = pytest.mark.parametrize("layout", ["dense", "indexed", 1, 3, 16])


def test_the_signature():
    absent = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
    wanted = {
        **dict.fromkeys(["q", "k_cache", "v_cache"], inspect.Parameter.empty),
        **dict.fromkeys([*absent.split(), "softmax_scale"]),
        **{"causal": False, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True},
        **{"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False},
    }
    found = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert [(parameter.name, parameter.default) for parameter in found] == list(wanted.items())


@each_layout
@pytest.mark.parametrize(
    ("causal", "window", "interleaved"),
    [(True, None, True), (False, None, False), (False, (7, 1), True)],
)
def test_appending_with_rotary_embedding(device, layout, causal, window, interleaved):
    q, k, v = (normal(device, 3, 3, heads, seed=seed) for seed, heads in enumerate((4, 2, 2), 3))
    angles = device.put(sample((CAPACITY, 16)))
    rotary = {"cos": angles.cos().half(), "sin": angles.sin().half(), "interleaved": interleaved}
    lengths, dense = int32(device, LENGTHS), dense_caches(device)
    caches, options, table = stored_as(device, dense, layout)
    original = q.clone()
    out = flash_attn_with_kvcache(
        *(q, *caches, k, v, rotary["cos"], rotary["sin"], lengths),
        **{"causal": causal, "window_size": window or (-1, -1), "rotary_interleaved": interleaved},
        **options,
    )
    assert_equal(q, original)
    assert_equal(lengths, LENGTHS)

    positions = int32(device, np.add.outer(LENGTHS, range(3)))
    new = int32(device, [[0], [1], [2]]), positions
    dense[0][new], dense[1][new] = treadle.rope(k, positions=positions, **rotary), v
    for cache, wanted in zip(caches, dense, strict=True):
        assert_equal(cache[table].flatten(1, 2), wanted)
        assert_equal(cache[-1], math.nan)
    q = treadle.rope(q, positions=positions if causal or window else positions[:, :1], **rotary)
    expected = reference.attention(q, *dense, kv_lengths=lengths + 3, causal=causal, window=window)
    assert_accurate(out, expected)


@each_layout
def test_options_and_lse_without_appending(device, layout):
    q, dense = normal(device, 3, 2, 4, seed=0), dense_caches(device)
    caches, options, _ = stored_as(device, dense, layout)
    lengths, starts = int32(device, LENGTHS), int32(device, [0, 17, 2])
    scoring = {"softcap": 4.0, "alibi_slopes": device.put(np.float32([0.5, 0.25, 0.1, 0]))}
    options |= {"cache_seqlens": lengths, "cache_leftpad": starts, "softmax_scale": 0.2, **scoring}
    out, lse = flash_attn_with_kvcache(q, *caches, **options, num_splits=2, return_softmax_lse=True)
    expected = reference.attention_with_lse(
        q, *dense, kv_lengths=lengths, kv_starts=starts, scale=0.2, **scoring
    )
    assert_accurate(out, expected[0])
    assert_equal(lse[0], math.inf)
    assert reference.to_numpy(expected[1].shares(lse))[1:].max() <= 1


@each_layout
@pytest.mark.parametrize("length", [None, 20])
def test_one_length_or_none(device, layout, length):
    q, *dense = (normal(device, 3, size, 2, seed=seed) for seed, size in enumerate((1, 48, 48)))
    caches, options, _ = stored_as(device, dense, layout)
    out = flash_attn_with_kvcache(q, *caches, cache_seqlens=length, **options)
    assert_accurate(out, reference.attention(q, *(x[:, :length] for x in dense)))


@each_layout
@pytest.mark.parametrize("length", [CAPACITY, -1])
def test_appending_to_a_full_sequence_spares_its_neighbours(device, layout, length):
    caches, options, _ = stored_as(device, dense_caches(device), layout)
    before, x = [cache.clone() for cache in caches], normal(device, 3, 1, 2, seed=0)
    with pytest.raises(treadle.InvalidValueError, match=r"slot|kv_lengths"):
        flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=length, **options)
        treadle.check()
    for cache, wanted in zip(caches, before, strict=True):
        assert_equal(cache, wanted)


@pytest.mark.parametrize("page_size", [1, 16])
def test_varlen_over_pages(device, page_size):
    q, dense = normal(device, 22, 4, seed=0), dense_caches(device)
    caches, options, _ = stored_as(device, dense, page_size)
    offsets = int32(device, [0, 0, 21, 22]), int32(device, np.cumsum([0, *LENGTHS]))
    out = flash_attn_varlen_func(q, *caches, *offsets, 21, 45, causal=True, **options)
    keys = [torch.cat([x[b, :length] for b, length in enumerate(LENGTHS)]) for x in dense]
    packing = {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    assert_accurate(out, reference.attention(q, *keys, causal=True, **packing))


@on_gpu
def test_a_graph_follows_the_lengths_on_the_device(device):
    x, dense = normal(device, 3, 1, 2, seed=0), dense_caches(device)
    caches, options, _ = stored_as(device, dense, 16)
    lengths = int32(device, LENGTHS)
    flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=lengths, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=lengths, **options)
        lengths += 1
    for _ in range(3):
        x.mul_(-1.5)
        for cache in dense:
            cache[int32(device, range(3)), lengths] = x[:, 0]
        graph.replay()
        assert_accurate(out, reference.attention(x, *dense, kv_lengths=lengths))


def test_bad_arguments_are_named():
    x, table = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, dtype=torch.int32)
    for options, message in [
        ({"k": x, "v": x}, "need all of k, v and cache_seqlens"),
        ({"rotary_cos": x[0, 0], "cache_seqlens": 0}, "need all of k, v and cache_seqlens"),
        ({"block_table": table, "cache_batch_idx": table[0]}, "cache_batch_idx is given with"),
        ({"k": x, "v": x, "cache_seqlens": 0, "block_table": table[:, :0]}, "cannot hold"),
    ]:
        with pytest.raises(treadle.InvalidValueError, match=message):
            flash_attn_with_kvcache(x, x.clone(), x.clone(), **options)
