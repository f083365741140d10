"""Checks of how a call behaves, whatever it computes."""

import re

import pytest

import treadle
from harness import assert_equal, assert_untouched

# What every operation says of values that are int32.
INTEGER = "is int32, but must be float16, bfloat16 or float32"


def was_served(operation, *arguments, out, kernel, **options):
    """Calls a kernel by name. False if it declines, which must leave `out` unwritten."""
    try:
        operation(*arguments, out=out, kernel=kernel, **options)
    except treadle.Error as error:
        if not str(error).startswith(f"{operation.__name__}: kernel {kernel} "):
            raise
        for output in out if isinstance(out, tuple) else [out]:
            assert_untouched(output)
        return False
    return True


def assert_refused(kind, message, operation, *arguments, **options):
    """Checks the whole message of a bad call, and that its error is also a `kind`."""
    __tracebackhide__ = True
    with pytest.raises(kind) as caught:
        operation(*arguments, **options)
    assert isinstance(caught.value, treadle.Error)
    told = re.sub(r": their shapes are .* bytes apart$", "", str(caught.value))  # of an overlap
    assert told == f"{operation.__name__}: {message}", caught.value


def assert_follows_the_current_stream(device, call, source, out, result):
    """`call()` must set `out` to `result` times the value that `source` is filled with."""
    torch = device.torch
    source.fill_(0)
    call()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        source.fill_(1)
        call()
    torch.cuda.synchronize()
    assert_equal(out, result)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    source.fill_(2)
    graph.replay()
    assert_equal(out, 2 * result)


def assert_replay_needs_no_waits(device, chain):
    """`chain(wait)` makes calls that each read the last one's result, and `wait()` after each."""
    cuda = device.torch.cuda
    wanted = chain(cuda.synchronize)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        out = chain(lambda: None)
    graph.replay()
    assert device.torch.equal(out, wanted)
