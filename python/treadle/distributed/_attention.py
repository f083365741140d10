"""The public call: its checks, and its place in autograd."""

import operator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

import treadle
from treadle._errors import DTypeError, InvalidValueError, UnsupportedError, refuse_options
from treadle._frameworks import Array
from treadle.distributed import _heads, _ring
from treadle.distributed._call import Call
from treadle.distributed._layouts import Layout
from treadle.distributed._ranks import Ranks, describe, require_tensor
from treadle.torch._autocast import autocast

_NAME = "distributed.attention"
_METHODS = {"ring": _ring, "heads": _heads}


def attention(
    q: Array,
    k: Array,
    v: Array,
    group: Any = None,
    *,
    method: str = "ring",
    layout: str = "contiguous",
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    check: bool = True,
    **unsupported: object,
) -> Array:
    """This rank's shard of `treadle.attention` over the whole sequence, from its shards of q, k, v.

    Every rank of `group` (by default, all) makes the same call, on tensors [B, S / P, heads, D],
    and later runs its backward pass. `layout` says which tokens each holds, as in `shard`.

    With `method="ring"` the keys and values visit every rank; "zigzag" then balances causal work.
    With "heads" each rank attends to the whole sequence for H / P heads.

    The other options are `treadle.attention`'s, and count positions in the whole sequence. The
    gradient of `sinks` is this rank's term, to be summed like that of any weight that ranks share.

    The ranks first compare their calls, so that a mistake on one raises on all. `check=False`, on
    every rank, spares that wait.
    """
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "dropout": dropout,
        "seed": seed,
        "deterministic": deterministic,
        "return_lse": return_lse,
    }
    run = torch.compiler.disable(_run) if torch.compiler.is_dynamo_compiling() else _run
    return run([q, k, v], sinks, group, method, layout, check, options, unsupported)


def _run(
    qkv: list[Array],
    sinks: Array | None,
    group: Any,
    method: str,
    layout: str,
    check: bool,
    options: dict[str, Any],
    unsupported: dict[str, object],
) -> Array:
    ranks = Ranks.of(_NAME, group)
    agreement: AbstractContextManager[dict[str, Any]]
    agreement = ranks.agreement(_NAME) if check else nullcontext({})
    with agreement as facts:
        refuse_options(_NAME, **dict.fromkeys(unsupported, True))
        for name, x in zip("qkv", qkv, strict=True):
            require_tensor(_NAME, name, x)
        q, k, v = map(autocast, qkv)
        call = _checked(ranks, Layout.of(_NAME, layout, ranks), q, k, v, sinks, options)
        _check_method(method, call, q)
        facts.update(_facts(call, q, k, v, sinks), method=method)

    if call.dropout and call.seed is None:
        # Every rank draws, so that generators that were in step stay so.
        drawn = torch.randint(2**63 - 1, (1,), device=q.device).item()
        call = replace(call, seed=ranks.first_ranks(drawn))
    call = replace(call, alibi_slopes=_for_each_head(call.alibi_slopes, q))
    with torch.autocast(q.device.type, enabled=False):
        out, lse = _Attention.apply(_METHODS[method], call, q, k, v, _for_each_head(sinks, q))
    return (out, lse) if call.return_lse else out


def _for_each_head(x: Array | None, q: Array) -> Array | None:
    return None if x is None else x.expand(*x.shape[:-1], q.shape[2])


def _needs_gradient(x: Array | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _checked(
    ranks: Ranks,
    layout: Layout,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    options: dict[str, Any],
) -> Call:
    """Raises whatever a kernel call would raise later, when other ranks are waiting for this."""
    slopes, seed, window = (options[name] for name in ("alibi_slopes", "seed", "window"))
    for name, x in (("alibi_slopes", slopes), ("sinks", sinks)):
        if x is not None:
            require_tensor(_NAME, name, x)
    for name, value in options.items():
        if isinstance(value, torch.Tensor) and _needs_gradient(value):
            raise UnsupportedError(f"{_NAME}: {name} requires a gradient, which is not offered")
    if seed is not None and not isinstance(seed, int):
        raise DTypeError(f"{_NAME}: seed is a {type(seed).__name__}, but must be an int or None")
    trial: dict[str, Any] = {**options, "sinks": sinks, "seed": seed or 0}  # None would draw one
    with torch.no_grad():
        treadle.explain("attention", q, k, v, **trial)

    layout.require_whole_spans(_NAME, "q", q.shape[1])
    layout.require_whole_spans(_NAME, "k", k.shape[1])
    if window is not None:
        window = tuple(side if side is None else operator.index(side) for side in window)
    if q.shape[1] != k.shape[1] and (options["causal"] or window or slopes is not None):
        raise UnsupportedError(
            f"{_NAME}: q has {q.shape[1]} tokens and k has {k.shape[1]}, but causal, window and "
            "alibi_slopes need as many of each"
        )
    return Call(ranks, layout, k.shape[2], **options | {"window": window})


def _check_method(method: str, call: Call, q: Array) -> None:
    if not isinstance(method, str) or method not in _METHODS:
        raise InvalidValueError(f"{_NAME}: method is {method!r}, but must be 'ring' or 'heads'")
    if method == "heads" and q.shape[2] % call.ranks.size:
        raise InvalidValueError(
            f"{_NAME}: q has {q.shape[2]} heads, but method 'heads' needs a multiple of the "
            f"{call.ranks.size} ranks"
        )


def _facts(call: Call, q: Array, k: Array, v: Array, sinks: Array | None) -> dict[str, Any]:
    """All that decides the results, or which transfers a rank takes part in."""
    tensors = {"q": q, "k": k, "v": v, "sinks": sinks, "alibi_slopes": call.alibi_slopes}
    return {
        **call.options,
        **{name: describe(x) for name, x in tensors.items()},
        "layout": call.layout.name,
        "return_lse": call.return_lse,
        "whether a gradient is required": any(map(_needs_gradient, tensors.values())),
    }


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, method: Any, call: Call, q: Array, k: Array, v: Array, sinks: Array | None
    ) -> tuple[Array, Array | None]:
        out, lse, saved = method.forward(call, q, k, v, sinks)
        context.method, context.call = method, call
        context.save_for_backward(sinks, *saved)
        return out, lse if call.return_lse else None

    @staticmethod
    def backward(context: Any, d_out: Array, d_lse: Array | None) -> tuple[Array | None, ...]:
        """A result that a rank did not use has zeros here, so every rank sends the same."""
        if torch.is_grad_enabled():
            raise UnsupportedError(f"{_NAME}: create_graph is not supported")
        # The fast kernels need dense rows, which the gradient of a sum lacks.
        d_out = d_out.contiguous()
        call = context.call
        if torch.are_deterministic_algorithms_enabled():
            call = replace(call, deterministic=True)
        gradients = context.method.backward(call, d_out, d_lse, *context.saved_tensors)
        return None, None, *gradients
