"""Attention's options on inputs whose results are known without the reference."""

import numpy as np
import pytest

import treadle
from attention_harness import (
    check,
    check_exactly,
    inputs,
    offsets,
    put_call,
    run_each_kernel,
    serving_kernels,
    tokens,
)
from harness import assert_accurate, assert_equal, each_device, each_dtype, on_gpu
from treadle import reference
from treadle.reference.scoring import dropout_keeps, philox

NAN, INF = np.nan, np.inf


def ints(*values):
    return np.array(values, np.int32)


def means(values, queries=None):
    """q, k and v for which each result is the mean of the visible values."""
    return tokens([0] * (queries or len(values))), tokens([0] * len(values)), tokens(values)


@each_device
@pytest.mark.parametrize(
    "options",
    [
        {"mask": np.array([[True, True], [False, False]])},
        {"bias": np.array([[0, 0], [-INF, -INF]], np.float16)},
        {"block_mask": np.array([[1], [0]], np.uint8), "block_size": (1, 2)},
        {"q_lengths": ints(1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_row_that_is_all_hidden_gives_zero(device, options):
    check_exactly(device, *means([1, 3]), out=tokens([2, 0]), **options)
    check(device, *means([1, 3]), **options)


@each_device
def test_right_padding(device):
    lengths = {"q_lengths": ints(2), "kv_lengths": ints(2)}
    check_exactly(
        device, *means([1, 3, NAN, NAN]), out=tokens([1, 2, 0, 0]), causal=True, **lengths
    )


@each_device
@pytest.mark.parametrize("start", [0, 1, 63, 126])
@pytest.mark.parametrize("queries", [1, 130])
def test_two_keys_in_a_cache_of_nan(device, start, queries):
    q, k, v = tokens([0] * queries), tokens([NAN] * 128), tokens([NAN] * 128)
    k[:, start : start + 2], v[:, start : start + 2] = 0, tokens([1, 3])
    starts = {"kv_starts": ints(start)} if start else {}
    check_exactly(device, q, k, v, out=2, kv_lengths=ints(start + 2), **starts)


@each_device
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"causal": True, "window": (1, None)}, [1, 1.5, 2.5]),
        ({"window": (0, 0)}, [1, 2, 3]),
        ({"window": (0, 1)}, [1.5, 2.5, 3]),
        ({"window": (2**62, 2**63 - 1)}, [2, 2, 2]),
        ({"causal": True, "window": (None, 2)}, [1, 1.5, 2]),
        ({"causal": True, "k_offset": 1}, [0, 1, 1.5]),
        ({"causal": True, "q_offset": 10**9}, [2, 2, 2]),
        ({"causal": True, "k_offset": 10**9}, [0, 0, 0]),
        ({"window": (10**9, 0), "q_offset": 10**9}, [2, 2.5, 3]),
        ({"kv_starts": ints(1), "causal": True}, [0, 2, 2.5]),
        ({"kv_starts": ints(3), "kv_lengths": ints(2)}, [0, 0, 0]),
    ],
    ids=str,
)
def test_bands(device, options, wanted):
    check_exactly(device, *means([1, 2, 3]), out=tokens(wanted), **options)


@each_device
def test_a_sink_is_a_key_without_a_value(device):
    sinks = np.zeros(1, np.float32)
    check_exactly(device, *means([1, 3, 4], 1), out=2, sinks=sinks)
    check_exactly(device, *means([1, 3], 1), out=2, sinks=sinks - INF)
    check_exactly(device, *means([1, 3], 1), out=0, sinks=sinks + 1e30)
    # A row that sees no key has its sink, and padding has nothing.
    check(device, *means([1], 4), causal=True, sinks=sinks + 3, q_lengths=ints(3))


@each_device
@each_dtype
@pytest.mark.parametrize("queries", [1, 70])
def test_the_lowest_finite_bias_hides_only_beside_a_higher_one(device, dtype, queries):
    # Transformers' masks use it in place of -inf.
    lowest = np.nextafter(np.array(-INF, dtype), np.array(0, dtype))
    arrays = means([1, 3] * 100, queries)
    check_exactly(device, *arrays, out=2, bias=np.full(200, lowest, dtype))
    check_exactly(device, *arrays, out=3, bias=np.array([lowest] * 199 + [0], dtype))


@each_device
@pytest.mark.parametrize(
    "options",
    [{"mask": np.array([True, False, True])}, {"bias": np.array([0, -INF, 0], np.float16)}],
    ids=["mask", "bias"],
)
@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_hidden_key_may_hold_anything(device, options, poison):
    q, k, v = tokens([1] * 20), tokens([0, poison, 0]), tokens([1, 9, 3])
    check_exactly(device, q, k, v, out=2, **options)


@each_device
@pytest.mark.parametrize("softcap", [1e-3, 1e4, 1e20])
def test_extreme_softcaps(device, softcap):
    check(device, *inputs(70, 130, dtype="float32"), softcap=softcap)


def kept(device, kernel, queries, keys, **options):
    """bool [2, 3, queries, keys]: which weights a call keeps, read through one-hot values."""
    q, k = (np.zeros((2, rows, 3, 128), np.float16) for rows in (queries, keys))
    v = np.ascontiguousarray(np.broadcast_to(np.eye(keys, 128, dtype=np.float16)[:, None], k.shape))
    arrays, options = put_call(device, (q, k, v), options)
    if kernel not in serving_kernels(*arrays, **options):
        return None
    out = treadle.attention(*arrays, kernel=kernel, **options)
    return device.get(out).swapaxes(1, 2)[..., :keys] != 0


