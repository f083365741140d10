"""Every operation is an operator that passes opcheck, and compiles whole with dynamic shapes."""

import pytest

import treadle

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils import _pytree, checkpoint  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from quantized_weights import random_weight  # noqa: E402
from torch_cases import (  # noqa: E402
    CASES,
    angles,
    assert_identical,
    each_torch_device,
    leaves,
    randn,
    results_and_gradients,
)
from treadle.compat import exllamav3, fast_hadamard_transform, flash_attn, sdpa  # noqa: E402
from treadle.compat.flash_attn import bert_padding  # noqa: E402
from treadle.compat.flash_attn.layers.rotary import apply_rotary_emb  # noqa: E402
from treadle.torch._operators import OPERATORS  # noqa: E402


def compiled(function, backend="aot_eager", dynamic=True):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def assert_close(found, wanted):
    __tracebackhide__ = True
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def new_caches(device):
    keys, scales = torch.zeros(3, 4, 2, 16, device=device), torch.zeros(3, 4, 2, 1, device=device)
    values = torch.zeros(3, 4, 2, 32, device=device)
    return [values.half(), keys.byte(), scales.half()]


def decode(q, k, keys, values, scales):
    """Appends to a plain and a quantized cache, turning q in place, and attends to their pages."""
    values = treadle.QuantizedKV(values, scales, "int4", rotated=True)
    tokens = torch.arange(k.shape[1], device=q.device, dtype=torch.int32)
    cos, sin = angles(q)
    treadle.cache_append(k, k * 2, keys, values, tokens[None] + 4, q=q, cos=cos, sin=sin)
    return treadle.attention(
        q, keys, values, page_table=tokens[None, 1:3], kv_lengths=tokens[-1:] + 1, causal=True
    )


def write_everything(x, weight):
    """Each operation with `out=`, for x [1, S, 2, 32] and weight [32, 32]."""

    def new(*shape, dtype=None):
        return x.new_zeros(shape or x.shape, dtype=dtype)

    tokens, stream = x.shape[1], x + 1
    offsets = torch.arange(2, device=x.device, dtype=torch.int32) * tokens
    out, lse = treadle.attention(x, x, x, return_lse=True, out=(new(), None))
    return [
        *treadle.merge_attention([out, x], [lse, lse], out=(new(), None)),
        treadle.attention_probs(x[0], x[0], cu_seqlens_q=offsets, out=new(1, 2, tokens, tokens)),
        treadle.rope(stream, *angles(x), out=stream),
        treadle.matmul(x, weight, beta=2.0, out=x * 3),
        treadle.linear(x, weight, out=new()),
        treadle.gated_linear(x, weight, weight.T, out=new()),
        treadle.hadamard(x, out=new(1, tokens, 2, 64)[..., 32:]),
        *treadle.hadamard_pair(x, out, out=(None, out)),
        *treadle.hadamard_quantize(x, torch.int8, block=16, out=(new(dtype=torch.int8), None)),
        treadle.glu(x, out=new(1, tokens, 2, 16)),
        treadle.gated(x, x, out=new()),
        treadle.rms_norm(x, weight[0], residual=stream),
    ]


def return_the_rest(x, weight):
    """What the cases with gradients leave out."""
    return [
        treadle.attention_probs(x, x, dropout=0.5, seed=3, out_dtype=torch.float32),
        *treadle.hadamard_quantize(x, "int8"),
        treadle.gated_linear(x, weight, weight.T),
    ]


def use_quantized(x, weight):
    """Each operation on a quantized [32, 32] weight, without `out=` and with it."""
    calls = [
        (treadle.linear, x, weight),
        (treadle.gated_linear, x, weight, weight),
        (weight.dequantize,),
    ]
    for function, *arguments in calls:
        function(*arguments, out=function(*arguments))


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of Treadle's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "treadle":
            copies = _pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
            self.calls.setdefault(operator, copies)
        return operator(*arguments, **options or {})


@pytest.fixture(scope="module")
def recorded():
    return {}


