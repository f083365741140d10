"""What a torch.Tensor means beyond its memory is honoured or refused, and never dropped."""

import warnings

import pytest

import treadle
from harness import assert_accurate, assert_equal
from treadle import _frameworks, reference

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request):
    return torch.randn(3, 16, generator=torch.Generator().manual_seed(0)).to(request.param)


def test_a_result_is_an_ordinary_tensor(x):
    result = treadle.hadamard(x.T.contiguous().T)
    assert result.is_contiguous()
    assert not result.is_inference()
    assert result.resize_(100).shape == (100,)


def test_a_call_that_needs_no_gradient_goes_straight_to_the_library(x, monkeypatch):
    weight = torch.nn.Parameter(x.clone())
    assert treadle.linear(x, weight).requires_grad
    monkeypatch.delattr("treadle.torch._dispatch.dispatch")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_accurate(treadle.linear(x, weight), reference.linear(x, weight))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_tangent_is_never_dropped():
    x = torch.ones(4)
    with torch.autograd.forward_ad.dual_level():
        assert_equal(treadle.hadamard(x), [2, 0, 0, 0])
        with pytest.raises(treadle.UnsupportedError, match="hadamard: x has a tangent"):
            treadle.hadamard(torch.autograd.forward_ad.make_dual(x, x))


def test_autograd_notices_that_out_was_overwritten(x):
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    treadle.hadamard(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor(x):
    with torch.inference_mode():
        assert_accurate(treadle.hadamard(x, out=torch.empty_like(x)), reference.hadamard(x))


def test_lazy_negation(x):
    negated = torch.view_as_complex(torch.stack([x, x], -1)).conj().imag
    assert negated.is_neg()
    assert_accurate(treadle.hadamard(negated), reference.hadamard(-x))
    with pytest.raises(treadle.InvalidValueError, match="hadamard: out is a lazily negated view"):
        treadle.hadamard(x, out=negated)


def test_the_default_device_and_dtype_are_ignored(x):
    with torch.device("meta"):
        result = treadle.hadamard(x.half())
    assert (result.device, result.dtype) == (x.device, torch.float16)


def test_a_torch_without_the_fast_paths(x, monkeypatch):
    framework = _frameworks.BY_TYPE[torch.Tensor]
    for name in ("_can_exchange", "_empty_on_gpu", "_empty_on_cpu"):
        monkeypatch.setattr(framework, name, None)
    monkeypatch.setattr(framework, "_raw_stream", framework._public_stream)
    assert_accurate(treadle.hadamard(x.bfloat16()), reference.hadamard(x.bfloat16()))


class Wrapper(torch.Tensor):
    """Built as distributed and quantized tensors are: it has a shape, and no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        raise NotImplementedError


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3, 4)[1:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, 4, device="meta")[1:],
        lambda: torch.ones(2, 4).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.ones(2, 4)], layout=torch.jagged),
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 4), (4, 1), storage_offset=4),
        fake,
    ],
    ids=["meta", "sparse", "nested", "wrapper", "fake"],
)
def test_tensors_without_strided_memory_are_refused(make):
    tensor = make()
    with pytest.raises(treadle.Error, match="hadamard: x"):
        treadle.hadamard(tensor)


def test_vmap_is_refused():
    with pytest.raises(treadle.Error, match="hadamard: x"):
        torch.vmap(treadle.hadamard)(torch.ones(2, 4))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_trace_would_miss_the_call_and_is_refused():
    x = torch.ones(2, 4)
    with pytest.raises(treadle.UnsupportedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(lambda x: treadle.hadamard(x), x)


def test_under_torch_compile_a_call_on_numpy_arrays_is_a_clean_graph_break():
    def function(x):
        return torch.from_numpy(treadle.hadamard((x * 2).numpy())) + x

    x = torch.ones(2, 4)
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(torch.compile(function, backend="eager")(x), function(x))
    assert [w for w in caught if "treadle" in str(w.message)] == []


@pytest.mark.gpu
def test_pinned_memory_is_on_the_cpu():
    x = torch.ones(4).pin_memory()
    assert_equal(treadle.hadamard(x), [2, 0, 0, 0])


@pytest.mark.gpu
def test_a_result_and_its_workspace_belong_to_the_current_stream():
    weight = torch.eye(256, device="cuda", dtype=torch.float16)
    x = torch.zeros_like(weight)
    treadle.linear(x, weight)
    x.fill_(0)  # loading its kernel later would wait for the delay
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        x.fill_(3)
        assert_equal(treadle.linear(x, weight), 3)
