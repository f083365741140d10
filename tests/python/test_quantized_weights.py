"""`GgufWeight` and `Exl3Weight`: what their bits mean, and what is refused."""

import itertools
import pickle

import numpy as np
import pytest

import treadle
from calls import assert_refused, was_served
from harness import (
    DTYPES,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    each_kernel,
    misaligned,
    padded,
    sample,
)
from layouts import spread, transposed
from quantized_weights import CODEBOOKS, RATES, TYPES, WEIGHT_LAYOUTS, random_weight
from treadle import Exl3Weight, GgufWeight, reference
from treadle.reference import weights

each_expansion_kernel = each_kernel("dequantize")

# From exllamav3's own decoder: float16 bits at these places of Z, for the tile of `known_weight`.
PLACES = (0, 0), (1, 0), (8, 0), (0, 8), (0, 1), (15, 15)
KNOWN_VALUES = {
    (4, "3inst"): "3EFC BCFD 3526 3C49 BC40 BEA6",
    (4, "mcg"): "A280 AEF0 AF36 A0B0 B408 3D17",
    (4, "mul1"): "400B BAE4 AF0C B179 3A52 3A89",
    (3, "3inst"): "C1F0 9A80 3A09 3274 BD86 B258",
    (3, "mcg"): "B922 38A5 B0CE 4017 B6FA C240",
    (3, "mul1"): "3C45 BD5E 4057 36AF 3D76 3851",
}
KNOWN_STATES = {
    4: "CF77 F77A 77A5 7A55 A553 1CF7",
    3: "E2BB 15DE AEF4 77A5 BD2A 7C57",
    2.5: "B01D 80EF 03BD 1DE9 77A5 2C07",
}
# Of the states 0000, 0001, 1234 and FFFF.
KNOWN_CODES = {
    "3inst": "3A25 BB5B C066 B110",
    "mcg": "3F60 304E 3E0F 3ACD",
    "mul1": "C2E8 3921 B89E B936",
}


def hexadecimal(values):
    return " ".join(f"{int(bits):04X}" for bits in np.asarray(values).view(np.uint16))


def weight_of_tiles(tile, codebook="3inst"):
    ones = np.ones(128, np.float16)
    return Exl3Weight(np.tile(tile.view(np.int16), (8, 8, 1)), ones, ones, codebook=codebook)


def known_weight(bits, codebook="3inst"):
    return weight_of_tiles((37 * np.arange(int(32 * bits)) + 11).astype(np.uint8), codebook)


def expand(device, kernel, weight, layout, **options):
    """On the host. Skips the test if the kernel declines, as a GPU's does the other format."""
    out = device.output_like(layout)
    device.poison_allocator()
    if not was_served(weight.map(device.put).dequantize, out=out, kernel=kernel, **options):
        assert device.is_gpu
        assert kernel is not None
        pytest.skip("does not serve this call")
    return device.get(out)


def assert_same_bits(result, values):
    __tracebackhide__ = True
    integers = f"u{result.itemsize}"
    np.testing.assert_array_equal(result.view(integers), values.astype(result.dtype).view(integers))


# ---- GGUF ----------------------------------------------------------------------------------------


