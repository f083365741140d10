"""Models with quantized weights, against stock ones that hold the same values expanded."""

import copy
import pickle
import re

import numpy as np
import pytest

import treadle
from checkpoints import exl3_tensors, write_gguf, write_safetensors
from harness import each_device, sample
from tiny_models import (
    VOCABULARY,
    assert_same,
    assert_same_generation,
    batch,
    build,
    count,
    integration,
    tokens,
    torch,
)
from treadle.reference.weights import dense, random_exl3, random_gguf
from treadle.transformers._quantized_layers import StoredWeight
from treadle.transformers._quantizing import quantized

pytestmark = pytest.mark.usefixtures("no_gradients")

WIDE = {"intermediate_size": 192}  # whole blocks of 32


def formats(model):
    layers = ((name, getattr(layer, "weight", None)) for name, layer in model.named_modules())
    return {name: weight.format for name, weight in layers if isinstance(weight, StoredWeight)}


def quantized_pair(architecture, type, device="cpu", **options):
    """A stock model whose weights are rounded as the other's are, and that quantized model."""
    stock = build(architecture, device, **(options if architecture == "gpt2" else WIDE | options))
    model = integration.patch(copy.deepcopy(stock), quantize=type)
    for name in formats(model):
        values = model.get_submodule(name).weight.quantized.dequantize()
        layer = stock.get_submodule(name)
        layer.weight = torch.nn.Parameter(values.T if hasattr(layer, "nf") else values)
    return stock, model


# ---- patch(quantize=) ----------------------------------------------------------------------------


def hard_weights():
    """With blocks of zeros, ties for the largest, and values halfway between two codes."""
    weight = sample((40, 96), distribution="outliers") * np.geomspace(1e-8, 1e3, 40)[:, None]
    weight[0] = 0
    weight[1] = np.tile([-1, 1, 1, -1], 24)
    weight[2] = np.tile(np.r_[127, -15:16] + np.r_[0, np.full(31, 0.5)], 3)
    weight[3] = np.tile(np.r_[-16:16] / 2, 3)
    return weight.astype(np.float32)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_0"])
