"""When and where the products run on a GPU: streams, CUDA graphs and cuBLASLt."""

import functools

import numpy as np
import pytest

import treadle
from calls import assert_follows_the_current_stream, assert_replay_needs_no_waits
from harness import (
    CUDA,
    each_kernel,
    on_gpu,
    sample,
)
from products import rows_for
from programs import output_of

SIZE = 2048


@on_gpu
@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, "float16"), (3, "float16"), (24, "float32"), (200, "float16")]
)
def test_each_call_sees_the_result_of_the_last(device, operation, rows, dtype):
    """A kernel may start before the one ahead of it has ended."""
    first, weight = device.put(
        sample((rows, SIZE), seed=1).astype(dtype),
        (sample((SIZE, SIZE), seed=2) * SIZE**-0.5).astype("float16"),
    )
    weights = [weight] * (2 if operation == "gated_linear" else 1)
    refusals = treadle.explain(operation, first, *weights).refusals
    for kernel in (name for name, refusal in refusals.items() if refusal is None):

        def chain(wait, kernel=kernel):
            x = first
            for _ in range(4):
                x = getattr(treadle, operation)(x, *weights, kernel=kernel)
                wait()
            return x

        assert_replay_needs_no_waits(device, chain)


@on_gpu
def test_a_narrow_layer_with_an_epilogue_is_not_left_to_one_block(device):
    x, weight, bias = device.put(
        *(sample(shape).astype("float16") for shape in [(1, 4096), (8, 4096)]),
        sample((8,)).astype("float32"),
    )
    explanation = treadle.explain("linear", x, weight, bias)
    if explanation.refusals["sm80_one_row"] is not None:
        pytest.skip("this GPU runs the code for Turing")
    assert explanation.kernel == "sm80_one_row"


@each_kernel("matmul", [CUDA])
def test_follows_the_current_stream(device, kernel):
    rows = rows_for(kernel, 8)
    a, b = device.put(np.ones((rows, 64), np.float16), np.zeros((64, 64), np.float16).T)
    out = device.output((rows, 64), "float16")
    activation = "relu" if kernel == "cuda_staged" else None
    call = functools.partial(treadle.matmul, a, b, activation=activation, out=out, kernel=kernel)
    assert_follows_the_current_stream(device, call, b, out, 64)


FIRST_CALLS_IN_A_GRAPH = """
import torch, treadle
x, weight, bias = (torch.ones(s, device="cuda").half() for s in [(8, 8192), (64, 8192), (64,)])
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = []
    for kernel in treadle.kernels("linear", "cuda"):
        own_bias = bias.float() if kernel == "cuda_staged" else bias
        if not treadle.explain("linear", x, weight, own_bias).refusals[kernel]:
            outs.append(treadle.linear(x, weight, own_bias, kernel=kernel))
x.fill_(1 / 64)
graph.replay()
print(*{value for out in outs for value in out.flatten().tolist()})
"""


@pytest.mark.gpu
def test_the_first_call_of_a_process_can_be_captured():
    assert output_of("-c", FIRST_CALLS_IN_A_GRAPH).splitlines() == ["129.0"]


# In a process of its own, because the profiler stays attached.
TRACE_OF_COMMON_CALLS = """
import torch, treadle
shapes = [(2, 8, 4, 1, 128), (2, 8, 1, 512, 128), (64, 256), (512, 256), (512,)]
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        q, k, x, weight, bias = (torch.ones(s, dtype=dtype, device="cuda") for s in shapes)
        treadle.matmul(q, k.mT, kernel="cublaslt")
        out = treadle.linear(x, weight, bias, kernel="cublaslt")
        treadle.matmul(x, weight.T, alpha=2, beta=1, precision="tf32", out=out, kernel="cublaslt")
        treadle.linear(x[:1], weight, bias, kernel="cublaslt")
        treadle.linear(x, weight, out_dtype=torch.float32, kernel="cublaslt")
    torch.cuda.synchronize()
for event in trace.events():
    if event.device_type == torch.autograd.DeviceType.CUDA:
        print(event.name)
"""


@pytest.mark.gpu
def test_cublaslt_itself_serves_common_calls():
    """Its fallback is accurate too, so only a trace shows that the library had an algorithm."""
    launched = output_of("-c", TRACE_OF_COMMON_CALLS).splitlines()
    if not launched:
        pytest.skip("needs a profiler that can trace kernels")
    assert not any("treadle" in name for name in launched), launched
