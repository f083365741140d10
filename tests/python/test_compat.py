"""flash-attn's, SDPA's and the Hadamard packages' interfaces, against the float64 references."""

import inspect
import math
from itertools import pairwise

import numpy as np
import pytest

import treadle
from attention_harness import inputs, offsets, tokens
from harness import CUDA, TorchDevice, assert_accurate, assert_equal, each_dtype, sample
from treadle import reference
from treadle.compat import exllamav3, flash_attn
from treadle.compat.flash_attn import bert_padding
from treadle.compat.flash_attn import flash_attn_interface as interface
from treadle.compat.flash_attn.flash_blocksparse_attn_interface import flash_blocksparse_attn_func
from treadle.compat.flash_attn.layers.rotary import apply_rotary_emb

torch = pytest.importorskip("torch")

from treadle.compat import fast_hadamard_transform  # noqa: E402
from treadle.compat.sdpa import scaled_dot_product_attention  # noqa: E402

TAIL = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return CUDA if request.param == "cuda" else TorchDevice("cpu")


# ---- flash-attn 2 ----


@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        ("func", "q k v", TAIL),
        ("qkvpacked_func", "qkv", TAIL),
        ("kvpacked_func", "q kv", TAIL),
        ("varlen_func", f"q k v {LENGTHS}", {**TAIL, "block_table": None}),
        ("varlen_qkvpacked_func", "qkv cu_seqlens max_seqlen", TAIL),
        ("varlen_kvpacked_func", f"q kv {LENGTHS}", TAIL),
    ],
)
def test_signatures(name, head, tail):
    found = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters.values()
    wanted = dict.fromkeys(head.split(), inspect.Parameter.empty) | tail
    assert [(parameter.name, parameter.default) for parameter in found] == list(wanted.items())
    assert {parameter.kind for parameter in found} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize(
    ("causal", "window_size", "window"),
    [(False, (-1, -1), None), (True, [5, 9], (5, 0)), (False, (-1, 3), (None, 3))],
)
def test_every_form_passes_every_option_on(device, causal, window_size, window):
    qkv, slopes, cu = device.put(
        sample((2, 40, 3, 2, 59), "float16"), np.float32([0.5, 0.1]), offsets([40, 40])
    )
    q, k, v = qkv.unbind(2)
    expected = reference.attention(
        q, k, v, scale=0.3, causal=causal, window=window, softcap=2.0, alibi_slopes=slopes
    )
    flat, lengths = qkv.flatten(0, 1), (cu, cu, 40, torch.tensor(40))
    for name, head in {
        "func": (q, k, v),
        "qkvpacked_func": (qkv,),
        "kvpacked_func": (q, qkv[:, :, 1:]),
        "varlen_func": (*flat.unbind(1), *lengths),
        "varlen_qkvpacked_func": (flat, cu, 40),
        "varlen_kvpacked_func": (flat[:, 0], flat[:, 1:], *lengths),
    }.items():
        function = getattr(flash_attn, f"flash_attn_{name}")
        out = function(*head, 0.0, 0.3, causal, window_size, 2.0, slopes)
        assert_accurate(out.view(q.shape), expected, name)


def test_causal_is_bottom_right_and_an_empty_row_has_infinite_lse(device):
    q, k, v = device.put(tokens([0, 0, 0]), tokens([0]), tokens([5]))
    out, lse, weights = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert_equal(out, tokens([0, 0, 5]))
    assert_equal(lse, [math.inf, math.inf, 0])
    assert weights.numel() == 0


def test_a_max_seqlen_that_is_too_small_loses_no_row(device):
    q, k, v, cu = device.put(*inputs(300, 300, batch=None), offsets([300]))
    out = flash_attn.flash_attn_varlen_func(q, k, v, cu, cu, 128, 128)
    assert_accurate(out, reference.attention(q, k, v, cu_seqlens_q=cu))


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_s_dmask_explains_the_output(device, packed):
    q, k, v = device.put(*inputs(20, 130, 32, "float32", batch=2))
    options = {"dropout_p": 0.25, "causal": True}
    head, function = (q, k, v), flash_attn.flash_attn_func
    if packed:
        lengths = *device.put(offsets([20, 20]), offsets([130, 130])), 20, 100
        head = *(x.flatten(0, 1) for x in head), *lengths
        function = flash_attn.flash_attn_varlen_func
    torch.manual_seed(1)
    out, _, signed = function(*head, **options, return_attn_probs=True)
    torch.manual_seed(1)
    assert_equal(function(*head, **options), out)

    assert signed.shape == (2, 2, 128, 256)
    assert not signed[:, :, 20:].any() and not signed[..., 130:].any()
    signed = signed[:, :, :20, :130].double()
    assert_equal(signed.abs().amax(-1), 1)
    assert (signed < 0).sum().item() / (signed != 0).sum().item() == pytest.approx(0.25, abs=0.02)
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.75
    wanted = (weights @ v.double().transpose(1, 2)).transpose(1, 2)
    torch.testing.assert_close(out.view(q.shape), wanted.float())


