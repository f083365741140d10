"""Few queries against long, ragged caches: group sizes, splits and batch invariance."""

import numpy as np
import pytest

import treadle
from attention_batches import Batch, check, put
from attention_harness import check_exactly, inputs, run_each_kernel, tokens
from harness import each_device, each_distribution, each_dtype, each_half_dtype

# Empty, and around one and two tiles of keys.
LENGTHS = [0, 1, 2, 63, 64, 65, 129, 700]


@each_device
@pytest.mark.parametrize("group", [1, 3, 4, 8, 32])
def test_every_count_of_queries(device, group):
    """A KV head's rows, queries x group, pass 16, 32, 64 and 128."""
    counts = [*range(18), 21, 22, 32, 33, 43]
    keys = np.random.default_rng(group).integers(40, 200, len(counts))
    batch = Batch.of(counts, keys, heads=2 * group)
    check(device, **batch.paged(16, packed=True), causal=True)
    check(device, **batch.padded(), causal=True)


@each_device
@pytest.mark.parametrize(
    ("queries", "group"),
    [
        *[(1, 1), (1, 3), (1, 4), (1, 8), (1, 32), (2, 8), (2, 32), (3, 3), (4, 4), (4, 32)],
        *[(5, 4), (5, 32), (9, 8), (11, 3), (16, 1), (16, 4), (16, 8), (17, 1), (17, 8)],
    ],
)
def test_the_same_queries_for_each_sequence(device, queries, group):
    dtype = "bfloat16" if queries % 2 else "float16"
    batch = Batch.of(queries, LENGTHS, 128, dtype, heads=2 * group)
    check(device, **batch.paged(16), causal=True)


@each_device
@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [
        (32, 32),
        (64, 64),
        (80, 80),
        (96, 96),
        (128, 128),
        (192, 128),
        (256, 256),
        (64, 136),
        (20, 7),
    ],
)
@each_half_dtype
def test_head_sizes(device, head_dim, value_dim, dtype):
    batch = Batch.of(
        [1, 4, 16, 1, 40], [1100, 70, 130, 5, 150], head_dim, dtype, value_dim=value_dim
    )
    check(device, **batch.paged(16, packed=True), causal=True)


@each_device
@each_dtype
@each_distribution
def test_long_and_short_sequences_together(device, dtype, distribution):
    batch = Batch.of(2, [5000, 1, 0, 2049, 3], 64, dtype, distribution=distribution)
    check(device, **batch.paged(64))


@each_device
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_dense_cache_without_lengths(device, queries, head_dim):
    check(device, *inputs(queries, 1500, head_dim, batch=2, heads=8, kv_heads=2), causal=True)


