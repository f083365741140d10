"""Quantized keys and values: the byte layout, each format, rotation, scales and strides."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import treadle
from attention_batches import Batch, check, relaid, stored
from attention_harness import check_exactly, inputs, tokens
from harness import assert_equal, each_device, each_half_dtype, sample
from treadle import QuantizedKV, reference

FORMATS = ("int8", "int4", "fp8")
STORAGES = [f"{name}{end}" for name in (*FORMATS, "fp8 per-tensor") for end in ("", " rotated")]

each_format = pytest.mark.parametrize("name", FORMATS)
each_storage = pytest.mark.parametrize("storage", STORAGES)


def mixed_batch(head_dim=64, dtype="float16", **more):
    return Batch.of([1, 1, 4, 16, 1, 40], [1100, 0, 65, 130, 3, 150], head_dim, dtype, **more)


# ---- The layout ----------------------------------------------------------------------------------


def every_byte(name):
    """Bytes 0 to 255 as one key each of 4 sequences, with scales, and the channels they mean."""
    values = np.arange(256, dtype=np.uint8).reshape(4, 1, 1, 64)
    if name == "int8":
        values = codes = values.view(np.int8)
    elif name == "int4":
        codes = np.stack([values % 16, values // 16], -1).reshape(4, 1, 1, 128).astype(int) - 8
    else:
        values[values % 128 == 127] = 0
        codes = values.view(ml_dtypes.float8_e4m3fn)
    scales = np.resize(np.float16([0.5, -2, 1, 0.25, 4]), (4, 1, 1, codes.shape[-1] // 32))
    return QuantizedKV(values, scales, name), codes.astype(np.float64) * scales.repeat(32, -1)


@each_device
@each_format
@each_half_dtype
def test_every_byte_means_what_the_layout_says(device, name, dtype):
    v, channels = every_byte(name)
    assert_equal(reference.dequantize(v), channels)
    q = np.zeros(channels.shape, dtype)
    check_exactly(device, q, v, v, out=channels, lse=0)


@each_device
@pytest.mark.parametrize("channel", [0, 1, 22, 45])
def test_the_rotation_is_hadamards_of_each_group(device, channel):
    values = np.zeros((1, 1, 1, 64), np.int8)
    values[..., channel] = 4
    v = QuantizedKV(values, np.ones((1, 1, 1, 2), np.float16), "int8", rotated=True)
    signs = np.array([(-1) ** (channel & j & 31).bit_count() for j in range(64)])
    row = np.where(np.arange(64) // 32 == channel // 32, signs * 4 / np.sqrt(32), 0)
    np.testing.assert_allclose(reference.dequantize(v).ravel(), row, atol=1e-15)
    check_exactly(device, tokens([0]), v, v, out=row.astype(np.float16))


@pytest.mark.parametrize(("name", "error"), [("int8", 0.006), ("int4", 0.09), ("fp8", 0.03)])
@pytest.mark.parametrize("rotated", [False, True])
def test_the_reference_quantizer_keeps_its_input(name, error, rotated):
    x = sample((200, 128))
    x[0] = 0
    kept = reference.dequantize(reference.quantize(x, name, rotated=rotated))
    assert np.linalg.norm(kept - x) < error * np.linalg.norm(x)
    assert_equal(kept[0], 0)


def test_the_reference_quantizer_rounds_as_e4m3_does():
    x = np.arange(-448, 448, 1 / 1024)
    assert_equal(
        reference.quantize(x, "fp8", scale=1).values,
        x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8),
    )


# ---- Accuracy ------------------------------------------------------------------------------------


@each_device
@each_storage
@each_half_dtype
@pytest.mark.parametrize("head_dim", [64, 128])
def test_paged(device, storage, dtype, head_dim):
    batch = mixed_batch(head_dim, dtype).stored(storage)
    check(device, **batch.paged(16, packed=True), causal=True)


@each_device
@pytest.mark.parametrize("storage", ["int8", "int4 rotated", "fp8 per-tensor"])
def test_other_layouts(device, storage):
    batch = mixed_batch(128).stored(storage)
    for call in (batch.padded(), batch.packed(), batch.paged(1), batch.paged(24, packed=True)):
        check(device, **call, causal=True)
    q, k, v = inputs(2, 333, 128, batch=2, heads=6)
    check(device, q, stored(k[:, :, :2], storage), stored(v[:, :, :2], storage))


@each_device
@each_format
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(32, 32), (96, 96), (192, 128), (256, 256), (64, 160)]
)
def test_head_sizes(device, name, head_dim, value_dim):
    batch = Batch.of([1, 5, 20], [300, 64, 70], head_dim, value_dim=value_dim)
    check(device, **batch.stored(f"{name} rotated").paged(16, packed=True), causal=True)


@each_device
def test_the_widest_head(device):
    check(device, **Batch.of([1, 5], [100, 33], 512).stored("int4 rotated", "int8").paged(16))


@each_device
@each_half_dtype
@pytest.mark.parametrize(
    ("k_storage", "v_storage"),
    [
        ("int8 rotated", "int4 rotated"),
        ("int4 rotated", "fp8"),
        ("fp8 per-tensor", "int8 rotated"),
        ("int8", "int8 rotated"),
        ("plain", "int4 rotated"),
        ("int8 rotated", "plain"),
    ],
)
def test_k_and_v_differ(device, dtype, k_storage, v_storage):
    batch = mixed_batch(128, dtype).stored(k_storage, v_storage)
    check(device, **batch.paged(16, packed=True), causal=True)


@each_device
@pytest.mark.parametrize("distribution", ["peaked", "outliers"])
@pytest.mark.parametrize("storage", ["int8 rotated", "int4", "fp8"])
def test_hard_distributions(device, distribution, storage):
    """Rounding a few huge keys decides the error, so it takes many rows for a typical worst."""
    batch = Batch.of(80, [600, 100], 128, heads=4, distribution=distribution).stored(storage)
    check(device, **batch.paged(16), causal=True)


@each_device
@pytest.mark.parametrize("num_splits", [1, 4, 128])
def test_splits_of_a_rotated_cache(device, num_splits):
    batch = Batch.of(2, [2500, 100]).stored("int4 rotated")
    check(device, **batch.paged(16), num_splits=num_splits, sinks=np.ones(8, np.float32))


@each_device
@pytest.mark.parametrize("power", [-24, 20])
def test_bfloat16_queries_keep_their_range(device, power):
    batch = Batch.of(4, [200, 30], dtype="bfloat16").stored("int8 rotated")
    call = replace(batch, q=batch.q * batch.q.dtype.type(2.0**power)).paged(16)
    check(device, **call, scale=2.0**-power / 8)


@each_device
@pytest.mark.parametrize("power", [-24, 20])
def test_a_tensors_scale_keeps_its_range(device, power):
    call = Batch.of(4, [200, 30], dtype="bfloat16").stored("fp8 per-tensor").paged(16)
    k, v = (replace(call[x], scales=call[x].scales * np.float32(2.0**power)) for x in "kv")
    check(device, **call | {"k": k, "v": v}, scale=2.0**-power / 8)


@each_device
@pytest.mark.parametrize("storage", ["fp8", "fp8 per-tensor"])
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_an_fp8_nan_is_one(device, storage, byte):
    """In a key it spoils the sequence's rows, and in a value one channel of them."""
    call = Batch.of(2, [70, 70, 70], heads=2, kv_heads=1).stored(storage).padded()
    call["k"].values[0, 66, 0, 9] = call["v"].values[1, 5, 0, 34] = byte
    is_nan = np.isnan(reference.attention(**call).exact)
    assert is_nan.sum((1, 2, 3)).tolist() == [2 * 2 * 64, 2 * 2, 0]
    check(device, **call)