def test_what_is_not_supported_is_named():
    q, cu = torch.zeros(4, 1, 8), torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(treadle.UnsupportedError, match="S_dmask of pages"):
        flash_attn.flash_attn_varlen_func(
            q, q, q, cu, cu, 4, 4, 0.5, return_attn_probs=True, block_table=cu
        )
    with pytest.raises(treadle.UnsupportedError, match="convert_mask"):
        flash_blocksparse_attn_func(q, cu, cu, 0.0, 4, convert_mask=False)
    with pytest.raises(treadle.InvalidValueError, match=r"qkv has shape \[1, 4, 1, 8\]"):
        flash_attn.flash_attn_qkvpacked_func(q[None])
    for window_size in (4, (None, 0), (1, 2, 3)):
        with pytest.raises(treadle.InvalidValueError, match=r"window_size is .* a pair"):
            flash_attn.flash_attn_func(*[q[None]] * 3, window_size=window_size)


# ---- flash-attn 1 ----


def test_version_1_is_top_left_and_pads_its_lse(device):
    q, k, v, cu_q, cu_k = device.put(
        *inputs(23, 40, batch=None), offsets([3, 20]), offsets([9, 31])
    )
    options = {"scale": 0.2, "causal": True, "align": "top_left"}
    expected = reference.attention_with_lse(
        q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options
    )
    tail = cu_q, cu_k, 20, 31, 0.0, 0.2, True
    out, lse, _ = interface.flash_attn_unpadded_func(q, k, v, *tail, True)
    assert_accurate(out, expected[0])
    assert lse.shape == (2, 2, 32)
    assert_accurate(torch.cat([lse[0, :, :3], lse[1, :, :20]], 1), expected[1])
    kv = torch.stack([k, v], 1)
    assert_accurate(interface.flash_attn_unpadded_kvpacked_func(q, kv, *tail), expected[0])


def test_version_1_with_packed_qkv_and_with_a_block_mask(device):
    blocks = sample((32, 2)) > 0
    qkv, cu, blocks = device.put(sample((330, 3, 1, 32), "float16"), offsets([300, 30]), blocks)
    out = interface.flash_attn_unpadded_qkvpacked_func(qkv, cu, 300, 0.0, causal=True)
    assert_accurate(out, reference.attention(*qkv.unbind(1), cu_seqlens_q=cu, causal=True))
    mask = blocks.repeat_interleave(16, 0).repeat_interleave(256, 1)
    out = flash_blocksparse_attn_func(qkv, cu, blocks.int(), 0.0, 300)
    assert_accurate(out, reference.attention(*qkv.unbind(1), cu_seqlens_q=cu, mask=mask))


# ---- Padding and rotary embedding ----


def test_unpadding_and_padding_again():
    x = torch.arange(1.0, 7).view(2, 3, 1)
    mask, unused = torch.tensor([[0, 1, 1], [1, 0, 0]]), torch.tensor([[0, 0, 0], [0, 1, 1]])
    packed, indices, cu, longest, used = bert_padding.unpad_input(x, mask)
    assert (packed.tolist(), indices.tolist()) == ([[2], [3], [4]], [1, 2, 3])
    assert (cu.tolist(), longest, used.tolist()) == ([0, 2, 3], 2, [2, 1])
    assert cu.dtype == used.dtype == torch.int32
    assert_equal(bert_padding.pad_input(packed, indices, 2, 3), x * mask[..., None])
    _, _, cu, longest, used = bert_padding.unpad_input(x, mask.bool(), unused)
    assert (cu.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [2, 1])


@pytest.mark.parametrize("starts", [0, 3, [4, 0, 2]])
def test_rotary_positions(device, starts):
    angles = sample((9, 8))
    x, cos, sin = device.put(sample((3, 5, 2, 24), "float16"), np.cos(angles), np.sin(angles))
    each = np.broadcast_to(starts, 3)
    given = starts if isinstance(starts, int) else device.put(np.int64(starts))
    expected = reference.rope(x, cos, sin, positions=each[:, None] + np.arange(5))
    assert_accurate(apply_rotary_emb(x, cos, sin, seqlen_offsets=given), expected)

    # The last six rows belong to no sequence.
    x, cu = x.flatten(0, 1), offsets([4, 0, 5])
    runs = [start + np.arange(b - a) for start, (a, b) in zip(each, pairwise(cu), strict=True)]
    expected = reference.rope(x[:9], cos, sin, positions=np.concatenate(runs), interleaved=True)
    assert apply_rotary_emb(x, cos, sin, True, True, given, device.put(cu), 5) is x
    assert_accurate(x[:9], expected)


# ---- SDPA ----


