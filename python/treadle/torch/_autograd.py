"""Saves a call for its backward pass, and refuses the gradients that a formula does not give."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from treadle._errors import UnsupportedError
from treadle.torch import _gradients
from treadle.torch._signature import Call, tensors_in

LIBRARY = torch.library.Library("treadle", "DEF")


@dataclass(frozen=True)
class Backward:
    formula: Callable[..., _gradients.Gradients] = _gradients.none
    results: tuple[str, ...] = ()
    """The results that the formula reads, if any: it then reads all of them."""
    needs: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Inputs that are saved only if one of these arguments is a wanted input, or a name."""
    offered: str = "nothing"

    @property
    def is_offered(self) -> bool:
        return self.formula is not _gradients.none

    def register(self, name: str, arguments: tuple[str, ...], tensors: tuple[str, ...]) -> None:
        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            self._save(ctx, dict(zip(arguments, inputs, strict=True)), tensors, output)

        def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
            gradients = self._gradients(ctx, name, d_results)
            return tuple([gradients.get(argument) for argument in arguments])

        torch.library.register_autograd(
            f"treadle::{name}", backward, setup_context=save, lib=LIBRARY
        )

    def _save(self, ctx: Any, call: Call, inputs: tuple[str, ...], output: Any) -> None:
        given = [name for name in inputs if call[name] is not None]
        ctx.lists = {name: len(call[name]) for name in given if isinstance(call[name], list)}
        ctx.wanted = [n for n in given if any(x.requires_grad for x in tensors_in(call[n]))]
        ctx.layouts = {name: _layout_of(call[name]) for name in ctx.wanted}

        def is_needed(name: str) -> bool:
            reasons = self.needs.get(name)
            return reasons is None or any(
                reason in ctx.wanted or isinstance(call[reason], str) for reason in reasons
            )

        saved = {name: call[name] for name in given if is_needed(name)}
        if not self.is_offered:
            saved = {}
        elif self.results:
            saved.update(zip(self.results, output, strict=True))
        ctx.saved_names, ctx.call = tuple(saved), call | dict.fromkeys(given)
        ctx.save_for_backward(*[x for value in saved.values() for x in tensors_in(value)])
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, operation: str, d_results: tuple[Any, ...]) -> Call:
        gradients: Call = {name: [None] * count for name, count in ctx.lists.items()}
        arrived = [x for value in d_results for x in tensors_in(value)]
        if not arrived:
            return gradients

        call, saved = dict(ctx.call), iter(ctx.saved_tensors)
        for name in ctx.saved_names:
            count = ctx.lists.get(name)
            call[name] = next(saved) if count is None else [next(saved) for _ in range(count)]
        is_cast = torch._C._is_any_autocast_enabled()
        with torch.autocast(arrived[0].device.type, enabled=False) if is_cast else nullcontext():
            found = self.formula(ctx.wanted, *d_results, layouts=ctx.layouts, **call)

        for name in ctx.wanted:
            if name in found:
                gradients[name] = found[name]
            else:
                message = self.refusal(operation, name)
                gradients[name] = _refuse_later(message, arrived[0], ctx.layouts[name])
        return gradients

    def refusal(self, operation: str, name: str) -> str:
        if operation.endswith("_backward"):
            return f"{operation}: {name} requires a gradient, but double backward is not supported"
        return (
            f"{operation}: {name} requires a gradient, but the operation gives one for "
            f"{self.offered}: detach {name}, or call under torch.no_grad()"
        )


def _layout_of(value: Tensor | list[Tensor]) -> Any:
    return [*map(_layout_of, value)] if isinstance(value, list) else (value.shape, value.dtype)


def _refuse_later(message: str, d_result: Tensor, layout: Any) -> Any:
    """The error is an operator, since a compiler traces even a backward pass that never runs."""
    if isinstance(layout, list):
        return [_refuse_later(message, d_result, each) for each in layout]
    return torch.ops.treadle.missing_gradient(d_result.detach(), *layout, message)


def _refuse(d_result: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> NoReturn:
    raise UnsupportedError(message)


def _unwritten(d_result: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Tensor:
    return d_result.new_empty(shape, dtype=dtype)


LIBRARY.define(
    "missing_gradient(Tensor d_result, SymInt[] shape, ScalarType dtype, str message) -> Tensor"
)
LIBRARY.impl("missing_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("treadle::missing_gradient", _unwritten, lib=LIBRARY)
