"""Real architectures with random weights, patched, against Transformers' own attention."""

import copy
import pickle

import pytest

import treadle
from harness import assert_accurate, each_device, each_dtype
from tiny_models import (
    DECODERS,
    PADDINGS,
    assert_same,
    assert_same_generation,
    batch,
    build,
    count,
    counts,
    integration,
    stock_and_patched,
    tokens,
    torch,
)
from treadle import reference

pytestmark = pytest.mark.usefixtures("no_gradients")

# ---- Same results --------------------------------------------------------------------------------


@each_device
@pytest.mark.parametrize("architecture", DECODERS)
def test_decoders_give_stock_logits_under_any_padding(device, architecture):
    stock, patched = stock_and_patched(architecture, device)
    for padding in PADDINGS:
        inputs = batch(padding, device)
        real = inputs["attention_mask"].bool()
        logits = patched(**inputs).logits
        assert_same(logits[real], stock(**inputs).logits[real])
        assert logits.isfinite().all()
    assert_same(patched(inputs["input_ids"]).logits, stock(inputs["input_ids"]).logits)


@each_device
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gemma2", "gpt_oss"])
def test_generation(device, architecture, cache, padding):
    stock, patched = stock_and_patched(architecture, device)
    assert_same_generation(stock, patched, batch(padding, device), cache_implementation=cache)


@each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_past_a_sliding_window(device, cache):
    stock, patched = stock_and_patched("mistral", device, sliding_window=13)
    assert_same_generation(stock, patched, batch("left", device), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_prefill_in_chunks(architecture, cache):
    stock, patched = stock_and_patched(architecture)
    options = {"cache_implementation": cache, "prefill_chunk_size": 5}
    assert_same_generation(stock, patched, batch("left"), **options)


def test_beam_search():
    assert_same_generation(*stock_and_patched("llama"), batch("left"), num_beams=3)


@each_device
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_an_encoder_gives_stock_states_for_padding_too(device, padding):
    stock, patched = stock_and_patched("bert", device, "AutoModel")
    inputs = batch(padding, device)
    assert_same(patched(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)


@each_device
@pytest.mark.parametrize("targets", [5, 12])  # with 12, the masks look like self-attention's
def test_cross_attention(device, targets):
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.1}
    sizes |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "forced_eos_token_id": None}
    stock, patched = stock_and_patched("bart", device, "AutoModelForSeq2SeqLM", **sizes)
    inputs = batch("right", device)
    decoded = tokens((3, targets), device, seed=1)
    assert_same(*(model(**inputs, decoder_input_ids=decoded).logits for model in (patched, stock)))
    assert_same_generation(stock, patched, inputs)


@each_device
def test_a_window_on_both_sides(device):
    tokens_ids = dict.fromkeys(["eos_token_id", "cls_token_id", "sep_token_id"], 1)
    stock, patched = stock_and_patched(
        "modernbert", device, "AutoModel", local_attention=4, **tokens_ids
    )
    for padding in ("none", "left", "right"):
        inputs = batch(padding, device)
        real = inputs["attention_mask"].bool()
        assert_same(*(model(**inputs).last_hidden_state[real] for model in (patched, stock)))


