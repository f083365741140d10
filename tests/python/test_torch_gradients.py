"""Autograd, autocast, checkpointing and CUDA graphs. A gradient is right, or it is an error."""

import weakref
from functools import partial
from unittest import mock

import pytest

import treadle
from harness import assert_equal, each_dtype

torch = pytest.importorskip("torch")

from torch.utils import checkpoint  # noqa: E402

from torch_cases import (  # noqa: E402
    CASES,
    angles,
    assert_follows,
    assert_identical,
    attention,
    each_case,
    each_torch_device,
    leaves,
    randn,
    results_and_gradients,
)

QKV = [(2, 24, 2, 64)] * 3


@each_torch_device
@each_dtype
@each_case
def test_gradients_follow_the_formula(case, dtype, device):
    assert_follows(case.call, case.formula, case.inputs(device, getattr(torch, dtype)))


@each_torch_device
@each_case
def test_each_input_alone_gets_its_gradient_from_each_result_alone(case, device):
    """What is saved, and what is computed, depend on both."""
    inputs = case.inputs(device)
    for at in range(len(inputs)):
        gradients = []
        for function, dtype in (case.call, torch.float32), (case.formula, torch.float64):
            given = [x.to(dtype, copy=True).requires_grad_(n == at) for n, x in enumerate(inputs)]
            results = function(*given)
            result = results[at % len(results)] if isinstance(results, tuple) else results
            if result.requires_grad:
                result.sum().backward()
            gradient = torch.zeros_like(given[at]) if given[at].grad is None else given[at].grad
            gradients.append(gradient.float())
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@each_torch_device
def test_a_gated_linear_with_a_kernel_of_its_own(device):
    case = CASES["gated_linear"]
    x, weights = inputs = case.inputs(device)
    kernel = treadle.explain("gated_linear", x, *weights.chunk(2)).kernel
    assert_follows(
        lambda x, weights: treadle.gated_linear(x, *weights.chunk(2), kernel=kernel),
        case.formula,
        inputs,
    )


@each_torch_device
@pytest.mark.parametrize("out_dtype", [None, torch.float16])
def test_operands_of_two_dtypes(device, out_dtype):
    x, weight = randn((9, 16), (24, 16), device=device, dtype=torch.float16)
    x, weight = leaves([x.float(), weight])
    treadle.linear(x, weight, out_dtype=out_dtype).sum().backward()
    torch.testing.assert_close(x.grad, weight.float().sum(0).expand_as(x))
    torch.testing.assert_close(weight.grad, x.sum(0).half().expand_as(weight))


@each_torch_device
def test_attention_with_a_float32_result(device):
    inputs = randn(*QKV, device=device, dtype=torch.bfloat16)
    wide = partial(treadle.attention, out_dtype=torch.float32)
    assert wide(*leaves(inputs)).dtype == torch.float32
    assert_follows(lambda *qkv: wide(*qkv).bfloat16(), lambda *qkv: attention(*qkv)[0], inputs)


@pytest.mark.parametrize("shapes", [[(0, 3, 4), (1, 4, 5)], [(3, 0), (0, 5)], [(0, 4), (2, 4, 5)]])
def test_empty_products(shapes):
    found, wanted = (
        results_and_gradients(f, leaves(randn(*shapes))) for f in (treadle.matmul, torch.matmul)
    )
    assert_identical(found, wanted)


def test_a_frozen_linear_layer_does_not_keep_its_input():
    x, weight = randn((3, 8), (4, 8))
    hidden = x.requires_grad_() + 1
    result, alive = treadle.linear(hidden, weight), weakref.ref(hidden)
    del hidden
    assert alive() is None and result.requires_grad


@each_torch_device
def test_out_joins_the_graph_and_a_refused_call_writes_nothing(device):
    x, weight = leaves(randn((3, 8), (4, 8), device=device))
    whole = torch.zeros(3, 6, device=device)
    part = whole[:, 2:]
    assert treadle.linear(x, weight, out=part) is part
    whole.sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))

    stream = torch.zeros(3, 8, device=device)
    with pytest.raises(treadle.InvalidValueError, match="rms_norm: out"):
        treadle.rms_norm(x, weight[0], residual=stream, out=torch.empty_like(whole))
    assert_equal(stream, 0)