@each_device
@pytest.mark.parametrize("sequences", [300, 1100])
def test_hundreds_of_sequences(device, sequences):
    random = np.random.default_rng(sequences)
    keys = random.integers(0, 20_000 // sequences, sequences)
    keys[[7, -1]] = 3000, 900
    queries = np.where(random.random(sequences) < 0.9, 1, random.integers(0, 20, sequences))
    check(device, **Batch.of(queries, keys, heads=4).paged(16, packed=True), causal=True)


@each_device
def test_a_batch_without_keys(device):
    batch = Batch.of(1, [0, 0, 0])
    for call in (batch.padded(), batch.paged(16)):
        check_exactly(device, **call, out=0, lse=-np.inf)


# ---- Splits --------------------------------------------------------------------------------------


@each_device
@pytest.mark.parametrize("num_splits", [None, 0, 1, 2, 3, 7, 64, 128])
def test_any_number_of_splits(device, num_splits):
    batch = Batch.of([1, 4, 1, 16, 2, 30], [3000, 0, 5, 700, 129, 300])
    check(device, **batch.paged(16, packed=True), causal=True, num_splits=num_splits)


@each_device
@pytest.mark.parametrize("num_splits", [1, 5, 128])
def test_splits_with_options(device, num_splits):
    """Some splits see no key, and a sink joins each sum once."""
    options = {
        "mask": np.arange(2003) // 300 % 3 == 1,
        "window": (1400, 0),
        "sinks": np.linspace(-2, 9, 8, dtype=np.float32),
        "out_dtype": "float32",
    }
    check(device, **Batch.of(3, [2000, 250, 900]).padded(), num_splits=num_splits, **options)


@each_device
@pytest.mark.parametrize("num_splits", [None, 2, 128])
def test_splits_keep_their_sums_at_huge_scores(device, num_splits):
    """Every part has the same lse in float32, whatever its number of keys."""
    q, k = (tokens([133120] * count, dtype="bfloat16") for count in (1, 1600))
    v = tokens([0] * 1500 + [16] * 100, dtype="bfloat16")
    check_exactly(device, q, k, v, out=1, num_splits=num_splits)


# ---- Batch invariance ----------------------------------------------------------------------------


def results_of(device, batch, call):
    """Packed rows of out and lse: of each kernel, and under None of the one that is chosen."""
    arrays, options = put(device, call)
    runs = run_each_kernel(device, *arrays, **options)
    runs.append((None, *treadle.attention(*arrays, return_lse=True, **options)))
    return {kernel: batch.rows(device.get(out), device.get(lse)) for kernel, out, lse in runs}


@each_device
@pytest.mark.parametrize(
    ("head_dim", "dtype", "storage", "options"),
    [
        (128, "bfloat16", "plain", {}),
        (64, "float16", "plain", {"window": (900, 0), "sinks": np.arange(8, dtype=np.float32)}),
        (256, "float16", "plain", {"softcap": 20.0}),
        (128, "float16", "int4 rotated", {}),
        (64, "float32", "plain", {}),
    ],
    ids=["plain", "window", "softcap", "quantized", "float32"],
)
def test_bits_depend_on_neither_batch_nor_pages(device, head_dim, dtype, storage, options):
    queries, keys = [1, 1, 4, 16, 17, 150, 1], [2600, 70, 1100, 300, 200, 400, 9]
    whole = Batch.of(queries, keys, head_dim, dtype).stored(storage)
    options = {"causal": True, "batch_invariant": True, **options}
    check(device, **whole.paged(16, packed=True), **options)
    wanted = results_of(device, whole, whole.paged(16, packed=True) | options)

    everyone = list(range(len(keys)))
    layouts = {
        "pages of 1": (everyone, lambda batch: batch.paged(1, packed=True)),
        "pages of 24, reversed": (everyone[::-1], lambda batch: batch.paged(24, seed=1)),
        "no pages": (everyone, Batch.packed),
        "decodes only": ([1, 0, 6], lambda batch: batch.paged(256)),
        "among many": ([6] * 150 + [0, 2], lambda batch: batch.paged(3, packed=True)),
        "alone, padded": ([0], Batch.padded),
        **{f"{b} alone": ([b], lambda batch: batch.paged(64)) for b in (0, 2, 3, 4, 5)},
    }
    differing = []
    for name, (sequences, lay_out) in layouts.items():
        batch, rows = whole.select(sequences), whole.query_rows(sequences)
        for kernel, got in results_of(device, batch, lay_out(batch) | options).items():
            if kernel in wanted and got.tobytes() != wanted[kernel][rows].tobytes():
                differing.append(f"{kernel or 'the chosen kernel'}: {name}")
    assert not differing


@each_device
def test_results_repeat_bit_for_bit(device):
    batch = Batch.of([1, 1, 8, 60], [4000, 300, 1500, 500])
    call = batch.paged(16, packed=True) | {"causal": True}
    first = results_of(device, batch, call)
    for kernel, got in results_of(device, batch, call | {"deterministic": True}).items():
        assert got.tobytes() == first[kernel].tobytes(), kernel