@each_device
def test_position_bias(device):
    sizes = {"d_kv": 32, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    stock = build("t5", device, "AutoModelForSeq2SeqLM", **sizes)
    if not stock._can_set_attn_implementation():
        pytest.skip("this version's T5 has attention code of its own")
    patched = integration.patch(copy.deepcopy(stock))
    for cache in ("dynamic", "static"):
        assert_same_generation(stock, patched, batch("right", device), cache_implementation=cache)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_windows_and_padding_build_no_mask(padding, calls):
    integration.patch(build("mistral"))(**batch(padding))
    options = next(options for name, _, options, _ in calls if name == "attention")
    assert options["window"] == (4, 0)
    assert {"kv_starts", "kv_lengths", "mask", "cu_seqlens_q"} & options.keys() == {
        "kv_starts" if padding == "left" else "kv_lengths"
    }


def test_a_model_that_passes_no_mask():
    stock, patched = stock_and_patched("vit", kind="AutoModel", image_size=32, patch_size=8)
    image = torch.randn(2, 3, 32, 32)
    assert_same(patched(image).last_hidden_state, stock(image).last_hidden_state)


@each_device
@pytest.mark.parametrize("told_by", ["positions", "offsets", "both"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_sequences_packed_by_the_caller_do_not_see_each_other(device, architecture, told_by):
    stock, patched = stock_and_patched(architecture, device)
    lengths = [5, 1, 9]
    ids = tokens((1, sum(lengths)), device)
    options = {"use_cache": False}
    if told_by != "offsets":  # rotary embeddings are relative, so positions need not restart
        options["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(ids.device)
    if told_by != "positions":
        offsets = torch.tensor([0, 5, 6, 15], device=ids.device)
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    alone = [stock(sequence).logits for sequence in ids.split(lengths, 1)]
    assert_same(patched(ids, **options).logits, torch.cat(alone, 1))


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_callers_own_mask_tensor(padding):
    stock, patched = stock_and_patched("llama")
    ids, real = batch(padding).values()
    visible = torch.ones(12, 12).tril().bool() & real.bool()[:, None, None]
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    expected = stock(ids, attention_mask=additive).logits[real.bool()]
    for mask in (visible, additive):
        assert_same(patched(ids, attention_mask=mask).logits[real.bool()], expected)


def test_a_callers_own_bias_for_each_head():
    stock, patched = stock_and_patched("llama")
    ids, bias = tokens((2, 6)), torch.randn(1, 4, 6, 6)
    bias[..., 2] = torch.finfo(bias.dtype).min
    assert_same(*(model(ids, attention_mask=bias).logits for model in (patched, stock)))


def test_dropout_acts_only_in_training_mode():
    model, ids = integration.patch(build("llama", attention_dropout=0.5)), tokens((1, 6))
    assert model(ids).logits.equal(model(ids).logits)
    assert not model.train()(ids).logits.equal(model(ids).logits)


@each_device
@each_dtype
@pytest.mark.parametrize("padding", ["none", "left"])
def test_each_call_of_a_patched_llama_meets_the_accuracy_rule(device, dtype, padding, calls):
    model = integration.patch(build("llama", device, head_dim=128).to(getattr(torch, dtype)))
    ids = tokens((2, 150), device)
    mask = torch.ones_like(ids)
    mask[0, :41] = padding == "none"
    model.generate(ids, attention_mask=mask, max_new_tokens=2, do_sample=False)

    assert counts(calls) == {"attention": 4, "gated_linear": 4, "linear": 22, "rms_norm": 10}
    for name, arguments, options, result in calls:
        assert_accurate(result, getattr(reference, name)(*arguments, **options), name)


@each_device
def test_autocast_decides_the_dtype(device):
    stock, patched = stock_and_patched("qwen2", device)
    ids = tokens((2, 12), device)
    exact = stock(ids).logits
    with torch.autocast(device.name, torch.bfloat16):
        result, plain = patched(ids).logits, stock(ids).logits
    assert result.dtype == torch.bfloat16
    assert (result - exact).norm() <= 2 * (plain - exact).norm()


def test_a_compiled_model():
    stock, patched = stock_and_patched("llama", num_hidden_layers=1)
    inputs = batch("left")
    real = inputs["attention_mask"].bool()
    compiled = torch.compile(patched, backend="eager")
    assert_same(compiled(**inputs).logits[real], stock(**inputs).logits[real])


# ---- What is patched -----------------------------------------------------------------------------


def test_register_alone_replaces_only_attention(tmp_path, calls):
    stock = build("llama")
    stock.save_pretrained(tmp_path)
    integration.register()
    model = type(stock).from_pretrained(tmp_path, attn_implementation="treadle")
    ids = tokens((2, 9))
    assert_same(model(ids).logits, stock(ids).logits)
    assert [name for name, *_ in calls] == ["attention"] * 2


@pytest.mark.parametrize(
    ("architecture", "options", "expected"),
    [
        ("llama", {}, {"linear": 11, "gated_linear": 2, "rms_norm": 5}),
        ("llama", {"mlp_bias": True}, {"linear": 15, "gated": 2, "rms_norm": 5}),
        ("gemma3_text", {}, {"linear": 11, "gated_linear": 2, "rms_norm": 13}),
        ("olmo2", {}, {"linear": 11, "gated_linear": 2, "rms_norm": 9}),
        ("phi3", {}, {"linear": 7, "gated_linear": 2, "rms_norm": 5}),
        ("gpt2", {}, {"linear": 9}),
    ],
)
def test_patch_reaches_every_layer(architecture, options, expected, calls):
    stock, patched = stock_and_patched(architecture, **options)
    ids = tokens((1, 4))
    assert_same(integration.patch(patched)(ids).logits, stock(ids).logits)
    assert counts(calls) == {"attention": 2, **expected}


@pytest.mark.parametrize(("architecture", "name"), [("llama", "up_proj"), ("phi3", "gate_up_proj")])
@pytest.mark.parametrize("change", ["hook", "pre_hook", "forward", "adapter"])
def test_a_projection_that_is_changed_later_is_still_called(architecture, name, change, calls):
    stock, patched = stock_and_patched(architecture)
    for model in stock, patched:
        mlp = model.model.layers[0].mlp
        layer = getattr(mlp, name)
        if change == "hook":
            layer.register_forward_hook(lambda _, __, result: 2 * result)
        elif change == "pre_hook":
            layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
        elif change == "forward":
            layer.forward = lambda x, own=layer.forward: 2 * own(x)
        else:
            setattr(mlp, name, torch.nn.Sequential(layer, torch.nn.Tanh()))
    ids = tokens((1, 4))
    assert_same(patched(ids).logits, stock(ids).logits)
    assert count(calls, "gated_linear") == 1


def rms(x, axis=-1, power=2):
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 0.25)


# Each is a function of x and the weight, and whether it is Treadle's rms_norm.
NORMS = {
    "llama": (lambda x, w: w * rms(x.to(torch.float32)).to(x.dtype), True),
    "gemma": (lambda x, w: (rms(x.float()) * (1.0 + w.float())).type_as(x), True),
    "stays_float32": (lambda x, w: w * rms(x.float()), False),
    "centred": (lambda x, w: w * rms(x - x.mean(-1, keepdim=True)).type_as(x), False),
    "scaled": (lambda x, w: 2 * w * rms(x).type_as(x), False),
    "biased": (lambda x, w: w * rms(x).type_as(x) + w, False),
    "other_axis": (lambda x, w: w * rms(x, axis=-2).type_as(x), False),
    "other_power": (lambda x, w: w * rms(x, power=4).type_as(x), False),
    "truncated": (lambda x, w: (w * rms(x).to(torch.int32)).type_as(x), False),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_known_by_what_it_computes(name, calls):
    function, is_replaced = NORMS[name]
    model = build("llama", num_hidden_layers=1).half()

    class Changed(type(model.model.norm)):
        def forward(self, x):
            return function(x, self.weight)

    model.model.norm.__class__ = Changed
    norm, x = integration.patch(model).model.norm, torch.randn(3, 128).half()
    torch.testing.assert_close(norm(x), function(x, norm.weight), rtol=2e-3, atol=1e-5)
    assert count(calls, "rms_norm") == is_replaced


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_norm_of_mixed_dtypes_keeps_the_models_own_rule(architecture):
    stock, patched = stock_and_patched(architecture)
    x = torch.randn(3, 128).bfloat16()
    torch.testing.assert_close(patched.model.norm(x), stock.model.norm(x), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["scaled", "in_place", "swapped", "untraceable"])
def test_an_mlp_with_llamas_names_keeps_its_own_meaning(change):
    stock = build("llama")

    class Changed(type(stock.model.layers[0].mlp)):
        def forward(self, x):
            gate, up = self.gate_proj(x), self.up_proj(x)
            if change == "in_place":
                gate.clamp_(max=0.5)
            elif change == "swapped":
                gate, up = up, gate
            elif change == "scaled" or x.sum() != 0:
                gate = gate * 3
            return self.down_proj(self.act_fn(gate) * up)

    stock.model.layers[0].mlp.__class__ = Changed
    ids = tokens((1, 7))
    assert_same(integration.patch(copy.deepcopy(stock))(ids).logits, stock(ids).logits)


def test_a_patched_model_saves_and_copies():
    stock, patched = stock_and_patched("llama", tie_word_embeddings=True)
    assert patched.state_dict().keys() == stock.state_dict().keys()
    assert patched.lm_head.weight is patched.model.embed_tokens.weight
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    for parameter in patched.parameters():
        parameter.zero_()
    ids = tokens((1, 7))
    for model in copies:
        assert_same(model(ids).logits, stock(ids).logits)


# ---- Refusals ------------------------------------------------------------------------------------


def test_refusals():
    model = integration.patch(build("llama"))
    ids = tokens((1, 6))
    with pytest.raises(treadle.InvalidValueError, match=r"shape \[1, 3, 6, 6\]"):
        model(ids, attention_mask=torch.zeros(1, 3, 6, 6))
    with pytest.raises(treadle.UnsupportedError, match="block_table"):
        model(ids, block_table=ids)
    with pytest.raises(treadle.UnsupportedError, match="output_attentions"):
        model(ids, output_attentions=True)
    with torch.enable_grad(), pytest.raises(treadle.UnsupportedError, match="no_grad"):
        model(ids, past_key_values=integration.Cache())
    with pytest.raises(TypeError, match="PreTrainedModel"):
        integration.patch(torch.nn.Linear(2, 2))


def test_a_model_that_cannot_switch_its_attention_is_refused(monkeypatch):
    model = build("llama")
    monkeypatch.setattr(model, "_can_set_attn_implementation", lambda: False)
    with pytest.raises(treadle.UnsupportedError, match="attention code of its own"):
        integration.patch(model)


@pytest.mark.parametrize("use", [lambda m: torch.ones(1) + m, lambda m: m[0], lambda m: m.dtype])
def test_a_model_that_computes_with_its_mask_is_refused(use):
    model = integration.patch(build("llama"))
    model.model.layers[0].self_attn.forward = lambda attention_mask, **_: use(attention_mask)
    with pytest.raises(treadle.UnsupportedError, match="computes with its attention mask"):
        model(tokens((1, 6)))


# ---- Treadle's cache ----


def assert_same_with_cache(stock, patched, inputs, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = stock.generate(**inputs, **options)
    result = patched.generate(**inputs, **options, past_key_values=integration.Cache(page_size=4))
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert_same(result.logits, expected.logits)


@each_device
@pytest.mark.parametrize("architecture", DECODERS)
def test_a_plain_cache_generates_the_same_tokens(device, architecture):
    assert_same_with_cache(*stock_and_patched(architecture, device), batch("left", device))


@pytest.mark.parametrize("padding", ["none", "right", "holes"])
def test_a_cache_takes_any_padding_and_a_prompt_in_pieces(padding):
    stock, patched = stock_and_patched("gemma2")
    inputs, cache = batch(padding), integration.Cache(page_size=5)
    ids, mask = inputs.values()
    pieces = [
        patched(ids[:, start:end], mask[:, :end], past_key_values=cache).logits
        for start, end in [(0, 7), (7, 8), (8, 12)]
    ]
    assert_same(torch.cat(pieces, 1)[mask.bool()], stock(**inputs).logits[mask.bool()])


def test_a_cache_follows_beams_and_rejected_drafts():
    stock, patched = stock_and_patched("llama")
    assert_same_with_cache(stock, patched, batch("left"), num_beams=3)
    prompt = {"input_ids": tokens((1, 4)).repeat(1, 3)}
    assert_same_with_cache(stock, patched, prompt, prompt_lookup_num_tokens=3)


def test_a_copy_of_a_cache_continues_a_shared_prefix():
    stock, patched = stock_and_patched("llama")
    ids, prefix = tokens((1, 12)), integration.Cache(page_size=4)
    patched(ids[:, :6], past_key_values=prefix)
    cache = copy.deepcopy(prefix)
    cache.batch_repeat_interleave(2)
    both = torch.cat([ids, torch.cat([ids[:, :6], ids[:, :6]], 1)])
    assert_same(patched(both[:, 6:], past_key_values=cache).logits, stock(both).logits[:, 6:])
    assert (prefix.get_seq_length(), cache.get_seq_length()) == (6, 12)
    with pytest.raises(treadle.InvalidValueError, match="holds a batch of 2, but got one of 1"):
        patched(ids, past_key_values=cache)
    cache.reset()
    assert_same(patched(ids, past_key_values=cache).logits, stock(ids).logits)


@each_device
def test_a_quantized_cache_is_read_as_it_is_stored(device, calls):
    stock, patched = stock_and_patched("llama", device)
    ids = tokens((2, 40), device)
    expected, errors, sizes = stock(ids).logits, [], []
    for format in ("int8", "fp8", "int4"):
        calls.clear()
        cache = integration.Cache(format)
        pieces = [patched(part, past_key_values=cache).logits for part in ids.split(39, 1)]
        errors.append(((torch.cat(pieces, 1) - expected).norm() / expected.norm()).item())
        sizes.append(cache.nbytes)
        read = [x for name, arguments, *_ in calls if name == "attention" for x in arguments[1:]]
        assert [(x.format, x.rotated) for x in read] == [(format, True)] * 8
    # Rounding alone leaves errors of 0.5%, 2.5% and 9% in the keys and the values.
    assert errors == sorted(errors)
    assert errors[0] < 0.03
    assert sizes[2] / sizes[0] == 4.5 / 8.5


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_other_attention_cannot_read_the_cache(implementation):
    model = build("llama")
    model.set_attn_implementation(implementation)
    with pytest.raises(treadle.UnsupportedError, match="only Treadle's attention can read"):
        model(tokens((1, 4)), past_key_values=integration.Cache())
