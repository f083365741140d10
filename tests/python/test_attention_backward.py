"""Attention's gradients against the reference: around the tiles, each option, then any mix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from attention_harness import around, each_masking, full_and_causal, inputs, offsets, put_call
from attention_options import OPTIONS, Sizes, blocks, flags, random_options
from backward_harness import check, check_saved, gradient_layouts, saved, serving_kernels
from harness import DISTRIBUTIONS, DTYPES, assert_accurate, each_device, on_gpu, sample
from layouts import stored
from treadle import reference

# The numbers of queries or keys in some kernel's tile.
TILES = (16, 48, 64, 80, 96, 128, 256)

# Queries, keys, head size and dtype.
SHAPES = [(129, 257, 128, "bfloat16"), (260, 191, 64, "float16"), (3, 200, 64, "float32")]


def each_shape(shapes=SHAPES):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "-".join(map(str, shape)))


@each_device
@each_masking
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, "float16"), (128, "bfloat16")])
def test_lengths_around_the_tiles(device, masking, head_dim, dtype):
    sizes = around(64, 80, 128, 256)
    for at, queries in enumerate(sizes):
        arrays = inputs(queries, sizes[5 * at % len(sizes)], head_dim, dtype, heads=1)
        check(device, *arrays, deterministic=at % 2 == 1, **masking)


@each_device
@pytest.mark.parametrize(
    ("head_dim", "value_dim"),
    [(1, 1), (8, 8), (32, 32), (59, 111), (80, 80), (96, 96), (192, 128), (256, 256), (512, 512)],
)
def test_head_sizes(device, head_dim, value_dim):
    for dtype, causal in (("float16", False), ("bfloat16", True), ("float32", True)):
        arrays = inputs(130, 150, head_dim, dtype, kv_heads=1, value_dim=value_dim)
        check(device, *arrays, causal=causal)


@each_device
@each_shape()
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_grouped_heads_and_hard_distributions(device, shape, distribution):
    arrays = inputs(*shape, heads=6, kv_heads=2, distribution=distribution)
    check(device, *arrays, causal=True, deterministic=distribution == "outliers")


@each_device
@each_shape([(64, "bfloat16"), (128, "float16")])
@full_and_causal
@pytest.mark.parametrize("deterministic", [False, True])
def test_packed_batches_with_rows_of_no_sequence(device, shape, causal, deterministic):
    rows = {
        "cu_seqlens_q": offsets([129, 0, 1, 64, 200, 5, 81], first=3),
        "cu_seqlens_k": offsets([129, 7, 300, 63, 130, 0, 81], first=2),
    }
    arrays = inputs(490, 720, *shape, batch=None, kv_heads=1 + causal)
    check(device, *arrays, causal=causal, deterministic=deterministic, **rows)


@each_device
@each_shape([(257, 257, 64, "bfloat16"), (130, 257, 128, "float16")])
@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "kv_starts"])
def test_padded_batches(device, shape, name):
    lengths = np.array([0, 1, 64, 129, shape[0]], np.int32)
    check(device, *inputs(*shape, batch=5, heads=1), causal=shape[2] == 64, **{name: lengths})


@each_device
@each_shape()
@pytest.mark.parametrize(
    "options",
    [
        {"window": (64, 0)},
        {"window": (37, 70), "deterministic": True},
        {"window": (0, None), "align": "top_left"},
        {"causal": True, "align": "top_left", "q_offset": 1000, "k_offset": 937},
        {"scale": -0.1, "causal": True},
        {"softcap": 2.0},
        {"alibi_slopes": np.array([0.25, 2**-8], np.float32)},
        {"sinks": np.array([1.5, 8], np.float32), "return_d_sinks": True, "with_d_lse": True},
        {"with_d_lse": True, "causal": True},
        {"dropout": 0.25, "seed": 0xFEDCBA9876543210},
        {"out_dtype": "float32"},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option(device, shape, options):
    check(device, *inputs(*shape, kv_heads=1), **options)


@each_device
@each_shape()
def test_masks(device, shape):
    scores = 1, 2, *shape[:2]
    check(device, *inputs(*shape), mask=flags(scores))
    check(device, *inputs(*shape), **blocks(scores, (64, 128)), deterministic=True)


@each_device
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (),
        (110,),
        (70, 1),
        (70, 110),
        (4, 70, 110),
        (2, 1, 1, 110),
        (2, 1, 70, 110),
        (2, 4, 70, 110),
    ],
    ids=str,
)
def test_d_bias_is_summed_where_bias_is_broadcast(device, sizes, deterministic):
    arrays = inputs(70, 110, batch=2, heads=4, kv_heads=2)
    options = {"bias": np.asarray(sample(sizes, "float16")), "return_d_bias": True}
    check(device, *arrays, causal=True, with_d_lse=True, deterministic=deterministic, **options)


@each_device
@pytest.mark.parametrize(("head_dim", "value_dim"), [(32, 32), (128, 128), (192, 128)])
def test_every_option_at_once(device, head_dim, value_dim):
    q, k, v = inputs(150, 300, head_dim, batch=2, heads=2, kv_heads=1, value_dim=value_dim)
    options = random_options(OPTIONS, Sizes.of(q, k), head_dim)
    options |= blocks((150, 300), (32, 32), 0.8) | {"mask": flags((150, 300)), "window": (150, 0)}
    options |= {"q_offset": 128, "k_offset": 32, "kv_lengths": np.array([300, 211], np.int32)}
    options |= {"scale": 0.1, "return_d_bias": True, "return_d_sinks": True, "with_d_lse": True}
    check(device, q, k, v, **options)


@each_device
@each_shape([(700, 700, 64, "bfloat16"), (200, 700, 128, "float16")])
@pytest.mark.parametrize("deterministic", [False, True])
def test_few_heads_with_many_key_tiles(device, shape, deterministic):
    check(device, *inputs(*shape), deterministic=deterministic)
    dropped = {"window": (300, 0), "dropout": 0.25, "seed": 5}
    check(device, *inputs(*shape, kv_heads=1), deterministic=deterministic, **dropped)


@on_gpu
@each_shape([(600, 640, 64, "float16"), (640, 600, 128, "bfloat16")])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (150, 0)}], ids=str)
def test_more_tiles_than_multiprocessors(device, shape, deterministic, options):
    arrays = inputs(*shape, batch=3, heads=20, kv_heads=10 if options else 20)
    check(device, *arrays, deterministic=deterministic, **options)


@each_device
@each_shape([(64, "float16"), (128, "bfloat16")])
def test_the_gradients_may_be_views_of_one_array(device, shape):
    q, k, v = np.moveaxis(sample((2, 130, 3, 2, shape[0]), shape[1]), 2, 0)
    arrays, options = put_call(device, *saved(q, k, v, causal=True))
    expected = reference.attention_backward(*arrays, **options)
    for kernel in serving_kernels(*arrays, **options):
        fused = device.output((2, 130, 3, 2, shape[0]), shape[1])
        into = [fused[:, :, at] for at in range(3)]
        treadle.attention_backward(*arrays, into=into, kernel=kernel, **options)
        for gradient, wanted in zip(into, expected, strict=True):
            assert_accurate(gradient, wanted, kernel)


@each_device
@each_shape([(200, 300, 64, "float16"), (200, 300, 128, "bfloat16")])
def test_a_shard_of_the_keys_under_the_lse_of_all(device, shape):
    (d_out, q, k, v, out, lse), options = saved(*inputs(*shape), causal=True, align="top_left")
    shard = [d_out, q, k[:, 70:].copy(), v[:, 70:].copy(), out, lse]
    check_saved(device, shard, options | {"k_offset": 70})

    whole = reference.attention_backward(d_out, q, k, v, out, lse, **options)
    part = reference.attention_backward(*shard, k_offset=70, **options)
    np.testing.assert_allclose(part[1].exact, whole[1].exact[:, 70:], atol=1e-12)


lengths = st.integers(1, 9) | st.integers(1, 200) | st.sampled_from([*around(*TILES), 0])
# With a few rows of a few channels, the plain formula's error would be mostly luck.
head_dims = st.sampled_from([64, 128, 32, 256, 40, 96, 192]) | st.integers(8, 256)

# What the fastest kernels serve is drawn as often as all the rest.
PLAIN = ("causal", "top_left", "window", "scale", "q_lengths", "kv_lengths", "kv_starts", "sinks")
MIXES = {
    "plain": (PLAIN, st.sampled_from([64, 128]), st.none(), ["float16", "bfloat16"]),
    "any": (list(OPTIONS), head_dims, st.none() | head_dims, list(DTYPES)),
}


@each_device
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # NaN between bytes
@settings(max_examples=40)
@given(
    data=st.data(),
    seed=st.integers(0, 1 << 30),
    sequences=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
)
def test_any_mix_of_options(device, mix, is_packed, data, seed, sequences, heads):
    names, *sizes, dtypes = MIXES[mix]
    head_dim, value_dim = map(data.draw, sizes)
    dtype = data.draw(st.sampled_from(dtypes))
    names = data.draw(st.sets(st.sampled_from(names), max_size=3) | st.sets(st.sampled_from(names)))
    queries, keys = np.array(sequences if is_packed else sequences[:1] * len(sequences)).T
    options = random_options(sorted(names), Sizes(heads[0], queries, keys), seed)
    options |= {f"return_d_{name}": True for name in ("bias", "sinks") if name in options}
    options |= {"deterministic": seed % 2 == 1, "with_d_lse": seed % 3 == 1}

    shape = {"heads": heads[0], "kv_heads": heads[1], "value_dim": value_dim}
    if "scale" not in options:
        shape["distribution"] = data.draw(st.sampled_from(DISTRIBUTIONS))
    if is_packed:
        options |= {"cu_seqlens_q": offsets(queries), "cu_seqlens_k": offsets(keys)}
        arrays = inputs(queries.sum(), keys.sum(), head_dim, dtype, batch=None, **shape)
    else:
        arrays = inputs(queries[0], keys[0], head_dim, dtype, batch=len(sequences), **shape)
    arrays, options = saved(*arrays, **options)

    def anywhere(x):
        # Reversing an axis would change the values that the forward pass had.
        return data.draw(stored(x, may_reverse=False, may_broadcast=False))

    layouts = gradient_layouts(arrays, options)
    if mix == "any" and data.draw(st.booleans()):
        arrays = [anywhere(x) for x in arrays]
        options |= {name: anywhere(options[name]) for name in ("bias", "d_lse") if name in options}
        layouts = {
            name: data.draw(stored(x, not device.is_gpu, may_broadcast=False))
            for name, x in layouts.items()
        }
    check_saved(device, arrays, options, layouts)


def test_the_reference_agrees_with_autograd():
    torch = pytest.importorskip("torch")
    arrays = [*inputs(9, 12, 8, "float32", batch=2, heads=4, kv_heads=2, value_dim=5)]
    arrays += [sample((4, 1, 12), seed=1), sample((4,), seed=2)]
    q, k, v, bias, sinks = leaves = [torch.tensor(x).double().requires_grad_() for x in arrays]
    options = {"causal": True, "softcap": 2.0, "dropout": 0.25, "seed": 3}
    kept = torch.tensor(treadle.attention_probs(*arrays[:2], **options) != 0).double() / 0.75

    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, 2)) * 8**-0.5
    scores = (2 * torch.tanh(scores / 2) + bias).masked_fill(
        torch.ones(9, 12).triu(4).bool(), -np.inf
    )
    lse = torch.logaddexp(scores.logsumexp(-1), sinks[:, None])
    weights = kept * (scores - lse[..., None]).exp()
    out = torch.einsum("bhij,bjhd->bihd", weights, v.repeat_interleave(2, 2))
    d_out, d_lse = (torch.tensor(sample(x.shape, seed=4)).double() for x in (out, lse))
    wanted = torch.autograd.grad([out, lse], leaves, [d_out, d_lse])

    # As tensors, which is how the reference runs beside a GPU.
    options |= {"bias": bias, "sinks": sinks, "return_d_bias": True, "return_d_sinks": True}
    narrow = [x.float() for x in (q, k, v)]
    results = reference.attention_backward(d_out, *narrow, out, lse, d_lse=d_lse, **options)
    for result, gradient in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result.exact, gradient, atol=1e-12)
