"""Each framework's arrays go in without a copy, and results come back as the same kind."""

import gc
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest

import treadle
from harness import CPU, CUDA, TorchDevice, assert_accurate, assert_equal, each_dtype, sample
from treadle import reference


def in_numpy():
    return CPU.put, CPU.get


def in_torch(device):
    return device.put, device.get


def in_jax(platform):
    jax = pytest.importorskip("jax")
    try:
        return partial(jax.device_put, device=jax.devices(platform)[0]), np.array
    except RuntimeError:
        pytest.skip(f"needs a JAX with a {platform} back end")


def in_cupy():
    cupy = pytest.importorskip("cupy")

    def put(array):
        if array.dtype.name == "bfloat16" and int(cupy.__version__.split(".")[0]) < 14:
            pytest.skip("CuPy has bfloat16 from version 14")
        return cupy.asarray(array)

    return put, cupy.asnumpy


MUTABLE = [
    pytest.param(in_numpy, id="numpy"),
    pytest.param(partial(in_torch, TorchDevice("cpu")), id="torch-cpu"),
    pytest.param(partial(in_torch, CUDA), id="torch-cuda", marks=pytest.mark.gpu),
    pytest.param(in_cupy, id="cupy", marks=pytest.mark.gpu),
]
JAX = [
    pytest.param(partial(in_jax, "cpu"), id="jax-cpu"),
    pytest.param(partial(in_jax, "cuda"), id="jax-cuda", marks=pytest.mark.gpu),
]
SHAPES = {
    "attention": [(2, 5, 4, 64), (2, 7, 2, 64), (2, 7, 2, 64)],
    "matmul": [(2, 5, 16), (2, 16, 8)],
    "linear": [(2, 5, 16), (8, 16), (8,)],
    "gated_linear": [(2, 5, 16), (8, 16), (8, 16)],
    "rms_norm": [(5, 24), (24,)],
    "hadamard": [(5, 64)],
    "glu": [(5, 48)],
    "gated": [(5, 24), (5, 24)],
}


def inputs_of(operation, dtype="float32"):
    return [sample(shape, dtype, seed=seed) for seed, shape in enumerate(SHAPES[operation])]


def rope_at(put, position):
    """A call that reads one row of tables that have four."""
    x, table = put(sample((1, 1, 16))), put(sample((4, 8)))
    return partial(treadle.rope, x, table, table, positions=put(np.int32([position])))


def hold_up(stream):
    """Keeps a stream busy for some 50 ms, so that work which ought to follow it cannot by luck."""
    with CUDA.torch.cuda.stream(stream):
        CUDA.torch.cuda._sleep(100_000_000)


@pytest.mark.parametrize("framework", MUTABLE + JAX)
@each_dtype
def test_results_are_of_the_inputs_kind(framework, dtype):
    put, get = framework()
    for operation in SHAPES:
        inputs = inputs_of(operation, dtype)
        arrays = [put(array) for array in inputs]
        result = getattr(treadle, operation)(*arrays)
        assert type(result) is type(arrays[0])
        assert result.device == arrays[0].device
        assert_accurate(get(result), getattr(reference, operation)(*inputs), operation)


@pytest.mark.parametrize("framework", MUTABLE + JAX)
def test_offsets_and_a_second_result(framework):
    put, get = framework()
    qkv = [sample((9, 2, 64), "float16", seed=seed) for seed in range(3)]
    offsets = np.array([0, 4, 9], np.int32)
    results = treadle.attention(*map(put, qkv), cu_seqlens_q=put(offsets), return_lse=True)
    expected = reference.attention_with_lse(*qkv, cu_seqlens_q=offsets)
    for result, wanted in zip(results, expected, strict=True):
        assert_accurate(get(result), wanted)


@pytest.mark.parametrize("framework", MUTABLE + JAX)
def test_a_result_of_codes(framework):
    put, get = framework()
    x = put(np.full((2, 4), 63.5, np.float32))
    values, scales = treadle.hadamard_quantize(x, np.int8)
    assert type(values) is type(scales) is type(x)
    assert get(values).dtype == np.int8
    assert_equal(get(values), [127, 0, 0, 0])
    np.testing.assert_allclose(get(scales), [[1], [1]], rtol=1e-6)


