"""Turns a call into operators. torch.compile traces all of this, so it is plain Python."""

from typing import Any

import torch
from torch import Tensor

from treadle._calls import NATIVE
from treadle._errors import InvalidValueError, UnsupportedError
from treadle._frameworks import dtype_name, random_seed
from treadle.torch._autocast import autocast, is_autocast
from treadle.torch._operators import OPERATORS, Operator, is_traced
from treadle.torch._results import Results, dtype_of
from treadle.torch._signature import Call, tensors_in


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Does what the extension module's function would, where PyTorch can see it."""
    operator = OPERATORS[name]
    signature = operator.signature
    call = signature.flatten(arguments)
    arrays = [(n, x) for n in signature.arrays if call[n] is not None for x in tensors_in(call[n])]
    if not _are_tensors(call, operator, arrays):
        return _run_uncompiled(name, arguments)

    for option in signature.reals:
        value = call[option]
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name}: {option} requires a gradient, but must be a plain number"
            )

    has_out = any(call[out] is not None for out in signature.outs)
    if not has_out:  # as with PyTorch's own out=
        _autocast(operator, call)
    if isinstance(call["kernel"], tuple):  # asks only for the plan
        with torch.no_grad():
            return _run_uncompiled(name, signature.nest(call))
    wanted = [name for name, x in arrays if x.requires_grad] if torch.is_grad_enabled() else []
    if not wanted and not is_traced():
        return operator.run(call)

    if call.get("dropout") and call["seed"] is None and call["seed_value"] is None:
        call["seed"] = random_seed(torch, call["q"])
    if not has_out and all(call[changed] is None for changed in signature.changed):
        results = _returned(operator, call, bool(wanted))
    elif wanted or operator.is_backward:
        results = _returned_and_copied(operator, call, wanted)
    else:
        results = _written(operator, call)

    values = list(results.values())
    if not values:
        return None
    return tuple(values) if len(values) > 1 and call.get("return_lse", True) else values[0]


def _are_tensors(call: Call, operator: Operator, arrays: list[tuple[str, Any]]) -> bool:
    """If not, the extension module either serves the call or says what is wrong with it."""
    has_first = len(tensors_in(call[operator.signature.inputs[0]])) > 0
    return has_first and all(isinstance(x, Tensor) for _, x in arrays)


def _run_uncompiled(name: str, arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _run_after_graph_break(name, arguments)
    return NATIVE[name](*arguments)


# `disable` itself breaks the graph, and its caller would then run as if nothing were compiled.
def _run_after_graph_break(name: str, arguments: Any) -> Any:
    return torch.compiler.disable(NATIVE[name])(*arguments)


def _autocast(operator: Operator, call: Call) -> None:
    """Pages and quantized caches are never cast. Beside plain pages, q takes their dtype."""
    names = [
        name
        for name in operator.cast
        if call[name] is not None and call.get(f"{name}_format") is None
    ]
    if call.get("page_table") is None or len(names) == 1:
        call.update({name: autocast(call[name]) for name in names})
    elif "q" in names and is_autocast(call["q"]):
        call["q"] = call["q"].to(call[names[-1]].dtype)


def _written(operator: Operator, call: Call) -> Results:
    outs = operator.signature.outs
    if any(call[name] is None for name in outs):
        new = operator.results(**call)
        call = call | {name: new[name] for name in outs if call[name] is None}
    operator.writing(*[call[name] for name in operator.all_arguments])
    return {name: call[name] for name in outs}


def _returned(operator: Operator, call: Call, needs_gradient: bool) -> Results:
    if operator.returning is None:  # it lacks what it writes, for which the library has words
        return _written(operator, call)
    if operator.name == "gated_linear" and needs_gradient and call["kernel"] is None:
        _check(operator, call)
        return {"out": _gated_projections(**call)}

    returned = operator.compute(**call)
    if "into" in call:  # one argument takes them all
        return {"into": tuple(returned)}
    names = [name for name in operator.signature.outs if _is_asked_for(name, call)]
    return dict(zip(names, returned, strict=False))


def _is_asked_for(result: str, call: Call) -> bool:
    """Attention's lse is computed in any case."""
    return result == "lse" or bool(call.get(f"return_{result}", True))


def _gated_projections(
    x: Tensor, w_gate: Tensor, w_up: Tensor, out_dtype: str | None, **call: Any
) -> Tensor:
    """Unfused, since the backward pass needs both projections."""
    dtype = dtype_of(out_dtype, x, w_gate)
    wide = None if dtype == x.dtype == w_gate.dtype else "float32"
    linear = call | {"x": x, "bias": None, "out_dtype": wide}
    (gate,), (value,) = [OPERATORS["linear"].compute(weight=w, **linear) for w in (w_gate, w_up)]
    return OPERATORS["gated"].compute(gate=gate, value=value, **call)[0].to(dtype)


def _returned_and_copied(operator: Operator, call: Call, wanted: list[str]) -> Results:
    """Autograd follows a write to the caller's array as a copy of a new result."""
    signature = operator.signature
    if not operator.backward.is_offered and not operator.is_backward:
        raise UnsupportedError(operator.backward.refusal(operator.name, wanted[0]))
    _check(operator, call)

    targets = [x for name in signature.outs + signature.changed for x in tensors_in(call[name])]
    inputs = call | {name: _apart_from(targets, call[name]) for name in signature.inputs}
    residual, beta = call.get("residual"), call.get("beta")
    if "out_dtype" in call and call["out_dtype"] is None and call["out"] is not None:
        inputs["out_dtype"] = dtype_name(call["out"].dtype)
    if residual is not None:
        _require_like(operator, "residual", residual, call["x"], residual.dtype)
        inputs["x"] = (residual + call["x"]).to(residual.dtype)
    if beta:
        inputs["beta"] = 0.0

    results = _returned(operator, inputs, bool(wanted))
    if residual is not None:
        results["out"] = results["out"].to(call["x"].dtype)
        residual.copy_(inputs["x"])
    if beta:
        results["out"] = results["out"].add(call["out"], alpha=beta)
    return {name: _copied(operator, name, call[name], x) for name, x in results.items()}


def _copied(operator: Operator, name: str, target: Any, result: Any) -> Any:
    if target is None:
        return result
    if isinstance(result, tuple):
        return tuple([_copied(operator, name, *pair) for pair in zip(target, result, strict=True)])
    _require_like(operator, name, target, result, result.dtype)
    return target.copy_(result)


def _check(operator: Operator, call: Call) -> None:
    """Raises what the whole call would, before it is taken apart. Traced tensors have no memory."""
    if not is_traced():
        with torch.no_grad():
            operator.run(call | {"kernel": (call["kernel"],)})


def _require_like(
    operator: Operator, name: str, given: Tensor, like: Tensor, dtype: torch.dtype
) -> None:
    """PyTorch would broadcast and convert."""
    if given.shape != like.shape or given.dtype != dtype:
        raise InvalidValueError(
            f"{operator.name}: {name} is {dtype_name(given.dtype)} {list(given.shape)}, "
            f"but must be {dtype_name(dtype)} {list(like.shape)}"
        )


def _apart_from(targets: list[Tensor], value: Any) -> Any:
    """A copy, if writing the targets would spoil this input for the backward pass."""
    if isinstance(value, (tuple, list)):
        return [_apart_from(targets, x) for x in value]
    if value is not None and any(_base_of(value) is _base_of(target) for target in targets):
        return value.clone()
    return value


def _base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
