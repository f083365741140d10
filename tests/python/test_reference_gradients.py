"""The references of the row-wise backward passes, against PyTorch's autograd in float64."""

import functools

import numpy as np
import pytest

from gradient_checks import flattened
from harness import sample
from treadle import reference

torch = pytest.importorskip("torch")
functional = torch.nn.functional

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
}


def tensors(*shapes):
    return [torch.from_numpy(sample(shape, seed=seed)) for seed, shape in enumerate(shapes)]


def assert_is_autograds(expected, function, inputs, arriving):
    leaves = [x.double().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(function(*leaves), leaves, [x.double() for x in arriving])
    for wanted, gradient in zip(flattened(expected), gradients, strict=True):
        np.testing.assert_allclose(wanted.exact, gradient, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_gates(activation):
    def gated(gate, value):
        if activation != "swiglu_oai":
            return ACTIVATIONS[activation](gate) * value
        capped = gate.clamp(max=1)
        return capped * torch.sigmoid(1.5 * capped) * (value.clamp(-1, 1) + 1)

    d_out, x = tensors((3, 20), (3, 40))
    x[0, 0] = 0  # relu's corner
    options = {"activation": activation, "alpha": 1.5, "limit": 1}
    halves = x[:, ::2], x[:, 1::2]
    assert_is_autograds(reference.gated_backward(d_out, *halves, **options), gated, halves, [d_out])
    expected = reference.glu_backward(d_out, x, gate="even", **options)
    assert_is_autograds(expected, lambda x: gated(x[:, ::2], x[:, 1::2]), [x], [d_out])


def test_rms_norm():
    def norm(x, weight):
        return functional.rms_norm(x, [9], weight + 1, 0.1), x.clone()

    d_out, d_residual, x, weight = tensors(*[(2, 3, 9)] * 3, 9)
    options = {"eps": 0.1, "weight_offset": 1, "d_residual": d_residual}
    expected = reference.rms_norm_backward(d_out, x, weight, **options)
    assert_is_autograds(expected, norm, [x, weight], [d_out, d_residual])


def test_rope():
    def rope(x):
        a, b, c, s = x[..., :3], x[..., 3:6], cos[:, None], sin[:, None]
        return torch.cat([a * c - b * s, a * s + b * c, x[..., 6:]], -1)

    d_out, x, cos, sin = tensors((5, 2, 8), (5, 2, 8), (5, 3), (5, 3))
    assert_is_autograds(reference.rope_backward(d_out, cos, sin), rope, [x], [d_out])


def test_merge_attention():
    def merge(*parts):
        outs, lses = torch.stack(parts[:3]), torch.stack(parts[3:])
        return (lses.softmax(0).mT[..., None] * outs).sum(0), lses.logsumexp(0)

    d_out, *parts, d_lse = tensors(*[(5, 2, 8)] * 4, *[(2, 5)] * 4)
    expected = reference.merge_attention_backward(d_out, parts[:3], parts[3:], d_lse=d_lse)
    assert_is_autograds(expected, merge, parts, [d_out, d_lse])
