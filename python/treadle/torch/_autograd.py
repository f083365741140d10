"""Saves a call for its backward pass, and refuses the gradients that a formula does not give."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from treadle._errors import UnsupportedError
from treadle.torch import _gradients
from treadle.torch._signature import Call, tensors_in

LIBRARY = torch.library.Library("treadle", "DEF")

Run = Callable[[Call], Sequence[Tensor]]


@dataclass(frozen=True)
class Backward:
    formula: Callable[..., _gradients.Gradients] = _gradients.none
    results: tuple[str, ...] = ()
    """The names under which the formula reads the results."""
    needs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Inputs that are saved only if one of these is a wanted input, or an option set to a name."""
    offered: str = "nothing"
    """What has a gradient, in the words of the error for what has none."""

    @property
    def is_offered(self) -> bool:
        return self.formula is not _gradients.none

    def saves(self, name: str, wanted: Collection[str], call: Call) -> bool:
        reasons = self.needs.get(name)
        if reasons is None:
            return self.is_offered
        return any(reason in wanted or isinstance(call[reason], str) for reason in reasons)

    def refusal(self, operation: str, name: str) -> str:
        if operation.endswith("_backward"):
            return f"{operation}: {name} requires a gradient, but double backward is not supported"
        return (
            f"{operation}: {name} requires a gradient, but the operation gives one for "
            f"{self.offered}: detach {name}, or call under torch.no_grad()"
        )


class Recorded(torch.autograd.Function):  # type: ignore[misc]
    """A node of autograd's graph. `register_autograd`'s takes 0.3 ms for attention's arguments."""

    operation: ClassVar[str]
    rule: ClassVar[Backward]

    @classmethod
    def record(cls, run: Run, call: Call, inputs: Sequence[str]) -> Sequence[Tensor]:
        given = {name: tensors_in(call[name]) for name in inputs if call[name] is not None}
        tensors = [x for value in given.values() for x in value]
        return cls.apply((cls, run, call, given), *tensors)  # type: ignore[no-any-return]

    @staticmethod
    def forward(ctx: Any, request: tuple[Any, Run, Call, Call], *tensors: Tensor) -> Any:
        node, run, call, given = request
        results, rule = run(call), node.rule
        names = [name for name, value in given.items() for _ in value]
        layouts = [(x.shape, x.dtype) if x.requires_grad else None for x in tensors]
        ctx.node, ctx.inputs = node, list(zip(names, layouts, strict=True))
        ctx.wanted = {name: layout for name, layout in ctx.inputs if layout}
        ctx.call = call | {name: None if isinstance(call[name], Tensor) else () for name in given}

        is_saved = [rule.saves(name, ctx.wanted, call) for name in names]
        ctx.saved_names = [*compress(names, is_saved), *rule.results]
        ctx.save_for_backward(*compress(tensors, is_saved), *results[: len(rule.results)])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        arrived = next((x for x in d_results if x is not None), None)
        if arrived is None:
            return (None,) * (1 + len(ctx.inputs))
        call, rule = dict(ctx.call), ctx.node.rule
        for name, x in zip(ctx.saved_names, ctx.saved_tensors, strict=True):
            call[name] = x if call.get(name) is None else (*call[name], x)
        is_cast = torch._C._is_any_autocast_enabled()
        with torch.autocast(arrived.device.type, enabled=False) if is_cast else nullcontext():
            found = rule.formula(ctx.wanted, *d_results, layouts=ctx.wanted, **call)

        queues = {name: iter(tensors_in(value)) for name, value in found.items()}
        gradients: list[Tensor | None] = [None]
        for name, layout in ctx.inputs:
            if name in queues:
                gradients.append(next(queues[name], None))
            elif layout is None:
                gradients.append(None)
            else:  # The error is an operator, since a compiler traces even a pass that never runs.
                message = rule.refusal(ctx.node.operation, name)
                refuse = torch.ops.treadle.missing_gradient
                gradients.append(refuse(arrived.detach(), *layout, message))
        return tuple(gradients)


def _refuse(d_result: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> NoReturn:
    raise UnsupportedError(message)


def _unwritten(d_result: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Tensor:
    return d_result.new_empty(shape, dtype=dtype)


LIBRARY.define(
    "missing_gradient(Tensor d_result, SymInt[] shape, ScalarType dtype, str message) -> Tensor"
)
LIBRARY.impl("missing_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("treadle::missing_gradient", _unwritten, lib=LIBRARY)
