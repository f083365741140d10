"""Asking about devices and kernels, and for what GPU kernels flagged."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from treadle import _native
from treadle._errors import InvalidValueError
from treadle._frameworks import CPU, CUDA, current_streams
from treadle._operations import attention, hadamard, products, rowwise
from treadle._weights import QuantizedWeight

Operation = str | Callable[..., Any]

OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        attention.attention,
        attention.attention_backward,
        attention.attention_probs,
        attention.merge_attention,
        rowwise.rope,
        rowwise.cache_append,
        products.matmul,
        products.linear,
        products.gated_linear,
        hadamard.hadamard,
        hadamard.hadamard_pair,
        hadamard.hadamard_quantize,
        rowwise.glu,
        rowwise.gated,
        rowwise.rms_norm,
        attention.merge_attention_backward,
        rowwise.rope_backward,
        rowwise.glu_backward,
        rowwise.gated_backward,
        rowwise.rms_norm_backward,
    )
}
# Quantized weights have kernels of their own.
OPERATIONS |= {
    "quantized_linear": products.linear,
    "quantized_gated_linear": products.gated_linear,
    "dequantize": QuantizedWeight.dequantize,
}


@dataclass(frozen=True)
class Device:
    """A device that this build can use. `str` gives "cpu" or, say, "cuda:0"."""

    type: str
    index: int
    name: str
    features: tuple[str, ...]
    processor_count: int
    """CPU threads, or GPU multiprocessors."""

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.index}"


@dataclass(frozen=True)
class Explanation:
    """How a call would run. `str` gives a line for each kernel."""

    operation: str
    kernel: str | None
    """None if no kernel serves the call, or if the one asked for does not."""
    workspace_bytes: int
    refusals: dict[str, str | None]
    """For every kernel, best first: why it cannot serve the call, or None if it can."""

    def __str__(self) -> str:
        width = max(map(len, self.refusals), default=0)
        lines = [f"{self.operation}: {self.kernel or 'no kernel serves this call'}"]
        for name, refusal in self.refusals.items():
            verdict = "chosen" if name == self.kernel else refusal or "could serve it too"
            lines.append(f"  {name:{width}}  {verdict}")
        return "\n".join(lines)


def devices() -> list[Device]:
    """The CPU, then each GPU."""
    found = []
    for kind, index in [(CPU, 0), *((CUDA, gpu) for gpu in range(_native.gpu_count()))]:
        name, features, processors = _native.device_info((kind, index))
        label = "cpu" if kind == CPU else "cuda"
        found.append(Device(label, index, name, tuple(features.split()), processors))
    return found


def kernels(operation: Operation, device: object = None) -> list[str]:
    """An operation's kernels, best first: all of this build, or those that `device` can run.

    `device` is "cpu", "cuda", "cuda:1", a `Device` or a torch.device.
    """
    name = _name_of("kernels", operation)
    where = None if device is None else _parse_device(device)
    indices = count()
    return list(iter(lambda: _native.kernel_name(where, name, next(indices)), None))


def explain(
    operation: Operation, *args: Any, kernel: str | None = None, **options: Any
) -> Explanation:
    """The kernel that a call would run, and why each other would not. Nothing is run."""
    name = _name_of("explain", operation)
    # A name inside a tuple asks the extension module for the plan.
    chosen, workspace_bytes, verdicts = OPERATIONS[name](*args, kernel=(kernel,), **options)
    return Explanation(name, chosen, workspace_bytes, dict(verdicts))


def check() -> None:
    """Waits for the current streams, then raises if a GPU kernel has met a bad index."""
    for gpu in _native.used_gpus():
        for stream in current_streams(gpu):
            _native.check((CUDA, gpu), stream)


def _name_of(caller: str, operation: Operation) -> str:
    for name, function in OPERATIONS.items():
        if operation in (name, function):
            return name
    raise InvalidValueError(
        f"{caller}: operation is {operation!r}, but must be one of {', '.join(OPERATIONS)}"
    )


def _parse_device(device: object) -> tuple[int, int]:
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,9}))?", str(device))
    if match is None:
        raise InvalidValueError(
            f"kernels: device is {device!r}, but must be 'cpu', 'cuda' or 'cuda:N'"
        )
    return (CPU, 0) if match[1] == "cpu" else (CUDA, int(match[2] or 0))
