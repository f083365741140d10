"""Layers from GGUF and safetensors files that the formats' own packages wrote."""

import struct
import sys

import numpy as np
import pytest

import treadle
from checkpoints import exl3_tensors, write_gguf, write_safetensors
from harness import DTYPES, each_device, sample
from treadle.loading import load_layer, open_checkpoint
from treadle.reference import to_numpy
from treadle.reference.weights import dense, random_exl3, random_gguf


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_is_layer(layer, weight, bias, device=None):
    """The layer computes what a float64 weight and a bias do."""
    x = sample((3, weight.shape[1]))
    result = treadle.linear(x if device is None else torch_tensor(x, device), *layer)
    expected = x @ weight.T + (0 if bias is None else bias)
    np.testing.assert_allclose(to_numpy(result), expected, atol=1e-4 * abs(expected).max())


def torch_tensor(x, device):
    return pytest.importorskip("torch").tensor(x, device=str(device))


# ---- GGUF ----------------------------------------------------------------------------------------


@pytest.mark.parametrize("type", treadle.GgufWeight.TYPES)
def test_a_gguf_layer_is_mapped_as_it_is_stored(tmp_path, rng, type):
    gguf = pytest.importorskip("gguf")
    weight, bias = random_gguf(rng, type, 5, 512), sample((5,))
    path = write_gguf(tmp_path / "m.gguf", {"a.weight": weight, "a.bias": bias, "b.weight": weight})
    layer = load_layer(path, "a")
    assert (layer.weight.type, layer.weight.shape) == (type, (5, 512))
    assert not layer.weight.blocks.flags.owndata
    assert_is_layer(layer, gguf.dequantize(weight.blocks, gguf.GGMLQuantizationType[type]), bias)
    assert load_layer(path, "b.weight").bias is None


@each_device
def test_a_device_gets_torch_tensors(tmp_path, rng, device):
    torch = pytest.importorskip("torch")
    weight, plain = random_gguf(rng, "Q4_K", 5, 256), sample((2, 8), "bfloat16")
    tensors = {"a.weight": weight, "b": (plain.view(np.uint8), "BF16")}
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", tensors), device=str(device))
    assert checkpoint.layer("a").weight.blocks.device.type == str(device)
    assert_is_layer(checkpoint.layer("a"), dense(weight), None, device)
    assert checkpoint.tensor("b").dtype == torch.bfloat16
    assert checkpoint.tensor("b").tolist() == plain.astype(np.float32).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_layers_keep_their_dtype(tmp_path, dtype):
    weight = sample((4, 8), dtype)
    stored = (weight.view(np.uint8), "BF16") if dtype == "bfloat16" else weight
    for path in (
        write_safetensors(tmp_path / "m.safetensors", {"a.weight": weight}),
        write_gguf(tmp_path / "m.gguf", {"a.weight": stored}),
    ):
        np.testing.assert_array_equal(load_layer(path, "a").weight, weight, strict=True)


def test_a_split_gguf_file_is_read_from_all_its_parts(tmp_path):
    tensors = {name: sample((2, 8), seed=seed) for seed, name in enumerate("abc")}
    write_gguf(tmp_path / "m.gguf", tensors, {"block_count": 7}, split_max_tensors=2)
    checkpoint = open_checkpoint(tmp_path / "m-00002-of-00002.gguf")
    assert checkpoint.metadata("llama.block_count") == 7
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(checkpoint.tensor(name), tensor)


def test_the_parts_of_a_gguf_file_must_hold_each_tensor_once(tmp_path):
    for number in "12":
        path = write_gguf(tmp_path / f"m-0000{number}-of-00002.gguf", {"a": sample((2, 8))})
    with pytest.raises(ValueError, match=r"2-of-00002\.gguf: a is in an earlier file too"):
        open_checkpoint(path)


def replace_bytes(path, old, new):
    assert path.read_bytes().count(old) == 1
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("width", "type", "message"),
    [
        (256, 99, "a.weight has type number 99, which the gguf package does not know"),
        (250, 8, "a.weight has rows of 250 weights, but must have whole Q8_0 blocks of 32"),
        (256, 10, "a.weight has type 'Q2_K', but must have one of Q8_0"),
    ],
)
def test_a_gguf_tensor_that_cannot_be_used_is_named(tmp_path, rng, width, type, message):
    path = write_gguf(tmp_path / "m.gguf", {"a.weight": random_gguf(rng, "Q8_0", 5, 256)})
    replace_bytes(path, struct.pack("<QQI", 256, 5, 8), struct.pack("<QQI", width, 5, type))
    with pytest.raises(treadle.Error, match=f"m.gguf: {message}"):
        load_layer(path, "a")


def test_a_big_endian_file_is_refused(tmp_path):
    order = pytest.importorskip("gguf").GGUFEndian.BIG
    path = write_gguf(tmp_path / "m.gguf", {"a": sample((2, 8))}, endianess=order)
    with pytest.raises(treadle.UnsupportedError, match="it is big-endian"):
        open_checkpoint(path)


# ---- EXL3 ----------------------------------------------------------------------------------------