def test_blocks_have_the_bits_of_the_gguf_packages(monkeypatch, type):
    gguf = pytest.importorskip("gguf")
    monkeypatch.setattr("treadle.transformers._quantizing._WEIGHTS_AT_ONCE", 1000)
    for weight in torch.tensor(hard_weights()), torch.tensor(hard_weights()).bfloat16():
        expected = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[type])
        np.testing.assert_array_equal(quantized(weight, type).blocks, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0"])
def test_a_gpu_gives_the_same_blocks(type):
    weight = torch.tensor(np.concatenate([hard_weights(), sample((4096, 96))]))
    assert quantized(weight.cuda(), type).blocks.cpu().equal(quantized(weight, type).blocks)


@each_device
@pytest.mark.parametrize(
    ("architecture", "type"),
    [("llama", "Q4_0"), ("qwen2", "Q8_0"), ("phi3", "Q4_0"), ("gemma2", "Q4_0"), ("gpt2", "Q8_0")],
)
def test_a_converted_model_generates_as_its_rounded_weights_do(device, architecture, type):
    stock, model = quantized_pair(architecture, type, device)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    assert_same_generation(stock, model, batch("left", device))


@pytest.mark.parametrize("pattern", ["*.h.1.*", "transformer.h.1"])
def test_each_layer_that_is_not_kept_is_converted_from_its_own_weight(pattern):
    stock = build("gpt2")
    model = integration.patch(copy.deepcopy(stock), quantize="Q4_0", keep=[pattern])
    names = [f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc")]
    assert formats(model) == {
        **dict.fromkeys([*names, "transformer.h.0.mlp.c_proj"], "Q4_0"),
        **dict.fromkeys(["transformer.wte", "lm_head"], "Q8_0"),
    }
    for name in names:
        expected = quantized(stock.get_submodule(name).weight.T.contiguous(), "Q4_0").blocks
        assert model.get_submodule(name).weight.blocks.equal(expected)


@pytest.mark.parametrize("kept", ["lm_head", "model.embed_tokens"])
def test_a_tied_weight_is_kept_by_either_of_its_names(kept):
    model = build("llama", **WIDE, tie_word_embeddings=True)
    integration.patch(model, quantize="Q8_0", keep=[kept])
    assert len(formats(model)) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.filterwarnings("error:patch")
def test_a_layer_is_converted_only_once():
    model = integration.patch(build("llama", **WIDE), quantize="Q8_0")
    integration.patch(model, quantize="Q8_0")
    with pytest.warns(UserWarning, match="another quantized type already: .*q_proj and 13 more"):
        integration.patch(model, quantize="Q4_0")
    assert set(formats(model).values()) == {"Q8_0"}


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_mlps_are_one_gated_linear(calls, architecture):
    integration.patch(build(architecture, **WIDE), quantize="Q4_0")(tokens((1, 3)))
    weights = [arguments[1:] for name, arguments, *_ in calls if name == "gated_linear"]
    assert [[w.type for w in pair] for pair in weights] == [["Q4_0"] * 2] * 2
    assert count(calls, "gated") + count(calls, "glu") == 0


@each_device
def test_a_converted_model_moves_casts_and_copies(device):
    stock, model = quantized_pair("llama", "Q8_0", tie_word_embeddings=True)
    inputs = tokens((2, 5))
    expected = stock(inputs).logits
    model.tie_weights()
    assert_same(model(inputs).logits, expected)
    for same in pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert_same(same.to(str(device))(inputs.to(str(device))).logits.cpu(), expected)
        assert same.lm_head.weight.blocks is same.model.embed_tokens.weight.blocks

    narrow = model.to(str(device), torch.bfloat16)(inputs.to(str(device))).logits
    assert narrow.dtype == model.dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert (narrow.cpu() - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_replaces_the_blocks(tmp_path, assign):
    stock, model = quantized_pair("llama", "Q4_0")
    _, other = quantized_pair("llama", "Q4_0", initializer_range=0.02)
    other(tokens((1, 4)))
    other.load_state_dict(model.state_dict(), assign=assign)
    assert_same(other(tokens((1, 4))).logits, stock(tokens((1, 4))).logits)
    with pytest.raises(treadle.UnsupportedError, match="the model has quantized layers"):
        model.save_pretrained(tmp_path)
    with pytest.raises(treadle.UnsupportedError, match="resize it before it is quantized"):
        model.resize_token_embeddings(128)


@each_device
def test_gradients_pass_through_quantized_layers(device):
    models, inputs = quantized_pair("qwen2", "Q4_0", device), tokens((2, 6), device)
    with torch.enable_grad():
        for model in models:
            model(inputs, labels=inputs).loss.backward()
    stock, model = models
    for name, parameter in model.named_parameters():
        assert_same(parameter.grad, stock.get_parameter(name).grad)


def test_layers_that_are_left_are_named_with_the_reason():
    model = build("llama")
    model.lm_head.__class__ = type("Adapted", (torch.nn.Linear,), {})
    with pytest.warns(UserWarning, match="not converted") as caught:
        integration.patch(model, quantize="Q8_0")
    assert [str(warning.message).partition(", as ")[2] for warning in caught] == [
        "their rows are not whole blocks of 32: model.layers.0.mlp.down_proj and 1 more",
        "they are not plain linear layers: lm_head",
    ]
    assert len(formats(model)) == 12


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (0, {"quantize": "Q4_K"}, "quantize is 'Q4_K', but must be Q8_0 or Q4_0"),
        (0, {"quantize": "Q4_0", "keep": ["head"]}, "keep has 'head', which names no layer"),
        (np.nan, {"quantize": "Q8_0"}, "layers.1.mlp.up_proj.weight holds nan"),
        (-1e6, {"quantize": "Q4_0"}, r"holds 1e\+06, but Q4_0 holds magnitudes up to 524032"),
    ],
)
def test_a_refused_conversion_changes_nothing(value, options, message):
    model = build("llama", **WIDE)
    model.model.layers[1].mlp.up_proj.weight[3, 5] = value
    with pytest.raises(treadle.InvalidValueError, match=message):
        integration.patch(model, **options)
    assert not formats(model)
    assert model.config._attn_implementation == "eager"


# ---- GGUF files ----------------------------------------------------------------------------------

# The names that llama.cpp gives, and a mixture of types like that of Q4_K_M.
GGUF_LAYERS = {
    "model.embed_tokens": ("token_embd", "Q6_K"),
    "lm_head": ("output", "Q6_K"),
    "model.norm": ("output_norm", None),
    "input_layernorm": ("attn_norm", None),
    "self_attn.q_proj": ("attn_q", "Q4_K"),
    "self_attn.k_proj": ("attn_k", None),
    "self_attn.v_proj": ("attn_v", "Q6_K"),
    "self_attn.o_proj": ("attn_output", "Q5_K"),
    "self_attn.q_norm": ("attn_q_norm", None),
    "self_attn.k_norm": ("attn_k_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
    "mlp.gate_proj": ("ffn_gate", "Q4_K"),
    "mlp.up_proj": ("ffn_up", "Q8_0"),
    "mlp.down_proj": ("ffn_down", "Q5_0"),
}
GGUF_SIZES = {"hidden_size": 256, "intermediate_size": 96, "head_dim": 64, "rms_norm_eps": 1e-5}
GGUF_SETTINGS = {
    "embedding_length": 256,
    "feed_forward_length": 96,
    "block_count": 2,
    "context_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 500.0,
    "tokenizer.ggml.padding_token_id": 0,
}


def gguf_model(architecture, rope=(), **options):
    """A stock model, and the tensors that llama.cpp's converter would write for it."""
    rng, tensors = np.random.default_rng(0), {}
    rope = {"rope_type": "default", "rope_theta": 500.0, **dict(rope)}
    options |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "rope_parameters": rope}
    stock = build(architecture, **GGUF_SIZES, **options)
    for name, parameter in stock.named_parameters():
        index, layer, suffix = re.fullmatch(r"(?:model\.layers\.(\d)\.)?(.*)\.(.*)", name).groups()
        stored, type = GGUF_LAYERS[layer]
        type = type if suffix == "weight" else None
        if type:
            weight = random_gguf(rng, type, *parameter.shape)
            parameter.copy_(torch.tensor(dense(weight)))
        rows = weight.blocks if type else parameter.numpy()
        if architecture == "llama" and stored in ("attn_q", "attn_k"):
            rows = rows.reshape(-1, 2, 32, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
        prefix = f"blk.{index}." if index else ""
        tensors[f"{prefix}{stored}.{suffix}"] = (rows, type) if type else rows
    return stock, tensors


def assert_loads_as(stock, path, device="cpu"):
    model = integration.load(path, dtype=torch.float32, device=str(device))
    assert_same_generation(stock.to(str(device)), model, batch("left", device))
    return model


@each_device
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"attention_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
    ],
)
def test_a_gguf_model_keeps_its_blocks(tmp_path, device, architecture, options):
    stock, tensors = gguf_model(architecture, **options)
    path = write_gguf(tmp_path / "m.gguf", tensors, GGUF_SETTINGS, architecture)
    model = assert_loads_as(stock, path, device)
    assert len(formats(model)) == 14
    stored = sum((x[0] if isinstance(x, tuple) else x).nbytes for x in tensors.values())
    assert stored <= model.get_memory_footprint() < stored + 1000
    assert integration.load(path)(tokens((1, 2))).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_a_gguf_models_rope_is_scaled(tmp_path, kind):
    rope = {"rope_type": kind, "factor": 4.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 16}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    stock, tensors = gguf_model("llama", rope)
    scaling = {"type": kind, "factor": 4.0, "original_context_length": 16}
    settings = {f"rope.scaling.{key}": value for key, value in scaling.items() if kind != "llama3"}
    if kind == "llama3":
        plain = 500 ** -(np.arange(32, dtype=np.float32) / 32)
        tensors["rope_freqs.weight"] = plain / stock.model.rotary_emb.inv_freq.numpy()
    assert_loads_as(stock, write_gguf(tmp_path / "m.gguf", tensors, GGUF_SETTINGS | settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "mamba"}, "general.architecture is 'mamba', but must be one of llama"),
        ({"block_count": None}, "its metadata lacks llama.block_count"),
        ({"block_count": 1}, r"blk.1.attn_k.weight has no place in LlamaForCausalLM"),
        ({"block_count": 3}, "there is no tensor blk.2.attn_q.weight"),
        ({"feed_forward_length": 64}, r"blk.0.ffn_gate.weight has shape \[96, 256\], but"),
        ({"expert_count": 8}, "llama.expert_count is 8, but must be 0"),
        ({"rope.dimension_count": 32}, "llama.rope.dimension_count is 32, but must be 64"),
        ({"rope.scaling.type": "longrope"}, "llama.rope.scaling.type is 'longrope'"),
    ],
)
def test_a_gguf_model_that_would_differ_is_refused(tmp_path, change, message):
    settings = {key: x for key, x in (GGUF_SETTINGS | change).items() if x is not None}
    architecture = settings.pop("architecture", "llama")
    path = write_gguf(tmp_path / "m.gguf", gguf_model("llama")[1], settings, architecture)
    with pytest.raises(treadle.Error, match=f"m.gguf: {message}"):
        integration.load(path)


