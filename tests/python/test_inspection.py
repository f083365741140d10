"""`explain`, `kernels`, `devices` and `check`; and errors in the arguments that are not arrays."""

import numpy as np
import pytest

import treadle
from harness import assert_untouched, each_device, sample


@each_device
def test_explain_names_a_kernel_that_serves_and_runs_nothing(device):
    q = device.put(sample((1, 4, 2, 64), "float16"))
    out = device.output(q.shape, "float16")
    explanation = treadle.explain(treadle.attention, q, q, q, causal=True, out=out)
    assert_untouched(out)
    assert list(explanation.refusals) == treadle.kernels("attention")
    serving = [name for name, refusal in explanation.refusals.items() if refusal is None]
    # A GPU passes over the kernels that serve so short a call, but do not suit it.
    assert explanation.kernel in (serving if device.is_gpu else serving[:1])
    assert set(serving) <= set(treadle.kernels("attention", device))
    assert str(explanation).splitlines()[0] == f"attention: {explanation.kernel}"
    assert len(str(explanation).splitlines()) == 1 + len(explanation.refusals)


@each_device
def test_forcing_a_kernel_agrees_with_explain(device):
    x = device.put(sample((40, 64)))
    for name, refusal in treadle.explain("linear", x, x).refusals.items():
        assert treadle.explain("linear", x, x, kernel=name).kernel == (None if refusal else name)
        if refusal:
            with pytest.raises(treadle.UnsupportedError) as caught:
                treadle.linear(x, x, kernel=name)
            assert str(caught.value) == f"linear: kernel {name} {refusal}"


def test_explain_allocates_no_result():
    column = np.broadcast_to(np.float32(1), (1 << 23, 1))
    assert treadle.explain("matmul", column, column.T).kernel in treadle.kernels("matmul", "cpu")


@each_device
def test_devices(device):
    found = next(d for d in treadle.devices() if d.type == device.name)
    assert found.name
    assert found.processor_count >= 1
    assert treadle.kernels("gated", found) == treadle.kernels(treadle.gated, device.name) != []


X = np.ones((2, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: treadle.hadamard([1.0, 2.0]), TypeError, "hadamard: x is a list, but must be an"),
        (lambda: treadle.gated(X, None), TypeError, "gated: value is a NoneType"),
        (lambda: treadle.hadamard(X, out=(X,)), TypeError, "hadamard: out is a tuple"),
        (lambda: treadle.hadamard(X, scale="2"), TypeError, "hadamard: scale cannot be used"),
        (lambda: treadle.hadamard(X, scale=np.nan), ValueError, "hadamard: scale is NaN"),
        (lambda: treadle.hadamard(X, block=4.0), TypeError, "hadamard: block cannot be used"),
        (lambda: treadle.hadamard(X, block=1 << 64), ValueError, "hadamard: block cannot be used"),
        (lambda: treadle.hadamard_pair(X, X, pre=X), ValueError, "pre must be a pair"),
        (lambda: treadle.glu(X, 2), IndexError, "glu: dim is 2"),
        (lambda: treadle.glu(X, activation="tanh"), ValueError, "is 'tanh', but must be one of"),
        (lambda: treadle.linear(X, X, out_dtype="int8"), ValueError, "out_dtype is 'int8'"),
        (lambda: treadle.linear(X, X, kernel=3), TypeError, "linear: kernel is 3"),
        (lambda: treadle.linear(X, X, kernel="best"), ValueError, "no kernel named 'best'"),
        (lambda: treadle.explain("linear", X, X.T), ValueError, "linear: "),
        (lambda: treadle.explain("softmax", X), ValueError, "explain: operation is 'softmax'"),
        (lambda: treadle.kernels("glu", "tpu"), ValueError, "kernels: device is 'tpu'"),
        (lambda: treadle.kernels("glu", "cuda:999"), RuntimeError, "(?i)cuda"),
    ],
)
def test_an_error_is_treadles_and_pythons_and_names_its_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, treadle.Error)
