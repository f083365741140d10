"""Calls of every operation that has a gradient, each beside its formula in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch.nn import functional

import treadle
from harness import assert_accurate
from treadle.reference.accuracy import expect

each_torch_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def randn(*shapes, device="cpu", dtype=torch.float32, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(device, dtype) for shape in shapes]


def leaves(tensors, dtype=None):
    return [x.detach().to(dtype or x.dtype, copy=True).requires_grad_() for x in tensors]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def results_and_gradients(function, inputs):
    """For seeded gradients of the results, which every dtype holds exactly."""
    results = as_tuple(function(*inputs))
    d_results = randn(*(x.shape for x in results), dtype=torch.bfloat16, seed=9)
    d_results = [d.to(x) for d, x in zip(d_results, results, strict=True)]
    return [x.detach() for x in (*results, *torch.autograd.grad(results, inputs, d_results))]


def assert_follows(function, formula, inputs):
    """Holds results and gradients to the accuracy rule, against float64 autograd of `formula`."""
    __tracebackhide__ = True
    given = leaves(inputs)
    found = results_and_gradients(function, given)
    assert all(map(torch.equal, given, inputs))
    exact, plain = (
        results_and_gradients(formula, leaves(inputs, d)) for d in (torch.float64, None)
    )
    dtype = str(inputs[0].dtype).removeprefix("torch.")
    for at, (result, *versions) in enumerate(zip(found, exact, plain, strict=True)):
        rows = (x.double().reshape(-1, x.shape[-1]) for x in versions)
        expected = expect(lambda _, rows=rows: next(rows), dtype)
        expected = expected.stored_as(str(result.dtype).removeprefix("torch."))
        assert_accurate(result.reshape(-1, result.shape[-1]), expected, f"tensor {at}:")


def assert_identical(found, wanted):
    __tracebackhide__ = True
    for result, expected in zip(as_tuple(found), as_tuple(wanted), strict=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def attention(q, k, v, bias=0.0, sinks=None, visible=None, softcap=None, kept=1.0):
    """(out, lse), for [B, S, H, D]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    if visible is not None:
        scores = scores.masked_fill(~visible.to(q.device), -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks[:, None])
    return torch.einsum("bhij,bjhd->bihd", (scores - lse[..., None]).exp() * kept, v), lse


def band(queries, keys, left=None):
    distance = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    return (distance >= 0) & (distance <= (keys if left is None else left))


def _packed(q, k, v):
    visible = torch.block_diag(band(5, 5), band(19, 19))
    return attention(q[None], k[None], v[None], visible=visible)[0][0]


def _offsets(like):
    return torch.tensor([0, 5, 24], dtype=torch.int32, device=like.device)


def _merged(out1, out2, lse1, lse2):
    lse = lse1.logaddexp(lse2)
    shares = [(part - lse).exp().mT[..., None] for part in (lse1, lse2)]
    return out1 * shares[0] + out2 * shares[1], lse


def _hadamard(x, block, pre=1.0, post=1.0, scale=1.0):
    """The forward pass's own tests vouch for the matrix."""
    signs = treadle.hadamard(torch.eye(block)).sign().to(x)
    return ((x * pre).unflatten(-1, (-1, block)) @ signs * (scale / block**0.5)).flatten(-2) * post