# ---- Strides and types ---------------------------------------------------------------------------


def beside_others(x, before, after, step=1):
    """`x` inside wider rows, in which all other bytes are 0xff."""
    width = x.shape[-1] * step
    rows = np.full((*x.shape[:-1], before + width + after), -1, f"i{x.itemsize}").view(x.dtype)
    view = rows[..., before : before + width : step]
    view[...] = x
    return view


def scales_after_values(x):
    """One buffer, in which a row's scales follow its values."""
    width = x.values.shape[-1]
    rows = beside_others(x.values, 0, 16).base.view(x.values.dtype)
    scales = rows[..., width:].view(np.float16)[..., : x.scales.shape[-1]]
    scales[...] = x.scales
    return replace(x, values=rows[..., :width], scales=scales)


LAYOUTS = {
    "head-major": lambda x: relaid(x, lambda a: a.swapaxes(1, 2).copy().swapaxes(1, 2)),
    "padded": lambda x: relaid(x, lambda a: beside_others(a, 16, 16)),
    "misaligned": lambda x: relaid(x, lambda a: beside_others(a, 1, 2)),
    "odd scales": lambda x: replace(x, scales=beside_others(x.scales, 1, 0)),
    "strided scales": lambda x: replace(x, scales=np.asfortranarray(x.scales)),
    "one scale": lambda x: replace(x, scales=np.broadcast_to(np.float16(0.02), x.scales.shape)),
    "every other byte": lambda x: relaid(x, lambda a: beside_others(a, 0, 0, 2)),
    "scales after values": scales_after_values,
}