@pytest.mark.parametrize("framework", MUTABLE + JAX)
@pytest.mark.parametrize("shape", [(), (3,), (0, 3)])
def test_results_share_no_memory(framework, shape):
    put, get = framework()
    one, two = (put(np.full(shape, value, np.float32)) for value in (1, 2))
    results = [treadle.gated(x, x, activation="relu") for x in (one, two)]
    assert_equal(get(results[0]), 1)
    assert_equal(get(results[1]), 4)
    assert tuple(results[0].shape) == shape


@pytest.mark.parametrize("framework", MUTABLE)
def test_out_is_written_through_a_view_and_returned(framework):
    put, get = framework()
    x = sample((64, 6))
    buffer = put(np.zeros((6, 128), np.float32))
    out = buffer[:, 1::2]
    assert treadle.hadamard(put(x).T, out=out) is out
    assert_accurate(get(buffer)[:, 1::2], reference.hadamard(x.T))
    assert_equal(get(buffer)[:, ::2], 0)


@pytest.mark.parametrize("framework", MUTABLE)
def test_out_dtype_is_a_name_or_the_frameworks_own(framework):
    put, _ = framework()
    x, wide = put(np.ones((2, 8), np.float16)), put(np.ones((2, 2), np.float32))
    for dtype in ("float32", np.float32, wide.dtype):
        assert treadle.linear(x, x, out_dtype=dtype).dtype == wide.dtype
    with pytest.raises(TypeError, match="linear: out_dtype is float16, but out has another"):
        treadle.linear(x, x, out_dtype="float16", out=wide)


@pytest.mark.parametrize("framework", MUTABLE)
def test_calls_keep_no_reference(framework):
    put, _ = framework()
    x = put(sample((4, 8)))
    result = treadle.hadamard(treadle.hadamard(x, out=x))
    with pytest.raises(ValueError, match="block"):
        treadle.hadamard(x, block=3, out=result)
    with pytest.raises(TypeError, match="pre"):
        treadle.hadamard(x, pre=[1.0] * 8)
    watched = [weakref.ref(x), weakref.ref(result)]
    del x, result
    gc.collect()
    assert [array() for array in watched] == [None, None]


# ---- NumPy and other libraries -------------------------------------------------------------------


