"""Quantized weights under autograd, autocast and torch.compile."""

import pytest

import treadle

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from quantized_weights import random_weight  # noqa: E402
from torch_cases import (  # noqa: E402
    assert_follows,
    assert_identical,
    each_torch_device,
    leaves,
    randn,
    results_and_gradients,
)
from treadle.reference import weights  # noqa: E402

each_pair = pytest.mark.parametrize(
    "kinds", [("Q4_K", "Q8_0"), ((4, "mcg", 0xF00DF00D), (2.5, "3inst"))], ids=["gguf", "exl3"]
)


def pair_of(kinds, device):
    return [random_weight(kind, 40, 256).map(torch.tensor).to(device) for kind in kinds]


@each_torch_device
@each_pair
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients(device, kinds, dtype):
    gate, up = pair_of(kinds, device)
    x, bias = randn((2, 9, 256), (40,), device=device, dtype=dtype)

    def project(x, weight):
        return x @ torch.tensor(weights.dense(weight)).to(x).T

    assert_follows(
        lambda x, bias: treadle.linear(x, gate, bias),
        lambda x, bias: project(x, gate) + bias,
        [x, bias],
    )
    assert_follows(
        lambda x: treadle.gated_linear(x, gate, up),
        lambda x: functional.silu(project(x, gate)) * project(x, up),
        [x],
    )


@each_torch_device
@each_pair
def test_both_passes_compile(device, kinds):
    gate, up = pair_of(kinds, device)

    def layers(x):
        return treadle.linear(x, gate) + treadle.gated_linear(x, gate, up) + up.dequantize()[:, 0]

    torch.compiler.reset()
    whole = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 20):
        inputs = randn((rows, 256), device=device)
        torch.testing.assert_close(
            *[results_and_gradients(f, leaves(inputs)) for f in (whole, layers)]
        )


@each_torch_device
def test_a_weight_may_be_built_in_compiled_code(device):
    (x,), blocks = randn((3, 256), device=device), pair_of(["Q8_0"], device)[0].blocks

    def layer(x, blocks):
        return treadle.linear(x, treadle.GgufWeight(blocks, "Q8_0"))

    torch.compiler.reset()
    whole = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_identical(whole(x, blocks), layer(x, blocks))


@each_torch_device
def test_autocast_lowers_only_x(device):
    (x,), (weight,) = randn((3, 256), device=device), pair_of([(4, "mul1")], device)
    with torch.autocast(device, torch.bfloat16):
        result = treadle.linear(x, weight)
    assert_identical(result, treadle.linear(x.bfloat16(), weight))


def test_multipliers_get_no_gradient():
    (x,), (weight,) = randn((3, 256)), pair_of([(4, "mul1")], "cpu")
    trained = weight.map(lambda x: x.requires_grad_(x.is_floating_point()))
    with pytest.raises(treadle.UnsupportedError, match="gives one for x and bias only"):
        treadle.linear(x, trained).sum().backward()
