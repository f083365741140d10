"""An installed package gives PyTorch's own attention and gradients, eagerly and compiled."""

import torch

import treadle

assert "site-packages" in treadle.__file__


def ours(q, k, v):
    return treadle.attention(q, k, v, causal=True)


def theirs(*qkv):
    by_head = (x.transpose(1, 2) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(
        1, 2
    )


def with_gradients(attention, qkv):
    out = attention(*qkv)
    return out, *torch.autograd.grad(out.square().sum(), qkv)


torch.manual_seed(0)
qkv = [torch.randn(1, 128, 4, 64, requires_grad=True) for _ in range(3)]
expected = with_gradients(theirs, qkv)
with torch.no_grad():
    torch.testing.assert_close(ours(*qkv), expected[0], rtol=1e-4, atol=1e-4)
for attention in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
    torch.testing.assert_close(with_gradients(attention, qkv), expected, rtol=1e-4, atol=1e-4)

print(f"Treadle {treadle.__version__} runs with PyTorch {torch.__version__}")
