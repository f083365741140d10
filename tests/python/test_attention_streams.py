"""When and where attention runs: streams, CUDA graphs and threads."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import treadle
from attention_harness import each_head_dim, inputs, offsets, put_call, serving_kernels, tokens
from calls import assert_replay_needs_no_waits
from harness import CPU, assert_accurate, assert_equal, each_device, each_kernel, on_gpu
from treadle import reference

dense_and_packed = pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])


def mean_of_values(device, is_packed):
    """A call whose result is whatever v is filled with."""
    arrays = [tokens([0] * 256) for _ in range(3)]
    if is_packed:
        return put_call(device, [x[0] for x in arrays], {"cu_seqlens_q": offsets([128, 128])})
    return put_call(device, arrays, {})


@on_gpu
@dense_and_packed
def test_runs_on_the_current_stream(device, is_packed):
    cuda = device.torch.cuda
    (q, k, v), options = mean_of_values(device, is_packed)
    for kernel in serving_kernels(q, k, v, **options):
        treadle.attention(q, k, v.zero_(), kernel=kernel, **options)
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            cuda._sleep(20_000_000)
            out = treadle.attention(q, k, v.fill_(1), kernel=kernel, **options)
            assert_equal(out, 1)


@on_gpu
@dense_and_packed
def test_graph_replays_read_new_values(device, is_packed):
    cuda = device.torch.cuda
    (q, k, v), options = mean_of_values(device, is_packed)
    for kernel in serving_kernels(q, k, v, **options):
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            out = treadle.attention(q, k, v, kernel=kernel, **options)
        for value in (2, 3, 4):
            v.fill_(value)
            graph.replay()
            assert_equal(out, value)


@on_gpu
def test_graph_replays_read_new_offsets(device):
    cuda = device.torch.cuda
    q, k, v = device.put(*inputs(2000, 2000, batch=None, heads=24, kv_heads=8))
    options = {"cu_seqlens_q": device.put(offsets([500] * 4)), "causal": True}
    for kernel in serving_kernels(q, k, v, **options):
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            out = treadle.attention(q, k, v, kernel=kernel, **options)
        for lengths in ([1, 1500, 0, 499], [3, 0, 0, 200], [500] * 4):
            options["cu_seqlens_q"].copy_(device.put(offsets(lengths)))
            out.fill_(np.nan)
            graph.replay()
            assert_accurate(out, reference.attention(q, k, v, **options), f"{kernel} {lengths}")


@on_gpu
def test_graph_replays_draw_new_dropout(device):
    cuda = device.torch.cuda
    q, k, v = device.put(*inputs(128, 128))
    seed = device.put(np.array([0]))
    for kernel in serving_kernels(q, k, v, dropout=0.5, seed=seed):
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            seeded = treadle.attention(q, k, v, dropout=0.5, seed=seed, kernel=kernel)
            unseeded = treadle.attention(q, k, v, dropout=0.5, kernel=kernel)
        results = []
        for value in (7, 8):
            seed.fill_(value)
            graph.replay()
            assert_accurate(seeded, reference.attention(q, k, v, dropout=0.5, seed=value), kernel)
            results.append(unseeded.clone())
        assert not results[0].equal(results[1])


@on_gpu
@each_head_dim
def test_each_call_sees_the_result_of_the_last(device, head_dim):
    # Calls that follow one another in a graph may start before their predecessors have ended.
    q, k, v = device.put(*inputs(700, 700, head_dim, heads=4, distribution="peaked"))
    for kernel in serving_kernels(q, k, v):

        def chain(wait, kernel=kernel):
            x = v
            for _ in range(4):
                x = treadle.attention(x, k, x, kernel=kernel)
                wait()
            return x

        assert_replay_needs_no_waits(device, chain)


@on_gpu
@pytest.mark.parametrize("batch", [1, 70])  # keys cut into parts, and whole
def test_each_decoding_step_sees_the_result_of_the_last(device, batch):
    q, k, v = device.put(*inputs(1, 1500, 128, batch=batch, heads=8, kv_heads=2))

    def chain(wait):
        x = q
        for _ in range(6):
            x = treadle.attention(x, k, v, scale=4.0)
            wait()
        return x

    assert_replay_needs_no_waits(device, chain)


@on_gpu
def test_a_call_may_be_the_first_that_a_thread_asks_of_the_gpu(device):
    q, k, v = device.put(*inputs(200, 200))
    wanted = treadle.attention(q, k, v)
    out = device.torch.empty_like(wanted)
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(treadle.attention, q, k, v, out=out).result()
    assert device.torch.equal(out, wanted)


@on_gpu
@dense_and_packed
def test_streams_share_no_state(device, is_packed):
    cuda = device.torch.cuda
    arrays = inputs(1500, 1500, batch=None if is_packed else 1, heads=24, kv_heads=4)
    packing = {"cu_seqlens_q": offsets([700, 1, 799])} if is_packed else {}
    arrays, options = put_call(device, arrays, {"causal": True, **packing})
    for kernel in serving_kernels(*arrays, **options):
        wanted = treadle.attention(*arrays, kernel=kernel, **options)
        outs = [device.torch.full_like(wanted, np.nan) for _ in range(12)]
        streams = [cuda.Stream() for _ in range(3)]
        cuda.synchronize()
        for index, out in enumerate(outs):
            with cuda.stream(streams[index % 3]):
                if index < 3:
                    cuda._sleep(5_000_000)  # so that the calls queue up, and then run at once
                treadle.attention(*arrays, out=out, kernel=kernel, **options)
        cuda.synchronize()
        assert all(device.torch.equal(out, wanted) for out in outs), kernel


@each_device
def test_calls_from_several_threads(device):
    calls = [device.put(*inputs(100 + 30 * index, 300)) for index in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda arrays: treadle.attention(*arrays), calls))
    for arrays, out in zip(calls, outs, strict=True):
        assert_equal(out, treadle.attention(*arrays))


@each_kernel("attention", [CPU])
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (20, 3000), (500, 500)])
@pytest.mark.parametrize("window", [None, (201, None)], ids=["causal", "window"])
def test_the_number_of_threads_changes_no_bit(device, kernel, queries, keys, window):
    # Symbols are also sought in what the library links, which includes OpenMP if it was found.
    library = ctypes.CDLL(str(next(Path(treadle.__file__).parent.glob("libtreadle.*"))))
    if not hasattr(library, "omp_set_num_threads"):
        pytest.skip("needs a build with OpenMP")
    arrays = device.put(*inputs(queries, keys, 64, "float32", heads=2, kv_heads=1))
    before, outs = library.omp_get_max_threads(), []
    try:
        for threads in (1, 2, 7):
            library.omp_set_num_threads(threads)
            outs.append(treadle.attention(*arrays, causal=True, window=window, kernel=kernel))
    finally:
        library.omp_set_num_threads(before)
    assert_equal(outs[1], outs[0])
    assert_equal(outs[2], outs[0])
