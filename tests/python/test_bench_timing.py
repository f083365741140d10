"""How the benchmark times its candidates, on scripted clocks."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

from treadle.bench import (
    timing,
)


@pytest.fixture(autouse=True)
def brief_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-5)


def test_candidates_take_turns_and_one_may_fail():
    turns = []

    class Scripted:
        def __init__(self, calls):
            self.name = calls[0]()

        def take_turn(self):
            turns.append(self.name)

        def samples(self):
            return [1, 2, 900]

    candidates = {name: [name.upper] for name in "abc"}
    outcome = timing.race({"bad": [lambda: 1 / 0], **candidates}, Scripted)
    assert "".join(turns).startswith("ABCACBABC")
    assert outcome.seconds == {"a": 2, "b": 2, "c": 2}
    assert outcome.failures == {"bad": "division by zero"}


def test_cpu_candidates_never_take_the_same_copy_in_a_row():
    candidates = {name: [partial(str, f"{name}{copy}") for copy in range(3)] for name in "ab"}
    (a,), (b,) = timing.in_one_rotation(candidates).values()
    assert [a(), b(), a(), a(), b()] == ["a0", "b1", "a2", "a0", "b1"]


def test_a_slow_first_call_does_not_shorten_the_turns(monkeypatch):
    costs = []

    def call():
        costs.append(1e-5 if len(costs) > 1 else 0.5)

    monkeypatch.setattr(timing, "_TURN_SECONDS", 0.005)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(costs)))
    seconds = timing.seconds_of(call, lambda c: timing.HostTimer(c, lambda: costs.append(2e-5)))
    assert seconds == pytest.approx(1e-5, rel=0.02)


def test_a_gpu_turn_replays_the_captured_calls_between_events():
    gpu = SimpleNamespace(milliseconds=0, graph=None)

    def launch(milliseconds):
        if gpu.graph is None:
            gpu.milliseconds += milliseconds
        else:
            gpu.graph.append(milliseconds)

    class Graph(list):
        def replay(self):
            launch(sum(self))

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = gpu.milliseconds

        def elapsed_time(self, end):
            return end.time - self.time

    @contextmanager
    def capture(graph):
        gpu.graph = graph
        yield
        gpu.graph = None

    def stream():
        return SimpleNamespace(wait_stream=lambda other: None)

    cuda = SimpleNamespace(Event=Event, CUDAGraph=Graph, graph=capture, synchronize=lambda: None)
    cuda.Stream, cuda.current_stream, cuda.stream = stream, stream, nullcontext
    candidates = {"rotated": [lambda: launch(1), lambda: launch(5)], "one": [lambda: launch(2)]}
    outcome = timing.race(candidates, lambda c: timing.CudaTimer(SimpleNamespace(cuda=cuda), c))
    assert outcome.seconds == pytest.approx({"rotated": 0.003, "one": 0.002})