# ---- EXL3 folders --------------------------------------------------------------------------------


def write_exl3_model(folder, architecture, **options):
    """Returns the stock model. Its vocabulary, its MLPs and its keys need padding."""
    rng, tensors = np.random.default_rng(0), {}
    stock = build(architecture, **options)
    for name, layer in stock.named_modules():
        if isinstance(layer, torch.nn.Linear):
            n, k = layer.weight.shape
            bits = 6 if name == "lm_head" else 3 if name.endswith("up_proj") else 4
            weight = random_exl3(rng, n, k, bits, "mcg")
            layer.weight = torch.nn.Parameter(torch.tensor(dense(weight)).float())
            tensors |= exl3_tensors(name, weight)
            if layer.bias is not None:
                layer.bias.copy_(layer.bias.half())
                tensors[f"{name}.bias"] = np.pad(layer.bias.half().numpy(), (0, -n % 128))
        else:
            tensors |= {key: x.numpy() for key, x in layer.named_parameters(name, recurse=False)}
    write_safetensors(folder / "model.safetensors", tensors)
    config = copy.deepcopy(stock.config)
    config.quantization_config = {"quant_method": "exl3", "bits": 4.0, "head_bits": 6}
    config.save_pretrained(folder)
    return stock


@each_device
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma2"])
def test_an_exl3_model_keeps_its_trellises(tmp_path, device, architecture):
    model = assert_loads_as(write_exl3_model(tmp_path, architecture), tmp_path, device)
    assert list(formats(model).values()) == ["EXL3 mcg"] * 15
    assert model.lm_head.out_features == VOCABULARY

    before = model.lm_head.weight.quantized.dequantize()
    assert model.bfloat16().lm_head.weight.quantized.dequantize().equal(before)