def record(device):
    x, weight = randn((1, 5, 2, 32), (32, 32), device=device)
    quantized = random_weight("Q4_0", 32, 32).map(torch.tensor).to(device)
    with Recorder() as recorder:
        for name in sorted(CASES, key=lambda name: name != "attention_options"):
            results_and_gradients(CASES[name].call, leaves(CASES[name].inputs(device)))
        decode(x.half(), x.half(), *new_caches(device))
        write_everything(x, weight)
        return_the_rest(x, weight)
        use_quantized(x, quantized)
    return recorder.calls


REGISTERED = [
    pytest.param(operator, registered, id=registered.name())
    for operator in OPERATORS.values()
    for registered in (operator.returning, operator.writing)
    if registered
]


def test_every_operation_has_an_operator():
    assert OPERATORS.keys() == treadle._inspection.OPERATIONS.keys()


@each_torch_device
@pytest.mark.parametrize(("operator", "registered"), REGISTERED)
def test_opcheck(operator, registered, device, recorded):
    if device not in recorded:
        recorded[device] = record(device)
    arguments = list(recorded[device][registered])
    if registered is operator.returning and operator.backward.is_offered:
        for at, name in enumerate(operator.arguments):
            if name in operator.signature.inputs and name not in ("cos", "sin"):
                arguments[at] = _pytree.tree_map_only(
                    torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), arguments[at]
                )
    torch.library.opcheck(registered, tuple(arguments), rtol=1e-4, atol=1e-4)


@each_torch_device
@pytest.mark.parametrize(
    "name",
    [
        "merge_attention",
        "hadamard_in_place",
        "matmul_epilogue",
        "gated_linear",
        "rms_norm_residual",
    ],
)
def test_calls_made_of_several_operators_compile_with_gradients(name, device):
    """opcheck has traced both passes of each operator with dynamic shapes."""
    case = CASES[name]
    found, wanted = (
        results_and_gradients(function, leaves(case.inputs(device)))
        for function in (compiled(case.call, dynamic=False), case.call)
    )
    assert_close(found, wanted)


@each_torch_device
def test_calls_without_gradients_compile_once_for_all_lengths(device):
    def function(x, weight):
        return write_everything(x, weight) + return_the_rest(x, weight)

    whole = compiled(function, dynamic=None)
    for tokens in (5, 7):
        inputs = randn((1, tokens, 2, 32), (32, 32), device=device)
        torch._dynamo.mark_dynamic(inputs[0], 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_identical(whole(*inputs), function(*inputs))


@each_torch_device
def test_inductor_appends_to_caches_and_keeps_eagers_strides(device):
    def step(q, k, *caches):
        return decode(q.transpose(1, 2), k, *caches)

    runs = []
    for function in compiled(step, "inductor"), step:
        q, k = randn((1, 2, 5, 32), (1, 5, 2, 32), device=device, dtype=torch.float16)
        caches = new_caches(device)
        runs.append([function(q, k, *caches), q, *caches])
        assert all(cache.any() for cache in caches)
    torch.testing.assert_close(*runs, rtol=0, atol=4e-3, check_stride=True)


@each_torch_device
def test_inductor_trains_a_checkpointed_block_with_dropout(device):
    """With these inputs the result is the weights, and v's gradient their transpose."""

    def block(q, v):
        return treadle.attention(q, q, v, dropout=0.5)

    function = compiled(
        lambda q, v: checkpoint.checkpoint(block, q, v, use_reentrant=False), "inductor"
    )
    identity = torch.eye(64, device=device, dtype=torch.float16)[None, :, None]
    q, v = torch.zeros_like(identity), identity.clone().requires_grad_()
    runs = [function(q, v) for _ in range(2)]
    assert not torch.equal(*runs)
    for weights in runs:
        (transposed,) = torch.autograd.grad(weights, v, identity)
        assert_identical(transposed[0, :, 0].T != 0, weights[0, :, 0] != 0)


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    def function(x, weight):
        hidden = treadle.linear(treadle.rms_norm(x, weight[0]), weight)
        return treadle.attention(hidden, x, x, causal=True)

    torch.compiler.reset()
    graphed = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        inputs = randn((2, 24, 2, 32), (32, 32), device="cuda", seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(*(results_and_gradients(f, leaves(inputs)) for f in (graphed, function)))


@each_torch_device
def test_an_out_of_place_transform_leaves_its_input_and_autocast_applies(device):
    def function(x, weight):
        with torch.autocast(device, torch.bfloat16):
            return treadle.hadamard(x) + x, treadle.linear(x, weight)

    x, weight = randn((3, 16), (8, 16), device=device)
    before = x.clone()
    assert_identical(compiled(function, dynamic=False)(x, weight), function(x, weight))
    assert_identical(x, before)


def test_a_missing_gradient_is_an_error_only_once_the_compiled_backward_pass_runs():
    (x,) = leaves(randn((1, 4, 2, 32)))
    result = compiled(lambda x: treadle.attention_probs(x, x), dynamic=False)(x)
    with pytest.raises(treadle.UnsupportedError, match=r"attention_probs: \w requires a gradient"):
        result.sum().backward()


def test_bad_shapes_get_the_librarys_message():
    with pytest.raises(treadle.InvalidValueError, match="linear: weight has 7 input features"):
        compiled(treadle.linear, dynamic=False)(*randn((3, 8), (4, 7)))


def test_tracers_record_the_call():
    class Model(torch.nn.Module):
        def forward(self, x):
            return treadle.hadamard(x)

    x, other = randn((3, 16), (3, 16))
    for traced in make_fx(Model())(x), torch.export.export(Model(), (x,)).module():
        assert_identical(traced(other), treadle.hadamard(other))


# ---- The drop-in interfaces ----------------------------------------------------------------------


def train_through_compat(qkv):
    """qkv is [2, S, 3, 2, 32]."""
    q, k, v = qkv.unbind(2)
    length = qkv.shape[1]
    offsets = torch.arange(3, device=q.device, dtype=torch.int32) * length
    turned = apply_rotary_emb(q.clone(), *angles(q), inplace=True)
    return (
        *flash_attn.flash_attn_func(turned, k, v, window_size=(3, 0), return_attn_probs=True)[:2],
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, length),
        sdpa.scaled_dot_product_attention(q, k, v, is_causal=True),
        sdpa.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))),
        fast_hadamard_transform.hadamard_transform_40N(q),
    )