@each_device
@pytest.mark.parametrize(
    ("queries", "q_offset", "k_offset"),
    [(200, 0, 0), (1, 5, 0), (3, 0, 77), (70, 10**9, 96), (70, 3, 13)],
)
def test_dropout_follows_from_the_seed_and_the_place(device, queries, q_offset, k_offset):
    seed = -0x123456789ABCDEF
    places = np.arange(queries) + q_offset, np.arange(125) + k_offset
    wanted = dropout_keeps(0.3, seed, np.arange(2), 3, *places)
    options = {"dropout": 0.3, "q_offset": q_offset, "k_offset": k_offset}
    for kernel in treadle.kernels("attention", device.name):
        for given in (seed, seed + 2**64, np.array([seed])):
            got = kept(device, kernel, queries, 125, seed=given, **options)
            assert got is None or np.array_equal(got, wanted), kernel


def test_the_references_philox_gives_random123s_answer():
    words = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0x299F31D0A4093822)
    assert [int(word) for word in words] == [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A]


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently(rate):
    drops = ~dropout_keeps(rate, 1, np.arange(2), 2, np.arange(500), np.arange(512))
    assert abs(drops.mean() - rate) < 4 * np.sqrt(rate / drops.size)
    for axis in range(4):
        pairs = drops & np.roll(drops, 1, axis)
        assert abs(pairs.mean() - rate**2) < 8 * rate / np.sqrt(drops.size)


@each_device
def test_without_a_seed_each_call_drops_others(device):
    arrays = device.put(*inputs(16, 16))
    first, second = (device.get(treadle.attention(*arrays, dropout=0.5)) for _ in range(2))
    assert not np.array_equal(first, second)


@each_device
def test_torchs_generator_seeds_dropout(device):
    torch = pytest.importorskip("torch")
    arrays = [torch.as_tensor(x) for x in device.put(*inputs(16, 16))]

    def result(seed):
        torch.manual_seed(seed)
        treadle.explain("attention", *arrays, dropout=0.5)
        return treadle.attention(*arrays, dropout=0.5)

    assert result(1).equal(result(1))
    assert not result(1).equal(result(2))


@each_device
def test_shards_add_up_to_the_whole(device):
    q, k, v = device.put(*inputs(300, 300, dtype="float32"))
    options = {"causal": True, "align": "top_left", "window": (150, 0), "dropout": 0.2, "seed": 5}
    options["alibi_slopes"] = device.put(np.array([0.1, 0.01], np.float32))
    whole, whole_lse = reference.attention_with_lse(q, k, v, rows=range(100, 300), **options)
    merged = 0
    for begin, end in [(0, 77), (77, 300)]:
        shard = q[:, 100:], k[:, begin:end], v[:, begin:end]
        out, lse = treadle.attention(
            *shard, q_offset=100, k_offset=begin, return_lse=True, **options
        )
        share = np.exp(device.get(lse) - reference.to_numpy(whole_lse.exact))
        merged += device.get(out) * share.swapaxes(1, 2)[..., None]
    assert_accurate(merged.astype(np.float32), whole)


@each_device
def test_a_packed_batch_counts_masks_from_each_sequence(device):
    q, k, v = (x[0] for x in means([1, 3, 5, 7, 9]))
    mask = np.array([True, False, True, True])  # longer than any sequence
    check_exactly(
        device, q, k, v, out=tokens([1, 1, 7, 7, 7])[0], mask=mask, cu_seqlens_q=offsets([2, 3])
    )


@each_device
def test_out_dtype_keeps_what_the_inputs_dtype_would_round(device):
    arrays = means([2048, 1], 3)
    check_exactly(device, *arrays, out=1024.5, out_dtype="float32")
    out = treadle.attention(*device.put(*arrays), out_dtype=device.dtype("float32"))
    assert_equal(out, 1024.5)


@each_device
def test_workspace_is_linear_in_the_length(device):
    q = device.put(np.broadcast_to(np.zeros((1, 1, 32, 128), np.float16), (1, 131072, 32, 128)))
    for kernel in serving_kernels(q, q, q, causal=True):
        assert (
            treadle.explain("attention", q, q, q, causal=True, kernel=kernel).workspace_bytes < 64e6
        )


@on_gpu
def test_a_causal_call_of_131072_tokens(device):
    torch = device.torch
    generator = torch.Generator(device.name).manual_seed(0)
    q, k, v = torch.randn(3, 1, 131072, 1, 128, generator=generator, device=device.name).half()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = treadle.attention(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 64e6
    rows = [0, 65535, 65536, 131071]
    assert_accurate(out[:, rows], reference.attention(q, k, v, causal=True, rows=rows))


@each_device
def test_results_with_options_repeat_bit_for_bit(device):
    arrays = device.put(*inputs(200, 300))
    options = {"window": (100, 5), "softcap": 5.0, "dropout": 0.1, "seed": 3}
    runs = (run_each_kernel(device, *arrays, **options) for _ in range(2))
    for (_, *first), (_, *second) in zip(*runs, strict=True):
        assert_equal(first[0], second[0])
        assert_equal(first[1], second[1])