@each_expansion_kernel
@pytest.mark.parametrize("kind", TYPES)
def test_gguf_equals_the_gguf_package(device, kernel, kind):
    """On any bytes at all, so with subnormal, infinite and NaN scales too."""
    gguf = pytest.importorskip("gguf")
    number, block_weights, block_bytes = GgufWeight.TYPES[kind]
    assert gguf.GGMLQuantizationType[kind] == number
    assert gguf.GGML_QUANT_SIZES[number] == (block_weights, block_bytes)
    blocks = np.random.default_rng(0).integers(0, 256, (67, 7 * block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, number)
    weight = GgufWeight(blocks, kind)
    assert_equal(weights.dense(weight), values)

    result = expand(device, kernel, weight, np.empty_like(values))
    assert_equal(result, values)
    assert_same_bits(result[~np.isnan(values)], values[~np.isnan(values)])


@each_expansion_kernel
@pytest.mark.parametrize("kind", TYPES)
def test_gguf_is_rounded_once_in_any_layout(device, kernel, kind):
    weight = random_weight(kind, 19, 512)
    values = weights.dense(weight).astype(np.float32)
    stores = padded, misaligned, spread, transposed
    for dtype, (place, store) in itertools.product(
        DTYPES, zip(WEIGHT_LAYOUTS, stores, strict=True)
    ):
        layout = np.empty(weight.shape, dtype)
        assert_same_bits(expand(device, kernel, place(weight), layout), values)
        assert_same_bits(expand(device, kernel, weight, store(layout)), values)


# ---- EXL3 ----------------------------------------------------------------------------------------


def test_the_reference_has_the_known_states():
    for bits, known in KNOWN_STATES.items():
        states = weights.states(known_weight(bits).trellis[0, 0])
        assert hexadecimal(states[[0, 1, 2, 3, 4, 255]].astype(np.uint16)) == known


@each_expansion_kernel
def test_exl3_has_the_known_values(device, kernel):
    layout = np.empty((128, 128), np.float16)
    for kind, known in KNOWN_VALUES.items():
        z = expand(device, kernel, known_weight(*kind), layout, rotated=True).T
        assert hexadecimal([z[place] for place in PLACES]) == known
    for codebook, known in KNOWN_CODES.items():
        # At 4 bits, state 3 is the first 16 bits of the ring, and lies in row 9.
        tiles = (np.full(64, state, np.uint16) for state in (0, 1, 0x1234, 0xFFFF))
        zs = (
            expand(device, kernel, weight_of_tiles(t, codebook), layout, rotated=True)
            for t in tiles
        )
        assert hexadecimal([z[0, 9] for z in zs]) == known


@each_expansion_kernel
@pytest.mark.parametrize("codebook", CODEBOOKS)
def test_exl3_equals_the_reference_at_every_rate(device, kernel, codebook):
    """Together the weights hold all but a few of the 65,536 states."""
    kinds = [(rate, codebook) for rate in RATES] + [(5, codebook, 12345)] * (codebook != "3inst")
    for kind, place, dtype in zip(
        kinds, itertools.cycle([lambda same: same, *WEIGHT_LAYOUTS]), itertools.cycle(DTYPES)
    ):
        weight = random_weight(kind, 130, 250)
        result = expand(device, kernel, place(weight), np.empty((256, 256), dtype), rotated=True)
        assert_same_bits(result, weights.rotated(weight).astype(np.float32))


@each_expansion_kernel
@pytest.mark.parametrize("shape", [(128, 384), (300, 130), (1, 1)])
def test_exl3_gives_the_dense_layer(device, kernel, shape):
    weight = random_weight((3.5, "mul1"), *shape)
    for dtype, store in itertools.product(DTYPES, (np.asarray, misaligned, transposed)):
        result = expand(device, kernel, weight, store(np.empty(shape, dtype)))
        assert_accurate(result, weights.dequantize(weight, dtype))


def test_the_references_two_forms_agree():
    x, weight = sample((3, 130)), random_weight((4, "mcg"), 300, 130)
    np.testing.assert_allclose(
        reference.linear(x, weight).exact, x @ weights.dense(weight).T, atol=1e-12
    )


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_packed_signs(framework):
    words = np.array([1, -32768, 0, -1, 6, 0, 0, 0], np.int16)
    signs = np.ones(128)
    signs[[0, 31, *range(48, 64), 65, 66]] = -1
    arrays = map(pytest.importorskip(framework).asarray, (known_weight(2).trellis, words, ~words))
    weight = Exl3Weight(*arrays)
    assert_equal(weight.suh, signs)
    assert_equal(weight.svh, -signs)


def test_a_files_multiplier_may_be_signed():
    usual = random_weight((4, "mcg"), 128, 128)
    stored = np.array(0xCBAC1FED, np.uint32).view(np.int32)
    given = Exl3Weight(usual.trellis, usual.suh, usual.svh, codebook="mcg", multiplier=stored)
    assert given.multiplier == 0xCBAC1FED
    assert_equal(given.dequantize(), usual.dequantize())


# ---- Both ----------------------------------------------------------------------------------------


@each_device
@pytest.mark.parametrize(("kind", "nbytes"), [("Q5_0", 100 * 176), ((2.5, "mcg"), 10240 + 768)])
def test_a_weight_moves_and_is_copied(device, kind, nbytes):
    weight = random_weight(kind, 100, 256)
    for other in weight.to(device.name), pickle.loads(pickle.dumps(weight)).to(device.name):
        assert (other.shape, other.nbytes, repr(other)) == ((100, 256), nbytes, repr(weight))
        assert_accurate(other.dequantize(), weights.dequantize(weight))
        assert_accurate(
            other.to("cpu").dequantize("bfloat16"), weights.dequantize(weight, "bfloat16")
        )


def test_a_mapped_file_is_not_copied(tmp_path):
    weight = random_weight("Q6_K", 8, 256)
    weight.blocks.tofile(tmp_path / "blocks")
    mapped = np.memmap(tmp_path / "blocks", np.uint8, "r", shape=weight.blocks.shape)
    read = GgufWeight(mapped, "Q6_K").to("cpu")
    assert read.blocks is mapped
    assert_equal(read.dequantize(), weight.dequantize())


BLOCKS = np.zeros((4, 68), np.uint8)
TRELLIS = np.zeros((8, 16, 48), np.int16)
SUH, SVH = np.ones(128, np.float16), np.ones(256, np.float16)


def exl3(trellis=TRELLIS, suh=SUH, svh=SVH, **options):
    return Exl3Weight(trellis, suh, svh, name="w", **options)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (
            lambda: GgufWeight(BLOCKS, "Q3_K"),
            ValueError,
            "GgufWeight has type 'Q3_K', but must have one of Q8_0, Q4_0,",
        ),
        (
            lambda: GgufWeight(BLOCKS, "Q4_0", name="w"),
            ValueError,
            "w.blocks has rows of 68 bytes, but must have one or more whole Q4_0 blocks",
        ),
        (lambda: GgufWeight(BLOCKS[:, :0], "Q8_0"), ValueError, "GgufWeight.blocks has rows of 0"),
        (lambda: GgufWeight(BLOCKS[0], "Q8_0"), ValueError, "GgufWeight.blocks has shape [68]"),
        (lambda: GgufWeight(BLOCKS[:, ::2], "Q8_0"), ValueError, "GgufWeight.blocks has stride 2"),
        (lambda: GgufWeight(BLOCKS.view("i1"), "Q8_0"), TypeError, "GgufWeight.blocks is int8,"),
        (lambda: GgufWeight(b"", "Q8_0"), TypeError, "GgufWeight.blocks is a bytes,"),
        (
            lambda: exl3(codebook="e8"),
            ValueError,
            "w has codebook 'e8', but must have one of 3inst",
        ),
        (lambda: exl3(multiplier=3), ValueError, "w has multiplier 3, but the codebook 3inst"),
        (lambda: exl3(codebook="mcg", multiplier=2**32), ValueError, "w has multiplier 4294967296"),
        (lambda: exl3(codebook="mcg", multiplier=0), ValueError, "w has multiplier 0"),
        (lambda: exl3(codebook="mcg", multiplier=1.5), ValueError, "w has multiplier 1.5"),
        (
            lambda: exl3(np.zeros((8, 16, 72), np.int16)),
            ValueError,
            "w.trellis has shape [8, 16, 72], which gives 4.5 bits per weight, but must give 1",
        ),
        (
            lambda: exl3(TRELLIS[..., :0]),
            ValueError,
            "w.trellis has shape [8, 16, 0], which gives 0",
        ),
        (lambda: exl3(TRELLIS[:7]), ValueError, "w.trellis has shape [7, 16, 48], which gives 112"),
        (lambda: exl3(TRELLIS[0]), ValueError, "w.trellis has shape [16, 48], but must be"),
        (lambda: exl3(TRELLIS[..., :32]), ValueError, "w.trellis has stride 48 on axis 1"),
        (lambda: exl3(TRELLIS.view("i4")), TypeError, "w.trellis is int32, but must be int16"),
        (lambda: exl3(suh=SVH), ValueError, "w.suh has shape [256], but must have [128]"),
        (lambda: exl3(suh=SVH[::2]), ValueError, "w.suh has stride 2"),
        (lambda: exl3(suh=None, svh=None), TypeError, "w.suh is a NoneType"),
        (lambda: exl3(svh=SVH.astype("f4")), TypeError, "w.svh is float32, but must be float16"),
        (
            lambda: exl3(svh=np.zeros(8, np.int16)),
            ValueError,
            "w.sv has shape [8], but must have [16]",
        ),
        (
            lambda: exl3(shape=(128, 128)),
            ValueError,
            "w.trellis of shape [8, 16, 48] holds 256 output features, which is not 128",
        ),
        (lambda: exl3(shape=(256, 129)), ValueError, "w.trellis of shape [8, 16, 48] holds 128 in"),
        (lambda: exl3(shape=(0, 128)), ValueError, "w has shape (0, 128), but must have two"),
    ],
)
def test_a_bad_weight_is_refused_by_name(make, kind, message):
    with pytest.raises(kind) as caught:
        make()
    assert isinstance(caught.value, treadle.Error)
    assert str(caught.value).startswith(message)