@pytest.mark.parametrize(
    ("q_batch", "k_batch", "v_batch", "mask_shape", "options"),
    [
        ((2, 4), (2, 4), (2, 4), None, {"is_causal": True, "scale": 0.4}),
        ((2, 4), (2, 2), (2, 2), (2, 1, 1, 9), {"enable_gqa": True}),
        ((2, 4), (1, 2), (2, 1), (5, 9), {"enable_gqa": True}),
        ((2, 1), (1, 3), (3,), (3, 5, 9), {}),
        ((), (), (), (5, 9), {}),
        ((3,), (3,), (3,), (3, 1, 9), {}),
        ((2, 3, 2), (2, 1, 2), (2, 3, 2), (2, 1, 1, 5, 9), {}),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (3, 1, 5, 9), {}),
    ],
)
def test_sdpa_equals_pytorchs(device, q_batch, k_batch, v_batch, mask_shape, options):
    shapes = (*q_batch, 5, 16), (*k_batch, 9, 16), (*v_batch, 9, 8)
    qkv = device.put(*(sample(shape, seed=seed) for seed, shape in enumerate(shapes)))
    bias = mask_shape and device.put(sample(mask_shape, seed=3))
    for mask in [bias, bias > -0.5] if mask_shape else [None]:
        wide = [x if x is None or x.dtype == torch.bool else x.double().cpu() for x in (*qkv, mask)]
        wide = [x if x is None else x.cpu() for x in wide]
        wanted = torch.nn.functional.scaled_dot_product_attention(*wide, **options)
        out = scaled_dot_product_attention(*qkv, mask, **options)
        torch.testing.assert_close(out.cpu(), wanted.float())


def test_sdpa_follows_the_querys_layout_autocast_and_the_seed(device):
    q = device.put(sample((2, 3, 20, 16)))
    assert scaled_dot_product_attention(q, q, q).is_contiguous()
    assert scaled_dot_product_attention(*[q.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()
    with torch.autocast(device.name, torch.bfloat16):
        assert scaled_dot_product_attention(q, q, q.bfloat16()).dtype == torch.bfloat16
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(scaled_dot_product_attention(q, q, q, dropout_p=0.5))
    assert results[0].equal(results[1]) and not results[0].equal(results[2])


def test_sdpa_names_shapes_that_do_not_fit():
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 3, 8)
    with pytest.raises(treadle.InvalidValueError, match="grouped heads need enable_gqa=True"):
        scaled_dot_product_attention(q, k, k)
    with pytest.raises(treadle.InvalidValueError, match="at least two axes"):
        scaled_dot_product_attention(q[0, 0, 0], q, q)
    with pytest.raises(treadle.InvalidValueError, match="attn_mask has a batch axis of 2"):
        scaled_dot_product_attention(q[None], q, q, torch.zeros(2, 1, 1, 3, 3))


# ---- exllamav3 ----


def test_exllamav3s_hadamard(device):
    x, y, pre, post = device.put(
        *(sample(shape, "float16", seed=at) for at, shape in enumerate([(3, 256)] * 2 + [256] * 2))
    )
    first = reference.hadamard(x, block=128, scale=0.5, pre=pre)
    second = reference.hadamard(y, block=128, scale=0.5, post=post)
    out = device.output(x.shape, "float16")
    exllamav3.had_r_128(x, out, pre, None, 0.5)
    assert_accurate(out, first)
    exllamav3.had_r_128_dual(x, x, pre, None, y, out, None, post, 0.5)
    assert_accurate(x, first)
    assert_accurate(out, second)


def order_40():
    """The package's matrix: two by two blocks of Paley's first construction for 19."""
    squares = {n * n % 19 for n in range(1, 19)}
    half = np.ones((20, 20), np.float32)
    half[0, 1:] = -1
    half[1:, 1:] = [[-1 if (j - i) % 19 in squares else 1 for j in range(19)] for i in range(19)]
    assert_equal(half @ half.T, 20 * np.eye(20))
    return np.block([[half, half], [half, -half]])


@each_dtype
@pytest.mark.parametrize(
    ("suffix", "length", "block"),
    [
        *[("", 1, 1), ("", 256, 256), ("", 137, 256), ("", 96, 128)],
        *[("_12N", 96, 96), ("_12N", 97, 192), ("_20N", 640, 640), ("_28N", 448, 448)],
        *[("_40N", 40, 40), ("_40N", 640, 640), ("_40N", 300, 320)],
    ],
)
def test_fast_hadamard_transform(device, dtype, suffix, length, block):
    x = sample((2, 3, length), dtype)
    padded = np.pad(x, [(0, 0), (0, 0), (0, block - length)])
    base = order_40() if suffix == "_40N" else None
    whole = reference.hadamard(padded, scale=0.25 * math.sqrt(block), base=base)
    result = getattr(fast_hadamard_transform, f"hadamard_transform{suffix}")(device.put(x), 0.25)
    expected = reference.Expected(whole.exact[..., :length], whole.allowed, dtype)
    assert_accurate(device.get(result), expected)


def test_fast_hadamard_transform_pads_and_does_not_normalise(device):
    transform = fast_hadamard_transform.hadamard_transform
    assert_equal(transform(device.put(np.float32([1, 2, 4]))), [7, 3, -1])
    assert transform(device.put(np.ones((3, 0), "f4"))).shape == (3, 0)
    with pytest.raises(treadle.InvalidValueError, match=r"x has shape \[\], but must have an axis"):
        transform(torch.tensor(1.0))
    with pytest.raises(treadle.DTypeError, match="x is a list, but must be a tensor"):
        transform([1.0, 2.0])
