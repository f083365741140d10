"""The gradients of all operations but the products.

Each function takes the names of the inputs whose gradients are `wanted`, the gradient of each
result, and the saved call. It returns gradients by name, in any float dtype. They call Treadle's
public functions, which a compiler traces and an eager backward pass runs directly.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.torch._signature import Call, seed_of

Gradients = dict[str, Any]
Names = Collection[str]

_ATTENTION_OPTIONS = (
    *("scale", "causal", "align", "softcap", "alibi_slopes", "sinks", "bias", "mask", "block_mask"),
    *("cu_seqlens_q", "cu_seqlens_k", "q_lengths", "kv_lengths", "kv_starts"),
    *("dropout", "q_offset", "k_offset"),
)


def pick(call: Call, *names: str) -> Call:
    return {name: call[name] for name in names}


def column_sums(x: Tensor) -> Tensor:
    """Over all axes but the last, in float32."""
    return x[None].sum(tuple(range(x.ndim)), dtype=torch.float32)


def attention(
    wanted: Names, d_out: Tensor | None, d_lse: Tensor | None, out: Tensor, **call: Any
) -> Gradients:
    if call["page_table"] is not None or call["k_format"] or call["v_format"]:
        return {}
    if d_out is None:
        d_out = torch.zeros_like(out)
    elif d_out.stride(-1) != 1:  # as after a sum; the fastest kernels need dense rows
        d_out = d_out.contiguous()
    gradients = treadle.attention_backward(
        *(d_out, call["q"], call["k"], call["v"], out, call["lse"]),
        d_lse=d_lse,
        window=(call["window_left"], call["window_right"]),
        block_size=(call["block_queries"], call["block_keys"]),
        seed=seed_of(call["seed"], call["seed_value"]),
        deterministic=call["deterministic"] or torch.are_deterministic_algorithms_enabled(),
        return_d_bias="bias" in wanted,
        return_d_sinks="sinks" in wanted,
        **pick(call, *_ATTENTION_OPTIONS),
    )
    names = ["q", "k", "v", *(name for name in ("bias", "sinks") if name in wanted)]
    return dict(zip(names, gradients, strict=True))


def merge_attention(
    wanted: Names,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    **_: Any,
) -> Gradients:
    d_out = torch.zeros_like(outs[0]) if d_out is None else d_out
    d_outs, d_lses = treadle.merge_attention_backward(d_out, outs, lses, d_lse=d_lse)
    return {"outs": d_outs, "lses": d_lses}


def hadamard(
    wanted: Names, d_out: Tensor, x: Tensor, pre: Tensor | None, post: Tensor | None, **call: Any
) -> Gradients:
    forward = pick(call, "block", "scale", "base", "transpose")
    backward: Call = forward | {"transpose": not call["transpose"]}
    gradients = {}
    if "x" in wanted:
        gradients["x"] = treadle.hadamard(d_out, pre=post, post=pre, **backward)
    # In float32, since without its vector a transform may be beyond float16's range.
    if "pre" in wanted:
        gradients["pre"] = column_sums(x * treadle.hadamard(d_out.float(), pre=post, **backward))
    if "post" in wanted:
        gradients["post"] = column_sums(d_out * treadle.hadamard(x.float(), pre=pre, **forward))
    return gradients


def hadamard_pair(
    wanted: Names, d_out1: Tensor | None, d_out2: Tensor | None, **call: Any
) -> Gradients:
    gradients: Gradients = {}
    for side, d_out in ("1", d_out1), ("2", d_out2):
        own = {name: call[name + side] for name in ("x", "pre", "post")}
        names = [name for name in own if name + side in wanted]
        found = {} if d_out is None else hadamard(names, d_out, **own, **call)
        gradients |= {name + side: found.get(name) for name in names}
    return gradients


def glu(wanted: Names, d_out: Tensor, x: Tensor, **call: Any) -> Gradients:
    options = pick(call, "dim", "activation", "gate", "alpha", "limit")
    return {"x": treadle.glu_backward(d_out, x, **options)}


def gated(wanted: Names, d_out: Tensor, gate: Tensor, value: Tensor, **call: Any) -> Gradients:
    options = pick(call, "activation", "alpha", "limit")
    d_gate, d_value = treadle.gated_backward(d_out, gate, value, **options)
    return {"gate": d_gate, "value": d_value}


def rms_norm(wanted: Names, d_out: Tensor, x: Tensor, weight: Tensor, **call: Any) -> Gradients:
    options = pick(call, "eps", "weight_offset")
    if "weight" not in wanted:
        return {"x": treadle.rms_norm_backward(d_out, x, weight, return_d_weight=False, **options)}
    dx, d_weight = treadle.rms_norm_backward(d_out, x, weight, **options)
    return {"x": dx, "weight": d_weight}


def rope(wanted: Names, d_out: Tensor, cos: Tensor, sin: Tensor, **call: Any) -> Gradients:
    return {"x": treadle.rope_backward(d_out, cos, sin, **pick(call, "positions", "interleaved"))}


def none(wanted: Names, *d_results: Tensor | None, **_: Any) -> Gradients:
    return {}