@each_device
def test_bad_calls(device):
    weight, wider = (random_weight("Q8_0", n, 64).map(device.put) for n in (4, 5))
    trellis = random_weight((4, "mcg"), 4, 64).map(device.put)
    x, short, integers, bias = device.put(
        sample((2, 64), "float16"), sample((2, 32)), np.ones((2, 64), np.int32), sample((5,))
    )
    out, other = device.output((2, 4), "float16"), device.output((2, 4), "bfloat16")
    linear, gated, expand = treadle.linear, treadle.gated_linear, weight.dequantize

    def refused(kind, message, operation, *arguments, **options):
        assert_refused(kind, message, operation, *arguments, **{"out": out} | options)

    refused(ValueError, "weight has 64 input features, but x has 32", linear, short, weight)
    refused(
        TypeError, "x is int32, but must be float16, bfloat16 or float32", linear, integers, weight
    )
    refused(ValueError, "bias has shape [5], but must have [4]", linear, x, weight, bias)
    refused(ValueError, "out has shape [2, 4], but must have [2, 5]", linear, x, wider)
    message = "out is bfloat16, but must be float16 as x is, or float32"
    refused(TypeError, message, linear, x, weight, out=other)
    refused(ValueError, "w_up has shape [5, 64], but must have [4, 64]", gated, x, weight, wider)
    message = "w_gate and w_up must both be GGUF weights, or both EXL3"
    refused(TypeError, message, gated, x, weight, trellis)
    message = f"w_gate is a {type(x).__name__} and w_up a GgufWeight, but both must be quantized"
    refused(TypeError, f"{message}, or neither", gated, x, x, weight)
    refused(ValueError, "out has shape [2, 4], but must have [4, 64]", expand)
    message = "rotated is set, but only an EXL3 weight has a rotated form"
    refused(ValueError, message, expand, rotated=True)
    assert_untouched(out)
    assert_untouched(other)


def test_a_padded_weight_that_lacks_its_shape_says_so():
    message = "weight has 128 input features, but x has 100; a padded EXL3 weight must be given its"
    x = sample((1, 100))
    assert_refused(ValueError, f"{message} shape before padding", treadle.linear, x, exl3())


def test_an_output_must_not_overlap_a_weight():
    x, weight = sample((1, 128), "float16"), exl3(svh=SVH.copy())
    blocks = GgufWeight(np.zeros((256, 136), np.uint8), "Q8_0")
    for call, name in (
        (lambda: treadle.linear(x, weight, out=weight.svh[None]), "weight.svh"),
        (lambda: treadle.gated_linear(x, exl3(), weight, out=weight.svh[None]), "w_up.svh"),
        (lambda: treadle.linear(x, blocks, out=blocks.blocks.view("f2").T[:1]), "weight.blocks"),
    ):
        with pytest.raises(treadle.InvalidValueError, match=f"out overlaps {name}"):
            call()
