"""Races: candidates take turns, so that drift, heat and other programs hit them all alike."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

Call = Callable[[], Any]

_ROUNDS = 8
_FEWEST_ROUNDS = 3
_RACE_SECONDS = 0.6  # a race that has lasted this long stops after its fewest rounds
_TURN_SECONDS = 0.005  # long enough for sleeping threads to wake and clocks to settle
_FEWEST_REPLAYED_CALLS = 4
_SLOW_KERNEL_SECONDS = 0.02  # a turn of a slower kernel is one call
_CACHE_FLUSH_BYTES = 200_000_000  # four times Hopper's L2


class Timer(Protocol):
    """Times one candidate."""

    def take_turn(self) -> None: ...

    def samples(self) -> list[float]:
        """Seconds a call, for each turn so far."""


class HostTimer:
    """Wall-clock time, from an idle device until `finish` has waited for it."""

    def __init__(self, calls: Sequence[Call], finish: Call = lambda: None) -> None:
        self._calls = itertools.cycle(calls)
        self._finish = finish
        self._samples: list[float] = []
        self._count = 1
        self._seconds_a_call()  # may load code or build a plan

    def _seconds_a_call(self) -> float:
        self._finish()
        start = time.perf_counter()
        for call in itertools.islice(self._calls, self._count):
            call()
        self._finish()
        return max(time.perf_counter() - start, 1e-7) / self._count

    def take_turn(self) -> None:
        # A short turn would mostly time the waiting, so it is taken again with more calls.
        while (seconds := self._seconds_a_call()) * self._count < _TURN_SECONDS / 2:
            self._count = math.ceil(_TURN_SECONDS / seconds)
        self._samples.append(seconds)

    def samples(self) -> list[float]:
        return self._samples


class CudaTimer:
    """Device time between events. Turns queue up unwaited, which hides the launch latency."""

    def __init__(self, torch: Any, calls: Sequence[Call], *, graph: bool = True) -> None:
        self._cuda = torch.cuda
        self._calls = list(calls) * math.ceil(_FEWEST_REPLAYED_CALLS / len(calls))
        if self._seconds_of(calls[0]) > _SLOW_KERNEL_SECONDS:
            del self._calls[1:]
        self._events: list[tuple[Any, Any]] = []
        self._run = self._captured() if graph else self._call_all
        self._run()
        self._cuda.synchronize()

    def _seconds_of(self, call: Call) -> float:
        call()  # may load code or build a plan
        self._cuda.synchronize()
        start = time.perf_counter()
        call()
        self._cuda.synchronize()
        return time.perf_counter() - start

    def _call_all(self) -> None:
        for call in self._calls:
            call()

    def _captured(self) -> Call:
        side = self._cuda.Stream()
        side.wait_stream(self._cuda.current_stream())
        with self._cuda.stream(side):
            for call in self._calls[:2]:
                call()
        self._cuda.current_stream().wait_stream(side)
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph):
            self._call_all()
        replay: Call = graph.replay
        return replay

    def take_turn(self) -> None:
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._run()
        end.record()
        self._events.append((start, end))

    def samples(self) -> list[float]:
        self._cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 / len(self._calls) for start, end in self._events]


@dataclass
class Race:
    """Each candidate's median seconds a call, or why it could not run."""

    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def race(
    candidates: Mapping[str, Sequence[Call]], make_timer: Callable[[Sequence[Call]], Timer]
) -> Race:
    """Times candidates, each of which has one call for each copy of its inputs."""
    result, timers = Race(), {}
    for name, calls in candidates.items():
        try:
            timers[name] = make_timer(calls)
        except Exception as error:  # one candidate's refusal must not stop the others
            result.failures[name] = describe(error)

    # A chip at its power limit runs faster after a cooler kernel. Turning the order round behind
    # the first, as in ABC ACB, lets each of three candidates follow each other equally often.
    order = list(timers.values())
    deadline = time.perf_counter() + _RACE_SECONDS
    for finished in range(_ROUNDS):
        if finished >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for timer in order:
            timer.take_turn()
        order[1:] = reversed(order[1:])
    result.seconds = {name: statistics.median(timer.samples()) for name, timer in timers.items()}
    return result


def seconds_of(call: Call, make_timer: Callable[[Sequence[Call]], Timer]) -> float:
    """The median time of a call that has no rival, and that must not fail."""
    timer = make_timer([call])
    for _ in range(_ROUNDS):
        timer.take_turn()
    return statistics.median(timer.samples())


def copies_past_cache(nbytes: int, most: int) -> int:
    """How many copies of the inputs to rotate so that no call finds them in a cache."""
    return max(2, min(most, math.ceil(_CACHE_FLUSH_BYTES / nbytes)))


def in_one_rotation(candidates: Mapping[str, Sequence[Call]]) -> dict[str, list[Call]]:
    """Each call takes the next copy of the inputs, whichever candidate took the last.

    Where a turn may be one call, a candidate would otherwise find what its rival has just cached.
    """
    counter = itertools.count()

    def call_next(calls: Sequence[Call]) -> Any:
        return calls[next(counter) % len(calls)]()

    return {name: [partial(call_next, calls)] for name, calls in candidates.items()}


def wait_until_idle() -> None:
    """Waits for this process's thread pools to stop spinning, but not for long."""
    pause = 0.002
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 4:
            return


def describe(error: Exception) -> str:
    """The first line of an error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
