"""Runs cases: makes their inputs, checks Treadle's answer, and races it against its peers."""

import importlib
import os
import sys
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import treadle
from treadle._quantized import map_parts
from treadle._weights import QuantizedWeight
from treadle.bench import machines
from treadle.bench.cases import Case
from treadle.bench.products import Linear
from treadle.bench.results import Device, Row
from treadle.bench.timing import (
    Call,
    copies_past_cache,
    describe,
    in_one_rotation,
    race,
    seconds_of,
)
from treadle.bench.workloads import nbytes
from treadle.reference.arrays import Array


class UnavailableError(Exception):
    """Cases need a package that is missing. That is worth a note, and is no failure."""


@dataclass(frozen=True)
class Setting:
    """The conditions of one process's cases."""

    threads: int
    device: str = "cpu"
    isa: str | None = None
    use_torch: bool = True  # where it is installed
    kernel_patterns: tuple[str, ...] = ()  # race every matching kernel that accepts a case


def blank_row(case: Case, failure: str | None = None) -> Row:
    row = Row(case.group, case.name, case.device, case.dtype, asdict(case.workload))
    return replace(row, isa=case.isa, series=case.series, failure=failure)


def _accepting(explanation: treadle.Explanation, isa: str | None) -> list[str]:
    """The kernels that can serve a call, best first."""
    names = [name for name, refusal in explanation.refusals.items() if refusal is None]
    return [name for name in names if isa is None or name.endswith(f"_{isa}")]


def _import_torch(setting: Setting) -> Any:
    if not setting.use_torch:
        return None
    if setting.isa:
        machines.hold_torch_to(setting.isa)
    # A peer compiles one kernel at a time, and starting a pool of compilers would take longer.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError:
        return None


@dataclass(frozen=True)
class Runner:
    machine: machines.Machine
    setting: Setting

    @classmethod
    def open(cls, setting: Setting) -> "Runner":
        torch = _import_torch(setting)
        if setting.device == "cuda":
            if torch is None or not torch.cuda.is_available():
                raise UnavailableError(
                    "The GPU cases need PyTorch with CUDA, which holds their arrays and supplies "
                    "their peers: `pip install torch`, and run this again."
                )
            return cls(machines.TorchGpu(torch), setting)
        if torch is None and setting.isa not in (None, *machines.instruction_sets()[-1:]):
            raise UnavailableError(f"The cases held to {setting.isa} need PyTorch.")
        machine = machines.TorchCpu(torch) if torch else machines.Machine()
        machine.set_threads(setting.threads)
        return cls(machine, setting)

    def measure_device(self) -> Device:
        machine, limits = self.machine, self.machine.measure_limits()
        if machine.device == "cpu":  # where a framework's matmul may be far from the limit
            fastest = max(limits.flops_per_second, self._own_matmul_rate())
            limits = replace(limits, flops_per_second=fastest)
        return Device(machine.device, machine.name(), machine.describe(), limits)

    def _own_matmul_rate(self) -> float:
        machine, isa = self.machine, self.setting.isa
        workload = Linear(*[machine.matmul_size] * 3)
        inputs = workload.inputs(machine, machine.matmul_dtype)
        kernel = _accepting(treadle.explain("linear", *inputs), isa)[0]
        call = partial(treadle.linear, *inputs, kernel=kernel)
        return workload.flops() / seconds_of(call, machine.timer)

    def run(self, case: Case) -> list[Row]:
        """A row for each kernel. A failure becomes a row too, unless it spoils the device."""
        if reason := self.machine.lacks(case.dtype):
            raise UnavailableError(reason)
        blank = blank_row(case)
        try:
            if case.device == "cpu":
                blank.threads = case.threads or self.setting.threads
                self.machine.set_threads(blank.threads)
            rows = self._measure(case, blank)
        except Exception as error:  # the other cases are still worth having
            rows = [replace(blank, failure=describe(error))]
        self.machine.check()
        return rows

    def call_peers(self, case: Case) -> None:
        """Makes those compile that do so at their first call."""
        inputs = case.workload.inputs(self.machine, case.dtype)
        for call in case.workload.peers(self.machine, inputs).values():
            call()

    def _copy(self, inputs: list[Array]) -> list[Array]:
        clone = self.machine.clone
        return [
            x.map(clone) if isinstance(x, QuantizedWeight) else map_parts(x, clone) for x in inputs
        ]

    def _kernels(self, case: Case, explanation: treadle.Explanation) -> list[str]:
        if patterns := self.setting.kernel_patterns:
            names = _accepting(explanation, case.isa)
            return [name for name in names if any(fnmatchcase(name, p) for p in patterns)]
        family = [name for name in explanation.refusals if fnmatchcase(name, case.kernels)]
        names = [name for name in _accepting(explanation, case.isa) if name in family]
        if not names:
            reasons = [f"{name} {why}" for name in family if (why := explanation.refusals[name])]
            which = "kernel" if case.kernels == "*" else f"kernel {case.kernels}"
            raise treadle.UnsupportedError("; ".join([f"no {which} serves it", *reasons]))
        return [explanation.kernel] if explanation.kernel in names else names[:1]

    def _measure(self, case: Case, blank: Row) -> list[Row]:
        machine, workload = self.machine, case.workload
        inputs = workload.inputs(machine, case.dtype)
        options = workload.options(machine, case.dtype)
        explain = partial(treadle.explain, workload.operation)
        explanation = workload.bind(explain, inputs, **options)()
        kernels = self._kernels(case, explanation)
        if not kernels:
            return []

        count = 1 if case.is_eager else copies_past_cache(nbytes(*inputs), machine.most_copies)
        copies = [inputs, *(self._copy(inputs) for _ in range(count - 1))]
        operation = getattr(treadle, workload.operation)
        candidates: dict[str, list[Call]] = {}
        rows, traffic = [], 0
        for kernel in kernels:
            row = replace(blank, kernel=kernel, forced=bool(self.setting.kernel_patterns))
            row.is_default = kernel == explanation.kernel
            rows.append(row)
            # Where it can, time the call that a program makes, dispatch included.
            keywords = options if row.is_default else {**options, "kernel": kernel}
            checked = self._copy(inputs) if workload.changes_inputs else inputs
            try:
                result = workload.bind(operation, checked, **keywords)()
            except treadle.Error as error:
                row.failure = describe(error)
                continue
            # JSON has no infinity.
            row.error = min(workload.error(inputs, options, result), sys.float_info.max)
            traffic = workload.traffic(inputs, result)
            row.flops, row.bytes = workload.flops(), traffic
            row.weights = workload.decoded_weights()
            candidates[kernel] = [workload.bind(operation, xs, **keywords) for xs in copies]
            del checked, result

        # NumPy's threads cannot be set, so it is no peer for a case with a count of its own.
        for copy in copies if machine.torch or not case.threads else ():
            peers = workload.peers(machine, copy) | workload.bounds(machine, copy, traffic)
            for peer, call in peers.items():
                if case.peer in (None, peer):
                    candidates.setdefault(peer, []).append(call)
        if case.device == "cpu" and count > 1:
            candidates = in_one_rotation(candidates)
        timer = machine.timer if workload.is_captured else machine.uncaptured_timer
        outcome = race(candidates, machine.eager_timer if case.is_eager else timer)
        for kernel, row in zip(kernels, rows, strict=True):
            row.seconds = outcome.seconds.pop(kernel, None)
            row.failure = outcome.failures.pop(kernel, row.failure)
            row.peers, row.peer_failures = outcome.seconds, outcome.failures
        return rows
