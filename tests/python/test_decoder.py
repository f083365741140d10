"""examples/decoder against Transformers, and on checkpoints and arguments that it must refuse."""

import copy
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import real_models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "decoder"

each_device = pytest.mark.parametrize(
    "device", [pytest.param([], id="cpu"), pytest.param(["--gpu"], id="gpu", marks=pytest.mark.gpu)]
)

SMALL = {
    "vocab_size": 1500,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

# A model's type, its settings, and its prompt's length. A GPU's decoding kernel takes over from 128
# keys, and the 40 new tokens span several of its rounds of steps.
MODELS = {
    "plain": ("llama", {}, 1),
    "llama3": (
        "llama",
        {"num_key_value_heads": 2, "head_dim": 128, "rope_parameters": LLAMA3_ROPE},
        150,
    ),
    "tied": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}, 7),
    "window": ("mistral", {"num_key_value_heads": 2, "sliding_window": 12}, 100),
}
NEW_TOKENS = 40


@pytest.fixture(scope="module")
def program():
    """Where `make pack` puts it, or else the one that was built last."""
    folders = [EXAMPLE, *(ROOT / "build" / name / "examples/decoder" for name in ("cuda", "cpu"))]
    found = [path for folder in folders if (path := folder / "treadle_decoder").exists()]
    if not found:
        pytest.skip("needs treadle_decoder, which `make test` builds")
    return max(found, key=lambda path: path.stat().st_mtime)


def run(program, *arguments):
    command = [str(word) for word in (program, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def decode(program, folder, prompt, *options, count=NEW_TOKENS):
    result = run(program, *options, "--tokens", count, folder, *prompt)
    assert result.returncode == 0, result.stderr
    return [int(word) for word in result.stdout.split()]


def small_model(name):
    """(float32 model, prompt). Weights are large enough that every part of a layer matters."""
    kind, settings, length = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SMALL, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    random = np.random.default_rng(0)
    for _, weight in sorted(model.named_parameters()):
        mean, deviation = (1, 0.2) if weight.ndim == 1 else (0, 0.1)
        weight.copy_(torch.from_numpy(random.normal(mean, deviation, weight.shape)))
    return model, random.integers(3, config.vocab_size, length).tolist()


def logits_of(model, prompt, tokens):
    """Those from which each token was to be chosen, given the ones before it."""
    sequence = torch.tensor([prompt + tokens[:-1]])
    return model(sequence, logits_to_keep=len(tokens)).logits[0].float()


def leads(logits):
    first, second = logits.topk(2).values.T
    return first - second


def assert_equal_greedy_tokens(model, prompt, tokens):
    options = {"max_new_tokens": len(tokens), "eos_token_id": None, "do_sample": False}
    ids = torch.tensor([prompt])
    sequence = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    expected = sequence[0, len(prompt) :].tolist()
    assert leads(logits_of(model, prompt, expected)).min() > 5e-4, "the test has a near tie"
    assert tokens == expected


def assert_greedy_but_for_ties(folder, prompt, tokens):
    """In 16 bits two right programs part ways at a near tie, so each step is judged by itself.

    Its token must be the float32 model's choice, or trail that by no more than the errors of two of
    Transformers' own 16-bit logits. About two steps in three leave just one such token.
    """
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = logits_of(load(folder, dtype="float32").requires_grad_(False), prompt, tokens)
    rounded = logits_of(load(folder, dtype="auto").requires_grad_(False), prompt, tokens)
    tie = 2 * (rounded - exact).abs().amax(1)
    assert (leads(exact) > tie).float().mean() > 0.25, "the test has too many near ties"
    shortfall = exact.amax(1) - exact[range(len(tokens)), tokens]
    assert (shortfall <= tie).all(), (shortfall / tie).tolist()


# ---- Against Transformers ------------------------------------------------------------------------


@each_device
@pytest.mark.parametrize("name", MODELS)
def test_float32_tokens_equal_transformers(program, device, name, tmp_path):
    model, prompt = small_model(name)
    model.save_pretrained(tmp_path)
    tokens = decode(program, tmp_path, prompt, *device)
    assert len(tokens) == NEW_TOKENS and len(set(tokens)) > NEW_TOKENS / 4
    assert_equal_greedy_tokens(model, prompt, tokens)


@each_device
@pytest.mark.parametrize(
    ("name", "dtype"), [("llama3", "bfloat16"), ("tied", "bfloat16"), ("window", "float16")]
)
def test_16_bit_tokens_equal_transformers_but_for_ties(program, device, name, dtype, tmp_path):
    model, prompt = small_model(name)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path)
    tokens = decode(program, tmp_path, prompt, *device)
    assert len(tokens) == NEW_TOKENS
    assert_greedy_but_for_ties(tmp_path, prompt, tokens)


def test_shards_and_the_config_of_transformers_4(program, tmp_path):
    model, prompt = small_model("llama3")
    model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    scaling = dict(LLAMA3_ROPE)
    configure(
        tmp_path, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling
    )
    assert_equal_greedy_tokens(model, prompt, decode(program, tmp_path, prompt))


@each_device
def test_a_stop_token_is_the_last(program, device, folder):
    tokens = decode(program, folder, [5], *device)
    stop = tokens[20]
    stopped = decode(program, folder, [5], *device, "--stop", stop)
    assert stopped == tokens[: tokens.index(stop) + 1]


@pytest.mark.parametrize("count", [0, 1, 255])
def test_any_count_that_fits_the_context(program, folder, count):
    assert len(decode(program, folder, [5], count=count)) == count


def run_script(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLE / name))["main"]()