@each_torch_device
def test_the_drop_in_interfaces_compile_with_gradients(device):
    inputs = leaves(randn((2, 7, 3, 2, 32), device=device))
    torch._dynamo.mark_dynamic(inputs[0], 1)
    functions = compiled(train_through_compat, dynamic=None), train_through_compat
    assert_close(*(results_and_gradients(function, inputs) for function in functions))


@each_torch_device
def test_the_drop_in_interfaces_compile_for_inference(device):
    def function(q, keys, values, lengths):
        turned = flash_attn.flash_attn_with_kvcache(
            q, keys, values, q, q, *angles(q), lengths, causal=True, return_softmax_lse=True
        )
        rows = q.reshape(-1, 128) * 2
        exllamav3.had_r_128(rows, rows, None, None, 1.0)
        real = torch.arange(8, device=q.device) < lengths[:, None]
        tokens, indices, offsets, longest, _ = bert_padding.unpad_input(keys, real)
        packed = flash_attn.flash_attn_varlen_func(
            *[tokens] * 3, offsets, offsets, longest, longest
        )
        record = flash_attn.flash_attn_func(q, q, q, 0.5, return_attn_probs=True)[2]
        return *turned, rows, bert_padding.pad_input(packed, indices, 2, 8), record.abs()

    runs = []
    for run in compiled(function, dynamic=False), function:
        q, *caches = randn((2, 3, 2, 32), (2, 8, 2, 32), (2, 8, 2, 32), device=device)
        lengths = torch.tensor([2, 5], device=device, dtype=torch.int32)
        runs.append([*run(q, *caches, lengths), *caches])
    assert_close(*runs)


@each_torch_device
def test_a_kv_caches_step_compiles(device):
    def layer(cache, step, x):
        cache.append(step, x, x)
        return cache.attend(step, x)

    runs = []
    for function in compiled(layer, dynamic=False), layer:
        cache = treadle.KVCache(4, 2, 32, dtype=torch.float16, device=device, format="int8")
        step = cache.extend({cache.add(): 3, cache.add(): 2})
        runs.append(function(cache, step, *randn((5, 2, 32), device=device, dtype=torch.float16)))
    assert_identical(*runs)