@each_torch_device
def test_rows_that_see_no_key_have_finite_gradients(device):
    q, k, v = leaves(randn(*[(1, 2, 1, 64)] * 3, device=device, dtype=torch.float16))
    mask = torch.tensor([[True, True], [False, False]], device=device)
    treadle.attention(q, k, v, mask=mask).sum().backward()
    assert all(x.grad.isfinite().all() for x in (q, k, v))
    assert_equal(q.grad[0, 1], 0)


def test_deterministic_also_follows_pytorchs_switch():
    def passed_on(**options):
        with mock.patch.object(
            treadle, "attention_backward", wraps=treadle.attention_backward
        ) as f:
            treadle.attention(*leaves(randn(*QKV)), **options).sum().backward()
        return f.call_args.kwargs["deterministic"]

    assert not passed_on() and passed_on(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        assert passed_on()
    finally:
        torch.use_deterministic_algorithms(False)


def test_explain_takes_parameters():
    x, weight = leaves(randn((3, 8), (4, 8)))
    assert treadle.explain("linear", x, weight) == treadle.explain("linear", x.data, weight.data)


# ---- Gradients that are not offered --------------------------------------------------------------


def paged(q, cache):
    table, lengths = torch.zeros(1, 1).int(), torch.full((1,), 4).int()
    return treadle.attention(q, cache, cache, page_table=table, kv_lengths=lengths)


def quantized(q, scales):
    cache = treadle.QuantizedKV(torch.ones(1, 4, 2, 32).char(), scales.half(), "int8")
    return treadle.attention(q.half(), cache, cache)


X = (1, 4, 2, 32)
NOT_OFFERED = {
    "attention: alibi_slopes": (lambda s, x: treadle.attention(x, x, x, alibi_slopes=s), (2,), X),
    "attention: q": (paged, X, X),
    "attention: k_scales": (lambda scales, q: quantized(q, scales), (1, 4, 2, 1), X),
    "attention_probs: q": (treadle.attention_probs, X, X),
    "rope: cos": (lambda cos, x: treadle.rope(x, cos, cos.detach()), (4, 8), X),
    "hadamard: base": (lambda base, x: treadle.hadamard(x, base=base), (4, 4), X),
    "hadamard_quantize: x": (lambda x: treadle.hadamard_quantize(x, "int8")[1], X),
}


@pytest.mark.parametrize("name", NOT_OFFERED)
def test_the_forward_pass_runs_and_the_backward_pass_names_what_it_lacks(name):
    function, *shapes = NOT_OFFERED[name]
    first, *others = randn(*shapes)
    wanted = function(first, *others)
    result = function(first.requires_grad_(), *others)
    assert_identical(result, wanted)
    with pytest.raises(treadle.UnsupportedError, match=f"{name} requires a gradient"):
        result.sum().backward()


def test_writes_that_would_lose_a_gradient_are_refused():
    x, cache = randn(X, (2, *X))
    x.requires_grad_()
    before = cache.clone()
    with pytest.raises(treadle.UnsupportedError, match="cache_append: k requires a gradient"):
        treadle.cache_append(x, x, *cache, torch.arange(4)[None])
    with pytest.raises(treadle.UnsupportedError, match="hadamard_quantize: x requires a gradient"):
        treadle.hadamard_quantize(x, "int8", out=(None, cache[0, ..., :1]))
    assert_identical(cache, before)
    with pytest.raises(treadle.UnsupportedError, match=r"every array must be a torch\.Tensor"):
        treadle.hadamard(x, pre=torch.ones(32).numpy())
    with pytest.raises(treadle.UnsupportedError, match="hadamard: scale requires a gradient"):
        treadle.hadamard(x, scale=x.sum())


@pytest.mark.parametrize("name", ["attention", "merge_attention", "gated", "glu", "rms_norm"])
def test_double_backward_is_refused(name):
    inputs = leaves(CASES[name].inputs())
    first, *_ = torch.autograd.grad(CASES[name].call(*inputs)[0].sum(), inputs, create_graph=True)
    with pytest.raises(treadle.UnsupportedError, match="double backward is not supported"):
        first.sum().backward()


@pytest.mark.parametrize("name", ["linear", "matmul_runs", "hadamard"])
def test_linear_operations_have_second_derivatives(name):
    def first_derivatives(function, *inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)

    case = CASES[name]
    derivatives = (partial(first_derivatives, f) for f in (case.call, case.formula))
    assert_follows(*derivatives, case.inputs())


# ---- Dropout -------------------------------------------------------------------------------------


def dropped(q, k, v):
    return treadle.attention(q, k, v, dropout=0.5, deterministic=True)


@each_torch_device
@pytest.mark.parametrize("seed", [7, 2**64 - 3])
def test_dropouts_gradients(device, seed):
    inputs = randn(*QKV, device=device)
    kept = treadle.attention_probs(*inputs[:2], dropout=0.5, seed=seed) != 0
    assert_follows(
        partial(treadle.attention, dropout=0.5, seed=seed),
        lambda *qkv: attention(*qkv, kept=2 * kept)[0],
        inputs,
    )


def only_attention(context, operator, *_, **__):
    return operator is torch.ops.treadle.attention.default


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(checkpoint.create_selective_checkpoint_contexts, only_attention),
    },
}


