"""Pretrained models where they can be downloaded, and tensors captured from them everywhere."""

import copy
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import real_models
import treadle
from harness import assert_accurate, each_device, each_dtype, each_kernel
from real_models import DECODER, ENCODER, GPT2, SENTENCES
from treadle import reference

EXAMPLES = Path(__file__).parents[2] / "examples"


def stock_and_patched(name):
    tokenizer, stock = real_models.load(name)
    return tokenizer, stock, pytest.importorskip("treadle.transformers").patch(copy.deepcopy(stock))


@pytest.fixture(scope="module")
def decoder():
    return stock_and_patched(DECODER)


@pytest.mark.parametrize("prompts", [[SENTENCES[4]], SENTENCES[:3]], ids=["alone", "padded"])
def test_greedy_tokens_equal_stock(decoder, prompts):
    tokenizer, stock, patched = decoder
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    options = {"min_new_tokens": 24, "max_new_tokens": 24, "do_sample": False}
    expected = stock.generate(**inputs, **options)
    assert patched.generate(**inputs, **options).tolist() == expected.tolist()


def test_gpt2_gives_eager_logits_on_padded_batches():
    tokenizer, stock, patched = stock_and_patched(GPT2)
    stock.set_attn_implementation("eager")
    tokenizer.pad_token = tokenizer.eos_token
    for side in ("left", "right"):
        inputs = tokenizer(SENTENCES[:3], padding=True, padding_side=side, return_tensors="pt")
        real = inputs["attention_mask"].bool()
        result, expected = (model(**inputs).logits[real] for model in (patched, stock))
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-3)  # of logits near -100


def test_rotating_real_queries_and_keys_leaves_attention_unchanged(decoder):
    tokenizer, _, patched = decoder
    inputs = tokenizer(" ".join(SENTENCES[:3]), return_tensors="pt")
    layers = real_models.calls_of("attention", patched, inputs)
    assert len(layers) == patched.config.num_hidden_layers
    for (q, k, v), options in layers:
        rotated = treadle.attention(treadle.hadamard(q), treadle.hadamard(k), v, **options)
        assert_accurate(rotated, reference.attention(q, k, v, **options))


def test_a_ragged_batch_is_embedded_through_the_packed_path():
    tokenizer, stock, patched = stock_and_patched(ENCODER)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    real = inputs["attention_mask"]

    def embed(model):
        total = (model(**inputs).last_hidden_state * real[..., None]).sum(1)
        return total / total.norm(dim=1, keepdim=True)

    assert (embed(patched) * embed(stock)).sum(1).min() >= 0.9999
    layers = real_models.calls_of("attention", patched, inputs)
    assert len(layers) == patched.config.num_hidden_layers
    for (_, k, _), options in layers:
        assert k.shape == (real.sum(), 12, 32)
        assert options["cu_seqlens_k"].diff().tolist() == real.sum(1).tolist()


@pytest.fixture
def run_example(decoder, monkeypatch, capsys):
    """Gives what it prints. It runs in this process, which has imported Transformers already."""

    def run(name, *words):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *words])
        assert not runpy.run_path(str(EXAMPLES / name))["main"]()
        return capsys.readouterr().out

    return run


def test_the_example_answers(run_example):
    assert "Paris" in run_example("generate.py", "What is the capital of France?", "--tokens=12")


def test_int8_is_faithful_and_rotation_helps_int4(run_example):
    table = run_example("cache_quality.py", "--tokens=128")
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| int")]
    divergence = {(row[0][2:], row[1] == "yes"): float(row[3]) for row in rows}
    assert max(divergence["int8", False], divergence["int8", True]) < 0.002
    assert divergence["int4", True] < divergence["int4", False]


def test_quantized_weights_cost_what_their_rounding_does(run_example):
    """The divergences are those of stock Transformers on weights that the gguf package rounded."""
    table = run_example("perplexity.py", "--tokens=64")
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| Q")]
    assert [float(row[2]) for row in rows] == pytest.approx([0.0025, 0.472], rel=0.02)


# ---- Captured tensors ----------------------------------------------------------------------------


def captured(device, dtype, *names):
    with np.load(real_models.CAPTURED) as arrays:
        return device.put(*(arrays[name].astype(dtype) for name in names))


def check_attention(kernel, *qkv, **options):
    if refusal := treadle.explain("attention", *qkv, **options).refusals[kernel]:
        pytest.skip(refusal)
    results = treadle.attention(*qkv, **options, return_lse=True, kernel=kernel)
    for result, expected in zip(
        results, reference.attention_with_lse(*qkv, **options), strict=True
    ):
        assert_accurate(result, expected)


@each_kernel("attention")
@each_dtype
def test_captured_decoder_attention(device, kernel, dtype):
    q, k, v = captured(device, dtype, "decoder_q", "decoder_k", "decoder_v")
    check_attention(kernel, q, k, v, causal=True)
    check_attention(kernel, q[:, -1:], k, v, causal=True)


@each_kernel("attention")
@each_dtype
def test_captured_encoder_attention(device, kernel, dtype):
    qkv = captured(device, dtype, "encoder_q", "encoder_k", "encoder_v")
    check_attention(kernel, *qkv, cu_seqlens_q=captured(device, "int32", "encoder_offsets"))


@each_device
@each_dtype
def test_captured_activations(device, dtype):
    gate, value, q, k = captured(device, dtype, "gate", "value", "decoder_q", "decoder_k")
    hidden = treadle.gated(gate, value)
    assert_accurate(hidden, reference.gated(gate, value))
    assert_accurate(treadle.hadamard(hidden, block=128), reference.hadamard(hidden, block=128))
    queries, keys = q.swapaxes(1, 2), k.swapaxes(1, 2).swapaxes(2, 3)
    assert_accurate(treadle.matmul(queries, keys), reference.matmul(queries, keys))
