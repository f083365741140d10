"""The backward pass on inputs that have broken other libraries; its repeats, and its errors."""

import numpy as np
import pytest

import treadle
from attention_harness import full_and_causal, inputs, offsets, put_call, tokens
from backward_harness import (
    check,
    check_saved,
    gradient_layouts,
    gradients_of_each_kernel,
    run_each_kernel,
    saved,
    serving_kernels,
)
from calls import assert_follows_the_current_stream, assert_refused
from harness import (
    CPU,
    TorchDevice,
    assert_accurate,
    assert_equal,
    assert_untouched,
    each_device,
    on_gpu,
    sample,
)
from layouts import vast
from programs import output_of
from treadle import reference

each_fast_head_dim = pytest.mark.parametrize("head_dim", [64, 128])


def assert_finite(kernel, gradients):
    for name, gradient in gradients.items():
        assert np.isfinite(gradient).all(), f"{kernel}: {name}"


@each_device
def test_many_sequences_of_one_token(device):
    count, heads, _ = shape = 12_288, 16 if device.is_gpu else 2, 128
    some = inputs(96, 96, 128, batch=None, heads=heads)
    (d_out, q, k, v, out, lse), _ = saved(*some, cu_seqlens_q=offsets([1] * 96))
    arrays = [np.tile(x, (count // 96, 1, 1)) for x in (d_out, q, k, v, out)]
    arrays = device.put(*arrays, np.tile(lse, count // 96))
    options = {"cu_seqlens_q": device.put(offsets([1] * count))}
    for kernel in serving_kernels(*arrays, **options)[: None if device.is_gpu else 1]:
        plan = treadle.explain("attention_backward", *arrays, kernel=kernel, **options)
        assert plan.workspace_bytes <= 16 * np.prod(shape), kernel
        dq, dk, dv = treadle.attention_backward(*arrays, kernel=kernel, **options)
        assert (dv == arrays[0]).all(), kernel
        for gradient in (dq[:96], dq[-96:], dk[:96], dk[-96:]):
            assert abs(gradient).max() < 1e-4, kernel


@each_device
@pytest.mark.parametrize("sizes", [{"batch": 65_536, "heads": 1}, {"heads": 65_536}], ids=str)
def test_no_size_is_bounded_by_a_grid(device, sizes):
    arrays, options = saved(*inputs(1, 1, 8, **sizes))
    for _, gradients in gradients_of_each_kernel(device, arrays, options):
        assert_equal(gradients["dv"], arrays[0])


@each_device
@pytest.mark.huge
def test_offsets_have_64_bits(device):
    arrays = device.put(*saved(*inputs(2, 2, batch=5, heads=1))[0])
    memory = vast(device, (5, 1 << 30))
    far = [memory[:, 128 * at : 128 * (at + 1)].reshape(5, 2, 1, 64) for at in range(8)]
    for view, x in zip(far[:5], arrays[:5], strict=True):
        view[...] = x
    expected = reference.attention_backward(*arrays)
    for kernel in serving_kernels(*far[:5], arrays[5], into=far[5:]):
        memory[:, 640:1024] = np.nan
        treadle.attention_backward(*far[:5], arrays[5], into=far[5:], kernel=kernel)
        for gradient, wanted in zip(far[5:], expected, strict=True):
            assert_accurate(gradient, wanted, kernel)


@each_device
def test_rows_after_the_last_offset_get_zero(device):
    rows = {"cu_seqlens_q": offsets([4]), "cu_seqlens_k": offsets([4])}
    call = saved(*inputs(6, 6, batch=None, heads=1), **rows)
    for kernel, gradients in gradients_of_each_kernel(device, *call):
        assert_finite(kernel, gradients)
        for gradient in gradients.values():
            assert_equal(gradient[4:], 0)


@each_device
def test_a_row_that_the_mask_hides(device):
    mask = np.array([[True, True], [False, False]])
    arrays, options = saved(tokens([0, 0]), tokens([1, 1]), tokens([1, 3]), mask=mask)
    arrays[0][...] = 1
    for _, gradients in gradients_of_each_kernel(device, arrays, options):
        assert_equal(gradients["dq"], 0)
        assert_equal(gradients["dk"], 0)
        assert_equal(gradients["dv"], 0.5)


@each_device
@pytest.mark.parametrize("head_dim", [64, 256])
def test_empty_sequences(device, head_dim):
    rows = {"cu_seqlens_q": offsets([0, 2, 1]), "cu_seqlens_k": offsets([3, 2, 0])}
    call = saved(*inputs(3, 5, head_dim, batch=None, heads=1), with_d_lse=True, **rows)
    check_saved(device, *call)
    for _, gradients in gradients_of_each_kernel(device, *call):
        for zeros in (gradients["dq"][2], gradients["dk"][:3], gradients["dv"][:3]):
            assert_equal(zeros, 0)


@each_device
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)]
)
def test_calls_without_scores(device, batch, queries, keys, heads):
    arrays = inputs(queries, keys, batch=batch, heads=heads, kv_heads=2)
    options = {"bias": np.ones((1, 1), np.float16), "sinks": np.ones(1, np.float32)}
    check(device, *arrays, return_d_bias=True, return_d_sinks=True, with_d_lse=True, **options)


@each_device
def test_a_packed_batch_without_sequences(device):
    rows = {"cu_seqlens_q": offsets([], first=1), "cu_seqlens_k": offsets([])}
    check(device, *inputs(3, 5, batch=None), **rows)


@each_device
@each_fast_head_dim
@pytest.mark.parametrize("size", [133_120, 99_840, 2_500])
def test_a_huge_score_keeps_its_weight(device, head_dim, size):
    q = tokens([size], head_dim, "bfloat16")
    arrays, options = saved(q, q, q)
    for kernel, gradients in gradients_of_each_kernel(device, arrays, options):
        assert_finite(kernel, gradients)
        assert_equal(gradients["dv"], arrays[0])


@each_device
@each_fast_head_dim
def test_huge_scores_give_finite_gradients(device, head_dim):
    q, k, v = inputs(130, 200, head_dim, "bfloat16")
    arrays, options = saved(q * 4096, k * 4096, v, causal=True)
    for kernel, gradients in gradients_of_each_kernel(device, arrays, options):
        assert_finite(kernel, gradients)
        # Each row gives all its weight to one key.
        total = arrays[0].astype(np.float64).sum(1)
        np.testing.assert_allclose(gradients["dv"].sum(1), total, atol=0.25, err_msg=kernel)


@each_device
def test_large_equal_scores_share_their_weight(device):
    arrays, options = saved(tokens([40]), tokens([40, 40]), tokens([1, 3]))
    arrays[0][...] = 1
    # The lse is near 12,800, where float32 has a spacing of 2^-10.
    for kernel, gradients in gradients_of_each_kernel(device, arrays, options):
        np.testing.assert_allclose(gradients["dv"], 0.5, rtol=2**-8, err_msg=kernel)
        np.testing.assert_allclose(gradients["dk"], tokens([-160, 160]), 2**-8, err_msg=kernel)


@each_device
def test_a_bias_of_the_lowest_float_gives_finite_gradients(device):
    bias = np.zeros((5, 7), np.float32)
    bias[:2] = bias[:, 3] = np.finfo(np.float32).min
    call = saved(*inputs(5, 7, dtype="bfloat16"), bias=bias, causal=True, return_d_bias=True)
    for kernel, gradients in gradients_of_each_kernel(device, *call):
        assert_finite(kernel, gradients)


REPEATED = {
    "dense": {},
    "causal": {"causal": True},
    "window": {"window": (130, 20)},
    "shared": {"bias": sample((500,)), "sinks": sample((4,)), "return_d_bias": True},
}


def repeated_call(name, head_dim=64):
    options = REPEATED[name] | {"deterministic": True, "return_d_sinks": name == "shared"}
    return saved(*inputs(400, 500, head_dim, "bfloat16", heads=4, kv_heads=1), **options)


@each_device
@each_fast_head_dim
@pytest.mark.parametrize("name", REPEATED)
def test_a_deterministic_call_repeats_bit_for_bit(device, head_dim, name):
    arrays, options = put_call(device, *repeated_call(name, head_dim))
    for kernel in serving_kernels(*arrays, **options)[: None if device.is_gpu else 1]:
        first, *others = (
            treadle.attention_backward(*arrays, kernel=kernel, **options) for _ in range(4)
        )
        same = [(a == b).all() for other in others for a, b in zip(first, other, strict=True)]
        assert all(same), kernel


def test_the_number_of_threads_changes_no_bit(tmp_path):
    """Nor can the threads' order, since each sum takes its terms in the order of one thread."""
    calls = [repeated_call(name) for name in REPEATED]
    # In float32, where no last rounding hides a difference.
    calls = [([x.astype(np.float32) for x in arrays], options) for arrays, options in calls]
    np.save(tmp_path / "calls.npy", np.array(calls, object))
    program = (
        "import hashlib, numpy, treadle\n"
        "for arrays, options in numpy.load('calls.npy', allow_pickle=True):\n"
        "    for x in treadle.attention_backward(*arrays, **options):\n"
        "        print(hashlib.sha1(x).hexdigest())"
    )
    digests = {output_of("-c", program, folder=tmp_path, OMP_NUM_THREADS=n) for n in ("1", "7")}
    assert len(digests) == 1


@on_gpu
@full_and_causal
def test_the_current_stream_and_a_graph(device, causal):
    arrays = device.put(*saved(tokens([0]), tokens([0]), tokens([1]))[0])
    for kernel in serving_kernels(*arrays, causal=causal):
        into = [device.output(x.shape, "float16") for x in arrays[1:4]]

        def call(into=into, kernel=kernel):
            treadle.attention_backward(*arrays, causal=causal, into=into, kernel=kernel)

        assert_follows_the_current_stream(device, call, arrays[0], into[2], 1)


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "bad", [[0, 384, 128, 512], [0, 40, 90, 1000], [-5, 40, 300, 512]], ids=str
)
def test_bad_offsets_are_flagged_and_write_nothing_outside(device, bad, deterministic):
    arrays, options = saved(*inputs(512, 512, batch=None), cu_seqlens_q=offsets([40, 260, 212]))
    layouts = gradient_layouts(arrays, options)
    given = {"cu_seqlens_q": np.array(bad, np.int32), "deterministic": deterministic}
    run_each_kernel(device, *put_call(device, arrays, given), layouts)
    with pytest.raises(treadle.InvalidValueError, match="cu_seqlens"):
        treadle.check()


@on_gpu
@pytest.mark.parametrize("name", ["q_lengths", "kv_lengths", "kv_starts"])
def test_bad_lengths_are_flagged_and_write_nothing_outside(device, name):
    arrays, options = saved(*inputs(300, 300, batch=3))
    given = {name: np.array([301, 200, -1], np.int32), "deterministic": True}
    run_each_kernel(device, *put_call(device, arrays, given), gradient_layouts(arrays, options))
    with pytest.raises(treadle.InvalidValueError, match=name):
        treadle.check()


@each_device
def test_a_row_under_the_lowest_float16_bias_keeps_weights_that_sum_to_one(device):
    bias = np.full((1, 4), np.finfo(np.float16).min, np.float16)
    arrays, options = saved(tokens([0]), tokens([1] * 4), tokens([1, 2, 3, 4]), bias=bias)
    arrays[0][...] = 1
    for kernel, gradients in gradients_of_each_kernel(device, arrays, options):
        # Neighbouring floats lie 2^-8 apart there, and twice as far once scaled by log2(e).
        assert abs(float(gradients["dv"].max()) - 0.25) < 0.25 * 2**-7, kernel


@pytest.mark.parametrize("device", [CPU, TorchDevice("cpu")], ids=["numpy", "torch"])
def test_new_results_are_of_the_inputs_kind(device):
    wanted = {"return_d_bias": True, "return_d_sinks": True}
    call = saved(*inputs(5, 7), bias=sample((7,), "float16"), sinks=sample((2,)), **wanted)
    arrays, options = put_call(device, *call)
    results = treadle.attention_backward(*arrays, **options)
    expected = reference.attention_backward(*arrays, **options)
    for result, gradient in zip(results, expected, strict=True):
        assert type(result) is type(arrays[0])
        assert_accurate(result, gradient)
    only_sinks = treadle.attention_backward(*arrays, **options | {"return_d_bias": False})
    assert_equal(only_sinks[3], results[4])


def half(*shape):
    return np.zeros(shape, np.float16)


def single(*shape):
    return np.zeros(shape, np.float32)


BAD_CALLS = [
    ({"d_out": half(1, 3, 2, 31)}, ValueError, "d_out has shape"),
    ({"d_out": single(1, 3, 2, 32)}, TypeError, "d_out is float32"),
    ({"out": half(1, 4, 2, 32)}, ValueError, "out has shape"),
    ({"out_dtype": "float32"}, TypeError, "out is float16"),
    ({"lse": half(1, 2, 3)}, TypeError, "lse is float16"),
    ({"lse": None}, TypeError, "lse is a NoneType"),
    ({"d_lse": single(1, 3, 2)}, ValueError, "d_lse has shape"),
    ({"k": half(1, 4, 3, 32)}, ValueError, "k has 3 heads, which does not divide q's 2"),
    ({"dk": half(1, 4, 2, 32)}, ValueError, "dk has shape"),
    ({"dv": single(1, 4, 1, 32)}, TypeError, "dv is float32"),
    ({"d_bias": single(4)}, ValueError, "d_bias is asked for, but its input is not given"),
    ({"d_bias": single(1, 4), "bias": half(4)}, ValueError, "d_bias has shape"),
    ({"d_sinks": half(2), "sinks": half(2)}, TypeError, "d_sinks is float16"),
    ({"dropout": 0.1}, ValueError, "dropout needs the seed that the forward pass had"),
    ({"page_table": np.zeros((1, 1), np.int32)}, RuntimeError, "a call with page_table has no"),
    ({"v": reference.quantize(half(1, 4, 1, 32), "int8")}, RuntimeError, "a quantized v has no"),
]


def good_call():
    rows = {name: half(1, 3, 2, 32) for name in ("d_out", "q", "out")}
    return rows | {"k": half(1, 4, 1, 32), "v": half(1, 4, 1, 32), "lse": single(1, 2, 3)}


@pytest.mark.parametrize(("change", "kind", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_names_its_cause_and_writes_nothing(change, kind, message):
    call = good_call() | change
    dq = CPU.output((1, 3, 2, 32), "float16")
    into = [dq, call.pop("dk", None), call.pop("dv", None)]
    for name in {"d_bias", "d_sinks"} & set(call):
        into.append(call.pop(name))
        call[f"return_{name}"] = True
    with pytest.raises(kind, match=f"^attention_backward: {message}") as caught:
        treadle.attention_backward(**call, into=into)
    assert isinstance(caught.value, treadle.Error)
    assert_untouched(dq)


def test_gradients_that_overlap_or_are_too_few_are_refused():
    call, shared = good_call(), half(1, 4, 1, 32)
    for into, message in (
        ((call["q"], None, None), "dq overlaps q"),
        ((call["d_out"], None, None), "dq overlaps d_out"),
        ((None, shared, shared), "dv overlaps dk"),
        ((None, None), "into must be a tuple of 3 arrays or None"),
    ):
        assert_refused(ValueError, message, treadle.attention_backward, **call, into=into)