@each_device
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_strides(device, layout, name):
    call = Batch.of([1, 20], [200, 70], 128).stored(name).paged(16, packed=True)
    check(device, **call | {x: layout(call[x]) for x in "kv"})


@each_device
def test_fp8_values_as_their_own_type_and_a_scale_without_axes(device):
    call = Batch.of(1, [90, 20]).stored("fp8", "fp8 per-tensor").paged(16)
    k, v = (replace(call[x], values=call[x].values.view(ml_dtypes.float8_e4m3fn)) for x in "kv")
    check(device, **call | {"k": k, "v": replace(v, scales=v.scales.reshape(()))})


Q, K, V = inputs(1, 5, batch=2)
INT8 = reference.quantize(K, "int8")
FP8 = reference.quantize(K, "fp8")


@pytest.mark.parametrize(
    ("k", "kind", "message"),
    [
        (replace(INT8, format="q8"), ValueError, "k.format is 'q8', but must be one of 'int8', "),
        (replace(INT8, format="int4"), TypeError, "k is int8, but in format int4 it must be uint8"),
        (replace(INT8, format="fp8"), TypeError, "k is int8, but .* float8_e4m3fn or uint8"),
        (replace(INT8, values=K), TypeError, "k is float16, but in format int8 it must be int8"),
        (replace(FP8, format="int4"), ValueError, r"k.scales has .* must have \[2, 5, 2, 4\]"),
        (replace(INT8, scales=None), TypeError, "k.scales is a NoneType"),
        (replace(INT8, scales=np.ones(1, "f4")), TypeError, "k.scales is float32, but must be"),
        (replace(FP8, scales=np.ones(2, "f4")), ValueError, "k.scales .* must have one element"),
        (replace(INT8, values=INT8.values[..., :48]), ValueError, "k has head size 48, .* of 32"),
        (reference.quantize(K[..., :32], "int4"), ValueError, "k has head size 32, but q has 64"),
        (INT8.values, TypeError, "k is int8, but must be float16 as q is"),
    ],
)
def test_messages(k, kind, message):
    with pytest.raises(kind, match=f"^attention: {message}") as caught:
        treadle.attention(Q, k, V)
    assert isinstance(caught.value, treadle.Error)


def test_queries_have_16_bits():
    with pytest.raises(TypeError, match="q is float32, but must be float16 or bfloat16 since v is"):
        treadle.attention(Q.astype(np.float32), K.astype(np.float32), INT8)


def test_out_may_not_overlap_the_scales():
    out = np.empty_like(Q)
    v = replace(INT8, scales=out.ravel()[:40].reshape(INT8.scales.shape))
    with pytest.raises(ValueError, match=r"out .*v\.scales"):
        treadle.attention(Q, K, v, out=out)


def test_attention_probs_refuses_them():
    with pytest.raises(NotImplementedError, match=r"^attention_probs: a quantized k is not"):
        treadle.attention_probs(Q, INT8)