@each_torch_device
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_drops_the_same_weights_again(device, kind):
    def block(q, k, v):
        return treadle.hadamard(dropped(dropped(q, k, v), k, v))

    runs = []
    for function in block, partial(checkpoint.checkpoint, block, **CHECKPOINTS[kind]):
        torch.manual_seed(0)
        inputs = leaves(randn(*QKV, device=device, dtype=torch.bfloat16))
        out = function(*inputs)
        out.square().sum().backward()
        runs.append([out, *(x.grad for x in inputs)])
    assert_identical(*runs)
    assert not torch.equal(block(*inputs), out)


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_weights_and_its_backward_pass_knows_which():
    q = torch.zeros(1, 64, 1, 64, device="cuda", dtype=torch.float16)
    identity = torch.eye(64).to(q)[None, :, None]
    v = identity.clone().requires_grad_()

    def step():
        weights = dropped(q, q, v)
        return weights.detach(), *torch.autograd.grad(weights, v, identity)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        weights, transposed = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(weights[0, :, 0] != 0)
        assert_identical(transposed[0, :, 0].T != 0, masks[-1])
    assert not torch.equal(*masks)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name != "attention_packed"])
def test_a_graph_replays_both_passes_on_new_values(name):
    def step():
        results = CASES[name].call(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        return torch.autograd.grad(results, inputs, [x.detach() for x in results])

    inputs = leaves(CASES[name].inputs("cuda"))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        gradients = step()
    for x in inputs:
        x.detach().mul_(-0.5)
    graph.replay()
    torch.testing.assert_close(gradients, step(), rtol=1e-4, atol=1e-4)


# ---- Autocast ------------------------------------------------------------------------------------


@each_torch_device
@pytest.mark.parametrize("name", ["attention", "matmul_runs", "linear", "gated_linear"])
def test_autocast_lowers_products_and_attention(device, name):
    case = CASES[name]
    inputs = case.inputs(device, torch.bfloat16)
    wide = leaves(inputs, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = results_and_gradients(case.call, wide)
        with torch.no_grad():
            assert case.call(*wide).dtype == torch.bfloat16
    assert [x.dtype for x in found] == [torch.bfloat16] + [torch.float32] * len(inputs)
    assert_identical(
        [x.bfloat16() for x in found], results_and_gradients(case.call, leaves(inputs))
    )


def test_what_autocast_leaves_alone():
    x, weight = leaves(randn(X, (32, 32)))
    plain = treadle.linear(x, weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(treadle.linear(x, weight, out=torch.empty(X)), plain)
        assert treadle.rope(x, *angles(x)).dtype == treadle.hadamard(x).dtype == torch.float32
        assert paged(x, x.half()).dtype == torch.float16
        assert quantized(x, x[..., :1]).dtype == torch.bfloat16
        assert treadle.linear(x.data.numpy(), weight.data.numpy()).dtype == "float32"
        (gradient,) = torch.autograd.grad(plain, x, x)
    assert_identical(gradient, treadle.linear(x, weight.T))
