"""100,000 calls, between them of every operation, keep no memory and no reference."""

import ctypes
import gc
import sys

import pytest

import treadle
from harness import CPU, on_gpu
from sample_calls import NAMES, explain, flattened, sample_calls

CALLS_IN_A_ROUND = 5
ROUNDS = -(-100_000 // (CALLS_IN_A_ROUND * len(NAMES)))

each_call = pytest.mark.parametrize("name", NAMES)


class _HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@pytest.fixture(autouse=True)
def garbage_stays_young():
    """So that collecting the youngest generation, which is quick, finds all of it."""
    gc.disable()
    yield
    gc.enable()


def heap_bytes():
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = _HeapInfo
    info = libc.mallinfo2()
    return info.mapped + info.used


def is_refused(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except treadle.Error:
        return True
    return False


def run_rounds(call, rounds):
    """A call succeeds, is planned, and is refused by the library and by the bindings."""
    for _ in range(rounds):
        call()
        explain(call)
        assert is_refused(call, kernel="absent")
        assert is_refused(call, kernel=7)
        assert is_refused(call.func, *call.args[:-1], ["no array"], **call.keywords)


def growth(call, rounds, *measures):
    """Of the arguments' reference counts, and then of each measure."""
    arguments = flattened([call.args, list(call.keywords.values())])
    arrays = [argument for argument in arguments if not isinstance(argument, bool | str)]

    def measured():
        gc.collect(0)
        return [sum(map(sys.getrefcount, arrays)), *(measure() for measure in measures)]

    run_rounds(call, 50)  # fills caches and free lists
    measured()
    before = measured()
    run_rounds(call, rounds)
    return [now - then for now, then in zip(measured(), before, strict=True)]


@each_call
def test_calls_leak_nothing(name):
    call = sample_calls(CPU, 3, 256)[name]()
    references, objects, heap = growth(call, ROUNDS, sys.getallocatedblocks, heap_bytes)
    assert references == 0
    assert objects < ROUNDS / 4
    assert heap < 16 * ROUNDS  # malloc's least block has 32 bytes


@on_gpu
@each_call
def test_results_and_workspaces_return_to_the_gpus_allocator(device, name):
    call = sample_calls(device, 200, 1024)[name]()
    references, memory = growth(call, 50, device.torch.cuda.memory_allocated)
    assert references == 0
    assert memory <= 0