def test_numpy_is_the_only_import():
    program = (
        "import sys, numpy, treadle; treadle.hadamard(numpy.ones(4, 'float32'));"
        "print({'torch', 'jax', 'cupy', 'ml_dtypes', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_read_only_arrays_are_inputs_but_not_outputs():
    x = np.broadcast_to(sample((8,)), (3, 8))
    assert_accurate(treadle.hadamard(x), reference.hadamard(x))
    frozen = np.frombuffer(bytes(96), np.float32).reshape(3, 8)
    with pytest.raises(treadle.InvalidValueError, match="hadamard: out is read-only"):
        treadle.hadamard(x, out=frozen)
    assert_equal(frozen, 0)


@pytest.mark.parametrize("dtype", ["float64", "int64", "bool", ">f4", "O", "U1", "float8_e4m3fn"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(treadle.DTypeError, match=r"hadamard: x is .* float16, bfloat16 or float32"):
        treadle.hadamard(np.zeros(4, dtype))


def test_a_field_that_dlpack_cannot_describe_is_refused():
    records = np.zeros(4, [("value", "f4"), ("flag", "u1")])
    with pytest.raises(treadle.InvalidValueError, match=r"hadamard: x cannot be used: .*strides"):
        treadle.hadamard(records["value"])


def test_any_dlpack_array_works_even_from_before_version_1():
    class Foreign:
        def __dlpack__(self, stream=None):
            return x.__dlpack__()

        def __dlpack_device__(self):
            return x.__dlpack_device__()

    x = sample((3, 8))
    assert_accurate(treadle.hadamard(Foreign()), reference.hadamard(x))


def test_on_the_cpu_frameworks_mix_and_the_first_decides():
    torch = pytest.importorskip("torch")
    gate, value = inputs_of("gated")
    assert isinstance(treadle.gated(gate, torch.tensor(value)), np.ndarray)
    assert isinstance(treadle.gated(torch.tensor(gate), value), torch.Tensor)


# ---- JAX -----------------------------------------------------------------------------------------


def test_jax_is_eager_and_immutable():
    jax = pytest.importorskip("jax")
    x = in_jax("cpu")[0](sample((8,)))
    with pytest.raises(treadle.InvalidValueError, match="hadamard: out is a JAX array"):
        treadle.hadamard(x, out=x)
    with pytest.raises(treadle.UnsupportedError, match="hadamard: x is being traced"):
        jax.jit(treadle.hadamard)(x)


@pytest.mark.parametrize("framework", JAX)
def test_a_call_waits_for_jaxs_stream(framework):
    put, get = framework()
    on_gpu = put(np.zeros(1, np.float32)).device.platform != "cpu"
    x = put(np.zeros(1 << 26 if on_gpu else 1 << 20, np.float32))
    for total in (50, 100):  # the second time nothing is compiled, and JAX falls behind
        for _ in range(50):
            x = x + 1
        pending = x[-8:]
        assert_equal(get(treadle.gated(pending, pending, activation="relu")), total**2)


@pytest.mark.gpu
def test_jaxs_stream_sees_a_finished_result():
    put, get = in_jax("cuda")
    for value in (2, 3):  # the second time nothing is compiled
        x = put(np.full(64, value, np.float32)).block_until_ready()
        hold_up(CUDA.torch.cuda.default_stream())
        assert_equal(get(treadle.gated(x, x, activation="relu") + 1), value**2 + 1)


@pytest.mark.parametrize("framework", JAX)
def test_with_jax_a_bad_index_is_reported_at_once(framework):
    put, _ = framework()
    with pytest.raises(treadle.InvalidValueError, match="positions"):
        rope_at(put, 4)()
    treadle.check()


# ---- CuPy ----------------------------------------------------------------------------------------


@pytest.mark.gpu
def test_cupy_calls_run_in_order_on_each_current_stream():
    cupy = pytest.importorskip("cupy")
    q, k = sample((1, 2, 8, 64), "float16"), sample((1, 1024, 2, 64), "float16", seed=1)
    q_gpu, k_gpu = cupy.asarray(q), cupy.asarray(k)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for turn in range(2):  # the second time nothing is loaded, so nothing waits by chance
        values = [sample(k.shape, "float16", seed=2 + 2 * turn + n) for n in range(2)]
        sources = [cupy.asarray(v) for v in values]
        targets = [cupy.asarray(np.zeros_like(v)) for v in values]
        cupy.cuda.Device().synchronize()
        results = []
        for stream, source, target in zip(streams, sources, targets, strict=True):
            hold_up(CUDA.torch.cuda.ExternalStream(stream.ptr))
            with stream:
                cupy.copyto(target, source)
                results.append(treadle.attention(q_gpu, k_gpu, target, num_splits=4))
        for stream, v, result in zip(streams, values, results, strict=True):
            with stream:
                assert_accurate(result.get(), reference.attention(q, k, v))


@pytest.mark.gpu
def test_check_waits_for_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    good, bad = rope_at(cupy.asarray, 3), rope_at(cupy.asarray, 4)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        good()
        treadle.check()
        hold_up(CUDA.torch.cuda.ExternalStream(stream.ptr))
        bad()
        with pytest.raises(treadle.InvalidValueError, match="positions outside the rows"):
            treadle.check()


@pytest.mark.gpu
def test_cupy_graphs_capture_the_call_from_the_current_stream():
    cupy = pytest.importorskip("cupy")
    x, out = (cupy.asarray(np.full(64, value, np.float32)) for value in (3, 0))
    treadle.gated(x, x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        treadle.gated(x, x, activation="relu", out=out)
        graph = stream.end_capture()
        assert_equal(out.get(), 0)
        graph.launch(stream)
        stream.synchronize()
    assert_equal(out.get(), 9)


@pytest.mark.gpu
def test_on_a_gpu_devices_and_frameworks_do_not_mix():
    cupy = pytest.importorskip("cupy")
    x = sample((8,))
    with pytest.raises(
        treadle.InvalidValueError, match="value is on cpu, but the call runs on cuda"
    ):
        treadle.gated(CUDA.put(x), x)
    with pytest.raises(treadle.DTypeError, match="value is from another framework"):
        treadle.gated(CUDA.put(x), cupy.asarray(x))
