"""Processes that form a torch.distributed world on loopback, and run functions for the tests."""

import multiprocessing.connection
import os
import traceback
from datetime import timedelta

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_PATIENCE_SECONDS = 120

# All ranks fork from one process that has these. A first backward pass imports the second.
_SLOW_IMPORTS = ["torch", "torch.fx.experimental.symbolic_shapes", "hypothesis", "pytest"]


def _serve(pipe, store, backend, rank, size):
    import torch
    import torch.distributed as dist

    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, arguments, options = pipe.recv()
        try:
            pipe.send((function(*arguments, **options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class World:
    """Starts at its first use, and again after a failure, which may leave ranks out of step."""

    def __init__(self, folder, size, backend="gloo"):
        self.size, self._backend, self._folder = size, backend, folder
        self._processes, self._pipes, self._starts = [], [], 0

    def run(self, function, *arguments, **options):
        """Each rank's result of a module's function."""
        __tracebackhide__ = True
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments, options))
            results = {}
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE_SECONDS)
                assert ready, f"ranks {list(map(self._pipes.index, waiting))} hang"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, f"rank {self._pipes.index(pipe)}: {failure}"
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self._starts += 1
        store = self._folder / f"store{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, store, self._backend, rank, self.size
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
