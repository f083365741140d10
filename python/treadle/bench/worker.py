"""A runner in a process of its own.

A GPU fault spoils every later call of its process, a crash or a hang ends it, and PyTorch fixes its
instruction set when it is imported. A fresh process is the cure for each.
"""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from treadle.bench.machines import keep_freed_memory
from treadle.bench.runner import Runner, Setting, UnavailableError
from treadle.bench.timing import describe

_Result = TypeVar("_Result")

_START_SECONDS = 300  # importing PyTorch from a cold disk


class WorkerLostError(Exception):
    """The process crashed, hung or spoiled its device. The next call starts another."""


def _serve(connection: Connection, setting: Setting) -> None:
    """Answers each (function, arguments) with its result or an error, after None for "ready"."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    keep_freed_memory()

    def answer(function: Callable[..., object], *arguments: object) -> object:
        try:
            return function(*arguments)
        except UnavailableError as error:
            return error
        except Exception as error:
            return WorkerLostError(describe(error))

    with suppress(EOFError, ConnectionError):
        runner = answer(Runner.open, setting)
        connection.send(runner if isinstance(runner, Exception) else None)
        while True:
            function, arguments = connection.recv()
            connection.send(answer(function, runner, *arguments))


class Worker:
    def __init__(self, setting: Setting, timeout: float) -> None:
        self._setting, self._timeout = setting, timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(
        self, function: Callable[..., _Result], *arguments: object, grace: float = 0
    ) -> _Result:
        """`function(runner, *arguments)` in the other process. `grace` lengthens the timeout."""
        process, connection = self._running or self._start()
        with suppress(ConnectionError):  # waiting for the answer finds the cause
            connection.send((function, arguments))
        try:
            result: _Result = _receive(process, connection, self._timeout + grace)
        except WorkerLostError:
            self.close()
            raise
        return result

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP survives a fork
        connection, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._setting), daemon=True)
        process.start()
        theirs.close()
        self._running = process, connection
        try:
            _receive(process, connection, _START_SECONDS)
        except Exception:
            self.close()
            raise
        return self._running


def _receive(process: BaseProcess, connection: Connection, timeout: float) -> Any:
    try:
        if not connection.poll(timeout):
            raise WorkerLostError(f"it did not finish in {timeout:g} s")
        answer = connection.recv()
    except (EOFError, ConnectionError):
        process.join(timeout)
        status = process.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise WorkerLostError(f"its process ended ({cause})") from None
    if isinstance(answer, Exception):
        raise answer
    return answer