def test_quantized_layers_compile_whole(tmp_path):
    write_exl3_model(tmp_path, "llama")
    _, converted = quantized_pair("phi3", "Q4_0", tie_word_embeddings=True)
    for model in integration.load(tmp_path, dtype=torch.float32), converted:
        layers = torch.nn.Sequential(model.get_input_embeddings(), model.model.layers[0].mlp)
        compiled = torch.compile(layers, backend="eager", fullgraph=True)
        assert_same(compiled(tokens((2, 3))), layers(tokens((2, 3))))


def test_a_folder_of_plain_weights_loads_with_its_generation_settings(tmp_path):
    stock = build("llama", tie_word_embeddings=True)
    stock.generation_config.repetition_penalty = 1.5
    stock.save_pretrained(tmp_path)
    model = assert_loads_as(stock, tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.repetition_penalty == 1.5


def test_a_folder_that_is_not_exl3_is_refused(tmp_path):
    write_exl3_model(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("exl3", "awq"))
    with pytest.raises(treadle.UnsupportedError, match="its quant_method is 'awq'"):
        integration.load(tmp_path)
    config.unlink()
    with pytest.raises(ValueError, match=r"must be a folder that holds config\.json"):
        integration.load(tmp_path)


def test_a_models_dtype_may_be_given_by_name(tmp_path):
    write_exl3_model(tmp_path, "llama")
    assert integration.load(tmp_path, dtype="float16").dtype == torch.float16
    with pytest.raises(TypeError, match="dtype is int8, but must be one of float16, bfloat16"):
        integration.load(tmp_path, dtype=torch.int8)
