"""Real architectures with random weights. Importing this skips a module that lacks Transformers."""

import collections
import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("treadle.transformers")

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2}
DECODERS = {
    "llama": GROUPED,
    "qwen2": GROUPED,  # biases
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**GROUPED, "head_dim": 32, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**GROUPED, "head_dim": 32, "sliding_window": 5, "num_local_experts": 4},  # sinks
    "gemma3_text": {**GROUPED, "head_dim": 64, "sliding_window": 64},  # its own scale, and GELU
    "phi3": GROUPED,  # fused projections
    "gpt2": {"intermediate_size": None},  # transposed weights
}
PADDINGS = {
    "none": ["111111111111", "111111111111", "111111111111"],
    "left": ["000001111111", "111111111111", "000000000001"],
    "right": ["111111100000", "111111111111", "100000000000"],
    "holes": ["001110011111", "110111111100", "000000000000"],
}


def build(architecture, device="cpu", kind="AutoModelForCausalLM", **options):
    settings = {**SIZES, **DECODERS.get(architecture, {}), **options}
    config = transformers.AutoConfig.for_model(architecture, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
        elif name.endswith("norm.weight"):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(str(device)).eval()


def stock_and_patched(*arguments, **options):
    stock = build(*arguments, **options)
    return stock, integration.patch(copy.deepcopy(stock))


def tokens(shape, device="cpu", seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, shape, generator=random).to(str(device))


def batch(padding, device="cpu"):
    mask = torch.tensor([list(map(int, row)) for row in PADDINGS[padding]], device=str(device))
    return {"input_ids": tokens(mask.shape, device), "attention_mask": mask}


def assert_same(result, expected):
    """For float32 models, in which a token that is wrongly seen or hidden changes about 0.1."""
    torch.testing.assert_close(result, expected, rtol=0, atol=2e-4)


def assert_same_generation(stock, patched, inputs, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    expected, result = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
        for model in (stock, patched)
    )
    assert result.sequences.tolist() == expected.sequences.tolist()
    assert_same(result.logits, expected.logits)


def counts(calls):
    return collections.Counter(name for name, *_ in calls)


def count(calls, operation):
    return sum(name == operation for name, *_ in calls)