@pytest.mark.parametrize(("bits", "codebook"), [(4, "3inst"), (2.5, "mcg"), (6, "mul1")])
def test_an_exl3_layer_takes_its_codebook_from_the_file(tmp_path, rng, bits, codebook):
    weight, bias = random_exl3(rng, 256, 128, bits, codebook), sample((256,), "float16")
    write_safetensors(tmp_path / "1.safetensors", exl3_tensors("m.a", weight))
    write_safetensors(tmp_path / "2.safetensors", {"m.a.bias": bias})
    layer = load_layer(tmp_path, "m.a")
    assert (layer.weight.bits, layer.weight.codebook) == (bits, codebook)
    assert_is_layer(layer, dense(weight), bias)
    assert_is_layer(load_layer(tmp_path, "m.a.weight"), dense(weight), bias)


@each_device
def test_an_older_padded_exl3_layer_with_a_multiplier_of_its_own(tmp_path, rng, device):
    pytest.importorskip("torch")
    trellis, bias = random_exl3(rng, 128, 256, 3, "mcg").trellis, sample((128,), "float16")
    su, sv = (rng.integers(-(2**15), 2**15, words, np.int16) for words in (16, 8))
    parts = {"trellis": trellis, "su": su, "sv": sv, "mcg": np.array(-3, np.int32), "bias": bias}
    path = write_safetensors(tmp_path / "m.safetensors", {f"a.{k}": v for k, v in parts.items()})
    signs = (1 - 2.0 * np.unpackbits(x.view(np.uint8), bitorder="little") for x in (su, sv))
    halves = (x.astype(np.float16) for x in signs)
    whole = dense(treadle.Exl3Weight(trellis, *halves, codebook="mcg", multiplier=2**32 - 3))
    layer = load_layer(path, "a", shape=(100, 200), device=str(device))
    assert_is_layer(layer, whole[:100, :200], bias[:100], device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a.trellis": np.zeros((8, 8, 50), np.int16)}, "a.trellis .*50"),
        ({"a.trellis": np.zeros((8, 8, 64), np.float32)}, "a.trellis is float32"),
        ({"a.suh": np.zeros(64, np.float16)}, "a.suh .*64"),
        ({"a.svh": None}, "there is no tensor a.svh"),
        ({"a.trellis": None}, "there is no tensor a.trellis"),
        ({"a.mul2": np.array(1, np.int32)}, "a.mul2 is no known codebook"),
        ({"a.mul1": np.array(1, np.int32)}, "a names two codebooks, mcg and mul1"),
        ({"a.mcg": np.ones(2, np.int32)}, r"a.mcg is int32 \[2\], but must be one int32"),
        ({"a.bias": np.ones(3, np.float16)}, r"a.bias has shape \[3\], but must have \[128\]"),
    ],
)
def test_an_exl3_part_that_cannot_be_used_is_named(tmp_path, rng, change, message):
    tensors = exl3_tensors("a", random_exl3(rng, 128, 128, 4, "mcg")) | change
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(treadle.Error, match=f"m.safetensors: {message}"):
        load_layer(write_safetensors(tmp_path / "m.safetensors", kept), "a")


# ---- Both ----------------------------------------------------------------------------------------


@pytest.fixture(params=["gguf", "safetensors"])
def two_layers(request, tmp_path):
    write = write_gguf if request.param == "gguf" else write_safetensors
    tensors = {"layer.a.weight": sample((2, 8)), "layer.b.weight": sample((2, 8))}
    return write(tmp_path / f"m.{request.param}", tensors)


def test_a_file_cut_at_any_length_names_the_first_tensor_that_is_cut(two_layers):
    whole = two_layers.read_bytes()
    for length in range(len(whole)):
        two_layers.write_bytes(whole[:length])
        missing = len(whole) - length
        message = f"layer.{'ba'[missing > 64]}.weight ends at .* truncated at {length}$"
        with pytest.raises(treadle.Error, match=message if missing <= 128 else "truncated|no GGUF"):
            open_checkpoint(two_layers)


def test_a_wrong_name_or_shape_is_named(two_layers):
    with pytest.raises(
        ValueError, match=r"tensor layers\.a\.weight; the nearest name is layer\.a\."
    ):
        load_layer(two_layers, "layers.a")
    with pytest.raises(ValueError, match=r"weight has shape \[2, 8\], but must have \[8, 2\]"):
        load_layer(two_layers, "layer.a", shape=(8, 2))
    with pytest.raises(FileNotFoundError):
        open_checkpoint(two_layers.with_stem("other"))


def test_a_missing_package_is_named(two_layers, monkeypatch):
    package = two_layers.suffix[1:]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(treadle.UnsupportedError, match=f"pip install {package}"):
        open_checkpoint(two_layers)


def test_a_folder_must_hold_each_tensor_once(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.safetensors file"):
        open_checkpoint(tmp_path)
    for name in "12":
        write_safetensors(tmp_path / f"{name}.safetensors", {"a": sample((2,))})
    with pytest.raises(ValueError, match=r"2\.safetensors: a is in an earlier file too"):
        open_checkpoint(tmp_path)
