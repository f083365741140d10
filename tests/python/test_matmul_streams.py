"""A GPU kernel may start before the one ahead of it has ended, and must still see its results."""

import pytest

import treadle
from calls import assert_replay_needs_no_waits
from harness import on_gpu, sample

pytestmark = on_gpu

SIZE = 2048


@pytest.mark.parametrize("operation", ["linear", "gated_linear"])
@pytest.mark.parametrize(("rows", "dtype"), [(3, "float16"), (24, "float32"), (200, "float16")])
def test_each_call_sees_the_result_of_the_last(device, operation, rows, dtype):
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


def test_a_narrow_layer_with_an_epilogue_is_not_left_to_one_block(device):
    x, weight, bias = device.put(
        *(sample(shape).astype("float16") for shape in [(1, 4096), (8, 4096)]),
        sample((8,)).astype("float32"),
    )
    explanation = treadle.explain("linear", x, weight, bias)
    if explanation.refusals["sm80_few_rows"] is not None:
        pytest.skip("this GPU runs the code for Turing")
    assert explanation.kernel == "sm80_few_rows"
