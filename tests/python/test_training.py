"""Models with random weights train as they do on Transformers' own attention."""

import copy
from unittest import mock

import pytest

import treadle
from programs import python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("treadle.transformers")

from torch_cases import each_torch_device  # noqa: E402

SIZES = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,  # large enough that attention is far from uniform
}
LENGTHS = [9, 24, 2]
IGNORED = -100
KINDS = ["left", "right", "packed"]


def build(architecture, device, **options):
    config = transformers.AutoConfig.for_model(architecture, **SIZES | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device).train()


def batch(kind, device):
    """The same sequences, padded on one side or packed in a row."""
    tokens = torch.randint(97, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])
    flat = {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": tokens.masked_fill(positions == 0, IGNORED),
    }
    if kind == "packed":
        return {name: x[None].to(device) for name, x in flat.items()} | {"use_cache": False}
    real = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    real = real.flip(1) if kind == "left" else real
    padded = {
        name: torch.full(real.shape, IGNORED if name == "labels" else 0).masked_scatter(real, x)
        for name, x in flat.items()
    }
    return {name: x.to(device) for name, x in (padded | {"attention_mask": real.long()}).items()}


def train(model, inputs, autocast=False, steps=3):
    """Each step's loss, and the first step's gradients."""
    losses, first = [], None
    for _ in range(steps):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        losses.append(loss.item())
        first = first or {name: x.grad for name, x in model.named_parameters()}
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
    assert losses[-1] < losses[0]
    return losses, first


def assert_trains_as(stock, model, kind, autocast=False):
    """The yardstick is padded on the right, which eager attention gets right without any help."""
    device = stock.device
    losses, gradients = train(model, batch(kind, device), autocast)
    if autocast:
        _, plain = train(copy.deepcopy(stock), batch("right", device), autocast)
    wanted_losses, wanted = train(stock, batch("right", device))
    assert losses == pytest.approx(wanted_losses, rel=2e-2 if autocast else 1e-4)
    for name, exact in wanted.items():
        allowed = 2 * (plain[name] - exact).norm() if autocast else 1e-4 * exact.norm()
        assert (gradients[name] - exact).norm() <= allowed, name


@each_torch_device
@pytest.mark.parametrize("kind", KINDS)
def test_a_patched_llama(device, kind):
    stock = build("llama", device)
    assert_trains_as(stock, integration.patch(copy.deepcopy(stock)), kind)


@each_torch_device
def test_a_patched_llama_under_autocast_and_checkpointing(device):
    stock = build("llama", device)
    model = integration.patch(copy.deepcopy(stock))
    model.gradient_checkpointing_enable()
    assert_trains_as(stock, model, "left", autocast=True)


@each_torch_device
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 5, "num_local_experts": 4}),  # whose sinks are learned
    ],
)
def test_patched_models_with_further_options(device, architecture, options):
    stock = build(architecture, device, head_dim=64, **options)
    assert_trains_as(stock, integration.patch(copy.deepcopy(stock)), "right")


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_projections_backward_hook_is_called(kind):
    model, hook = integration.patch(build("llama", "cpu")), mock.Mock(return_value=None)
    getattr(model.model.layers[0].mlp.up_proj, f"register_{kind}")(hook)
    model(**batch("right", "cpu")).loss.backward()
    hook.assert_called_once()


def train_on_flash_attention_2(device):
    for kind in KINDS:
        stock = build("llama", device)
        model = copy.deepcopy(stock)
        if device == "cuda":
            model.set_attn_implementation("flash_attention_2")
        else:  # the setter insists on a GPU
            model.config._attn_implementation = "flash_attention_2"
        with mock.patch.object(
            treadle, "attention_backward", wraps=treadle.attention_backward
        ) as f:
            assert_trains_as(stock, model, kind, autocast=True)
        offsets = [call.kwargs["cu_seqlens_q"].tolist() for call in f.call_args_list]
        assert offsets == [[0, 9, 33, 35]] * 6


PROGRAM = """
import sys, treadle.compat
treadle.compat.install()
from transformers.utils import import_utils

import_utils.is_torch_cuda_available = lambda: True  # or it would not look for flash-attn
assert import_utils.is_flash_attn_2_available()
import test_training
test_training.train_on_flash_attention_2(sys.argv[1])
"""


@each_torch_device
def test_a_llama_on_flash_attention_2_padded_and_packed(device, monkeypatch):
    """In a process of its own, since Transformers looks for flash-attn only once."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # failing that, it would fetch a kernel
    done = python("-c", PROGRAM, device)
    assert done.returncode == 0, done.stderr
