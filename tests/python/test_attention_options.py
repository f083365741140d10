"""Attention's options against the reference: each alone around the tiles, then in any mix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_harness import TILES, around, check, inputs, offsets, output_layouts
from attention_options import OPTIONS, Sizes, blocks, flags, hide_with_nan, random_options
from harness import DTYPES, each_device, misaligned, on_gpu, padded, sample
from layouts import stored, transposed

# Queries, keys, head size and dtype.
SHAPES = [
    (64, 64, 64, "float16"),
    (129, 257, 128, "bfloat16"),
    (256, 127, 128, "float16"),
    (300, 896, 64, "bfloat16"),
    (1, 1100, 128, "float16"),
    (3, 200, 64, "float32"),
]


def each_shape(shapes=SHAPES):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "-".join(map(str, shape)))


def call(shape, batch=1):
    """[q, k, v] with two query heads to a KV head, and the shape of their scores."""
    return inputs(*shape, batch=batch, heads=2, kv_heads=1), (batch, 2, *shape[:2])


@each_device
@each_shape()
@pytest.mark.parametrize(
    "options",
    [
        {"window": (128, 0)},
        {"window": (37, 70)},
        {"window": (0, None), "align": "top_left"},
        {"causal": True, "align": "top_left", "q_offset": 1000, "k_offset": 937},
        {"softcap": 2.0},
        {"softcap": 50.0, "causal": True, "scale": 1.0},
        {"alibi_slopes": np.array([0.25, 2**-8], np.float32)},
        {"sinks": np.array([1.5, 8], np.float32), "causal": True},
        {"dropout": 0.25, "seed": 0xFEDCBA9876543210},
        {"out_dtype": "float32"},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option(device, shape, options):
    check(device, *call(shape)[0], **options)


@each_device
@each_shape([(385, 385, 64, "float16"), (385, 385, 128, "bfloat16")])
def test_windows_around_tile_edges(device, shape):
    arrays = inputs(*shape, heads=1)
    for left in (0, 1, *around(64, 128, 256)):
        check(device, *arrays, causal=True, window=(left, None))


@on_gpu
@pytest.mark.parametrize("head_dim", [32, 128])
@pytest.mark.parametrize(
    "names",
    [
        "causal window",
        "window sinks q_lengths kv_lengths kv_starts",
        "causal block_mask dropout out_dtype sinks",
        "bias mask softcap alibi_slopes",
    ],
)
def test_options_on_more_tiles_than_multiprocessors(device, head_dim, names):
    q, k, v = inputs(600, 640, head_dim, batch=5, heads=24, kv_heads=3)
    options = random_options(names.split(), Sizes.of(q, k), seed=head_dim)
    if "window" in options:
        options["window"] = (150, 0)
    if "block_mask" in options:
        options |= blocks((5, 24, 600, 640), (128, 128), 0.2) | {"out_dtype": "float32"}
    hide_with_nan(q, k, v, **options)
    check(device, q, k, v, **options)


@each_device
@each_shape([(257, 257, 64, "bfloat16"), (257, 257, 128, "float16")])
@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "kv_starts"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_padded_batches(device, shape, name, causal):
    options = {name: np.array([0, 1, 63, 64, 128, 129, 200, 257], np.int32), "causal": causal}
    arrays = inputs(*shape, batch=8, heads=1)
    hide_with_nan(*arrays, **options)
    check(device, *arrays, **options)


@each_device
@each_shape()
@pytest.mark.parametrize("name", ["bias", "mask"])
def test_bias_and_mask(device, shape, name):
    arrays, scores = call(shape)
    check(device, *arrays, **{name: sample(scores, shape[3]) if name == "bias" else flags(scores)})


@each_device
@each_shape([(130, 384, 64, "float16"), (130, 264, 128, "bfloat16")])
@pytest.mark.parametrize("layout", [misaligned, padded, transposed], ids=lambda f: f.__name__)
def test_bias_and_mask_in_any_layout(device, shape, layout):
    arrays, scores = call(shape)
    for dtype in (shape[3], "float32"):
        check(device, *arrays, bias=layout(sample(scores, dtype)))
    check(device, *arrays, mask=layout(flags(scores)))


@each_device
@pytest.mark.parametrize(
    "sizes",
    [(), (256,), (130, 1), (130, 256), (2, 1, 256), (2, 1, 1, 256), (2, 1, 130, 256)],
    ids=str,
)
def test_bias_and_mask_broadcast(device, sizes):
    arrays, _ = call((130, 256, 64, "float16"), batch=2)
    check(device, *arrays, bias=np.asarray(sample(sizes, "float16")))
    check(device, *arrays, mask=np.asarray(flags(sizes)))


@each_device
@each_shape([(260, 900, 64, "float16"), (384, 640, 128, "bfloat16"), (2, 1300, 64, "float16")])
@pytest.mark.parametrize(
    "block_size", [(128, 128), (64, 64), (256, 256), (48, 100), (1, 1)], ids=str
)
def test_block_masks(device, shape, block_size):
    arrays, scores = call(shape)
    check(device, *arrays, **blocks(scores, block_size))
    check(device, *arrays, **blocks(scores[2:], block_size, 0.3, seed=1), causal=True)


@each_device
@each_shape([(200, 700, 64, "float16"), (1, 1300, 128, "bfloat16")])
def test_a_mask_that_hides_whole_tiles(device, shape):
    arrays, scores = call(shape)
    coarse = flags((2, 2, 6), 0.5, seed=3)
    check(device, *arrays, mask=coarse.repeat(128, 1).repeat(256, 2)[:, : scores[2], : scores[3]])


@each_device
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(1, 1), (32, 32), (80, 80), (192, 128), (256, 256), (512, 512)]
)
def test_every_option_at_once(device, head_dim, value_dim):
    q, k, v = inputs(150, 300, head_dim, batch=2, heads=2, kv_heads=1, value_dim=value_dim)
    options = random_options(OPTIONS, Sizes.of(q, k), head_dim)
    options |= blocks((150, 300), (32, 32), 0.8) | {"mask": flags((150, 300)), "window": (150, 0)}
    options |= {"q_offset": 128, "k_offset": 32, "kv_lengths": np.array([300, 211], np.int32)}
    hide_with_nan(q, k, v, **options)
    check(device, q, k, v, **options)


lengths = st.integers(1, 9) | st.integers(1, 270) | st.sampled_from([*around(*TILES), 0])
head_dims = st.sampled_from([64, 128, 32, 256, 40, 96, 192, 512]) | st.integers(1, 256)
option_names = st.sets(st.sampled_from(list(OPTIONS)), min_size=1, max_size=3) | st.sets(
    st.sampled_from(list(OPTIONS)), min_size=4
)


@each_device
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # NaN between bytes
@settings(max_examples=100)
@given(
    data=st.data(),
    names=option_names,
    seed=st.integers(0, 1 << 30),
    sequences=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=3),
    head_dim=head_dims,
    value_dim=st.none() | head_dims,
    dtype=st.sampled_from(list(DTYPES)),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
)
def test_any_mix_of_options(
    device, is_packed, data, names, seed, sequences, head_dim, value_dim, dtype, heads
):
    queries, keys = np.array(sequences if is_packed else sequences[:1] * len(sequences)).T
    options = random_options(sorted(names), Sizes(heads[0], queries, keys), seed)
    shape = {"heads": heads[0], "kv_heads": heads[1], "value_dim": value_dim}
    if is_packed:
        options |= {"cu_seqlens_q": offsets(queries), "cu_seqlens_k": offsets(keys)}
        arrays = inputs(queries.sum(), keys.sum(), head_dim, dtype, batch=None, **shape)
    else:
        arrays = inputs(queries[0], keys[0], head_dim, dtype, batch=len(sequences), **shape)
    hide_with_nan(*arrays, **options)

    for name in ("bias", "mask", "block_mask", "sinks", "alibi_slopes"):
        if name in options:
            options[name] = data.draw(stored(options[name], not device.is_gpu))
    arrays += output_layouts(arrays[0], arrays[2], options.get("out_dtype"))
    # Mostly dense, or the kernels that need that would seldom get a call.
    if data.draw(st.integers(0, 4)) == 4:
        arrays = [data.draw(stored(x, not device.is_gpu, may_broadcast=False)) for x in arrays]
    check(device, *arrays[:3], layouts=arrays[3:], **options)