def test_pretrained_model(program, tmp_path, monkeypatch, capsys):
    tokenizer, model = real_models.load(real_models.DECODER)
    published = Path(transformers.utils.cached_file(real_models.DECODER, "config.json")).parent
    question = real_models.SENTENCES[4]
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    model.save_pretrained(tmp_path)
    assert_equal_greedy_tokens(model, prompt, decode(program, tmp_path, prompt, count=24))
    shutil.rmtree(tmp_path)  # half a gigabyte

    tokens = decode(program, published, prompt, count=24)
    assert_greedy_but_for_ties(published, prompt, tokens)

    capsys.readouterr()
    options = ["--model", published, "--tokens", 24]
    assert run_script("chat.py", monkeypatch, program, question, *options) == 0
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"


def test_the_comparison_script(program, folder, monkeypatch, capsys):
    run_script("compare.py", monkeypatch, program, "--model", folder, "--steps", 4, "--rounds", 1)
    assert float(capsys.readouterr().out.split()[-1].removesuffix("x")) > 0


@pytest.mark.gpu
def test_the_gpu_benchmark(program, tmp_path):
    settings = SMALL | {"model_type": "llama", "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    result = run(program.with_name("treadle_decoder_bench"), tmp_path / "config.json")
    assert result.returncode == 0, result.stderr
    assert "of a plain read's" in result.stdout


# ---- Refusals ------------------------------------------------------------------------------------

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    small_model("plain")[0].save_pretrained(tmp_path)
    return tmp_path


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(result, message):
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is gemma, but must be llama or mistral"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"attention_bias": True}, "attention_bias is set, but is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is set"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "'original_max_position_embeddings' not"),
        ({"rope_parameters": {"rope_theta": -1}}, "the rope settings give a frequency of"),
        ({"hidden_size": None}, "hidden_size must be given"),
        ({"hidden_size": "128"}, "hidden_size must be given"),
        ({"num_attention_heads": 0}, "num_attention_heads must be given, from 1 to"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 64}, "has shape [320,128], but config.json implies [64,128]"),
    ],
)
def test_a_bad_config_is_refused(program, folder, changes, message):
    configure(folder, **changes)
    assert_refused(run(program, folder, 5), message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", None, "cannot be opened"),
        ("config.json", lambda data: data[:50], "[json.exception.parse_error"),
        ("model.safetensors", None, "cannot be opened"),
        ("model.safetensors", lambda data: b"", "is truncated, or is not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "is truncated, or is not"),
        ("model.safetensors", lambda data: data[:-1], "is truncated: model.norm.weight takes"),
    ],
)
def test_a_damaged_file_is_named(program, folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(run(program, folder, 5), f"{path}: {message}")


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        (UP, "float16", f"{UP} is F16, but the embeddings are F32"),
        ("model.embed_tokens.weight", "int8", "the embeddings are I8, but must be BF16, F16 or"),
    ],
)
def test_a_wrong_dtype_is_refused(program, folder, name, dtype, message):
    path = folder / "model.safetensors"
    tensors = safetensors.load(path.read_bytes())
    safetensors.save_file(tensors | {name: tensors[name].to(getattr(torch, dtype))}, path)
    assert_refused(run(program, folder, 5), message)


@pytest.mark.parametrize(
    ("options", "prompt", "message"),
    [
        ([], [], "usage: "),
        (["--fast"], [5], "usage: "),
        ([], ["loom"], "'loom' is not a count or a token id"),
        ([], [5, 1500], "each from 0 to 1499"),
        (["--tokens", 256], [5], "come to 257, but the model's context holds 256"),
    ],
)
def test_bad_arguments_are_refused(program, folder, options, prompt, message):
    assert_refused(run(program, *options, folder, *prompt), message)
