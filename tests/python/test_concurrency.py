"""Threads share a context and streams share a GPU, and a call lets other threads run."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
from harness import CPU, on_gpu
from sample_calls import NAMES, explain, flattened, sample_calls

THREADS = 8
REPEATS = 3

each_call = pytest.mark.parametrize("name", [name for name in NAMES if name != "cache_append"])


def calls_for_threads(device, name, rows, width):
    """Their values differ, and so do their sizes, which the work is divided by."""
    return [sample_calls(device, rows + 8 * at, width, at)[name]() for at in range(THREADS)]


def at_once(function, calls):
    """Gives each call a thread, and starts them together."""
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        return function(call)

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def assert_repeats(found, wanted, are_equal, label=""):
    for thread, (repeats, alone) in enumerate(zip(found, wanted, strict=True)):
        pairs = zip(flattened(repeats), flattened([alone] * REPEATS), strict=True)
        assert all(are_equal(*pair) for pair in pairs), f"{label} thread {thread}"


@each_call
def test_eight_threads_get_what_each_would_alone(name):
    calls = calls_for_threads(CPU, name, 40, 512)
    wanted = [call() for call in calls]
    found = at_once(lambda call: [call() for _ in range(REPEATS)], calls)
    assert_repeats(found, wanted, np.array_equal)


@on_gpu
@each_call
def test_eight_streams_get_what_each_would_alone(device, name):
    torch = device.torch
    calls = calls_for_threads(device, name, 400, 2048)
    streams = {call: torch.cuda.Stream() for call in calls}
    refusals = [explain(call).refusals for call in calls]
    kernels = [kernel for kernel in refusals[0] if not any(each[kernel] for each in refusals)]
    assert kernels
    for kernel in kernels:

        def on_its_stream(call, kernel=kernel):
            with torch.cuda.stream(streams[call]):
                torch.cuda._sleep(20_000_000)  # so that the calls queue up, and then run at once
                return [call(kernel=kernel) for _ in range(REPEATS)]

        wanted = [call(kernel=kernel) for call in calls]
        torch.cuda.synchronize()
        found = at_once(on_its_stream, calls)
        torch.cuda.synchronize()
        assert_repeats(found, wanted, torch.equal, kernel)
    treadle.check()


def test_each_thread_gets_its_own_error():
    def refusals(block):
        for _ in range(200):
            with pytest.raises(ValueError, match=f"block is {block},"):
                treadle.hadamard(np.ones(8, np.float32), block=block)

    at_once(refusals, range(-THREADS, 0))


@pytest.fixture
def threads_switch_only_when_they_offer_to():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("threads_switch_only_when_they_offer_to")
@pytest.mark.parametrize("name", NAMES)
def test_a_call_releases_the_gil(name):
    call = sample_calls(CPU, 40, 512)[name]()
    call()  # which may import modules, and so release it
    may_run, has_run = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: may_run.wait() and has_run.set())
    other.start()
    may_run.set()

    for _ in range(20):
        explain(call)  # does all that a call does, but for running it
    assert not has_run.is_set()

    deadline = time.monotonic() + 60  # turns a hang into a failure
    while not has_run.is_set() and time.monotonic() < deadline:
        call()
    assert has_run.is_set()
    other.join()