def _in_runs(a, b):
    for axis in (-3, -4):
        size = max(a.shape[axis], b.shape[axis])
        a, b = (x.repeat_interleave(size // x.shape[axis], axis) for x in (a, b))
    return a @ b


def _rms_norm(x, weight):
    return weight * x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


def _added_and_normalised(x, weight, residual):
    stream = residual.clone()
    return treadle.rms_norm(
        treadle.rms_norm(x, weight, residual=stream), weight, residual=stream
    ), stream


def _added_and_normalised_formula(x, weight, residual):
    stream = residual + x
    stream = stream + _rms_norm(stream, weight)
    return _rms_norm(stream, weight), stream


def angles(x, pairs=4):
    turns = torch.arange(32, device=x.device)[:, None] * torch.arange(1, pairs + 1, device=x.device)
    return turns.float().cos(), turns.float().sin()


def _rope(x):
    cos, sin = (table[: x.shape[1], None].to(x) for table in angles(x))
    a, b, rest = x.split([4, 4, x.shape[-1] - 8], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def _in_place(x, pre):
    x = x.clone()
    treadle.hadamard(x, pre=pre, out=x)
    return x


@dataclass(frozen=True)
class Case:
    shapes: list[tuple[int, ...]]
    call: Callable
    formula: Callable
    deviation: float = field(default=1.0)

    def inputs(self, device="cpu", dtype=torch.float32):
        return [x * self.deviation for x in randn(*self.shapes, device=device, dtype=dtype)]


_QKV = [(2, 24, 4, 64), (2, 40, 2, 64), (2, 40, 2, 64)]

CASES = {
    "attention": Case(
        _QKV,
        lambda q, k, v: treadle.attention(q, k, v, causal=True, deterministic=True),
        lambda q, k, v: attention(q, k, v, visible=band(24, 40))[0],
    ),
    "attention_options": Case(
        [*_QKV, (4, 1, 40), (4,)],
        lambda q, k, v, bias, sinks: treadle.attention(
            q, k, v, bias=bias, sinks=sinks, window=(9, 0), softcap=3.0, return_lse=True
        ),
        lambda *inputs: attention(*inputs, visible=band(24, 40, 9), softcap=3.0),
    ),
    "attention_packed": Case(
        [(24, 2, 32)] * 3,
        lambda q, k, v: treadle.attention(q, k, v, causal=True, cu_seqlens_q=_offsets(q)),
        _packed,
    ),
    "merge_attention": Case(
        [(2, 9, 4, 16)] * 2 + [(2, 4, 9)] * 2,
        lambda a, b, *lses: treadle.merge_attention([a, b], [x.float() for x in lses]),
        _merged,
    ),
    "hadamard": Case(
        [(2, 9, 80), (80,), (80,)],
        lambda x, pre, post: treadle.hadamard(x, block=40, scale=0.5, pre=pre, post=post),
        lambda x, pre, post: _hadamard(x, 40, pre, post, 0.5),
    ),
    "hadamard_in_place": Case([(9, 28), (28,)], _in_place, lambda x, pre: _hadamard(x, 28, pre)),
    "hadamard_pair": Case(
        [(9, 32), (9, 32), (32,), (32,)],
        lambda a, b, pre, post: treadle.hadamard_pair(a, b, pre=(pre, None), post=(None, post)),
        lambda a, b, pre, post: (_hadamard(a, 32, pre), _hadamard(b, 32, post=post)),
    ),
    "glu": Case(
        [(3, 10, 24)],
        lambda x: treadle.glu(x, 1, activation="silu", gate="first"),
        lambda x: functional.silu(x[:, :5]) * x[:, 5:],
    ),
    "gated": Case(
        [(9, 40)] * 2,
        lambda gate, value: treadle.gated(gate, value, activation="gelu"),
        lambda gate, value: functional.gelu(gate) * value,
    ),
    "matmul_runs": Case([(2, 6, 9, 16), (4, 2, 16, 24)], treadle.matmul, _in_runs),
    "matmul_broadcast": Case([(3, 9, 16), (16, 24)], treadle.matmul, torch.matmul),
    "matmul_epilogue": Case(
        [(9, 16), (16, 24), (24,), (9, 24)],
        lambda a, b, bias, old: treadle.matmul(
            a, b, alpha=0.25, beta=-2.0, bias=bias, activation="silu", out=old.clone()
        ),
        lambda a, b, bias, old: functional.silu(0.25 * (a @ b) + bias) - 2 * old,
    ),
    "linear": Case([(2, 9, 16), (24, 16), (24,)], treadle.linear, functional.linear),
    "gated_linear": Case(
        [(2, 9, 16), (48, 16)],
        lambda x, weights: treadle.gated_linear(x, *weights.chunk(2)),
        lambda x, weights: functional.silu(x @ weights[:24].T) * (x @ weights[24:].T),
        deviation=0.5,
    ),
    "rms_norm": Case(
        [(2, 9, 40), (40,)],
        lambda x, weight: treadle.rms_norm(x, weight, weight_offset=1.0),
        lambda x, weight: _rms_norm(x, weight + 1),
    ),
    "rms_norm_residual": Case(
        [(9, 40), (40,), (9, 40)], _added_and_normalised, _added_and_normalised_formula
    ),
    "rope": Case([(2, 9, 3, 16)], lambda x: treadle.rope(x, *angles(x)), _rope),
}

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
