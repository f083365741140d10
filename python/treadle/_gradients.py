"""The backward passes of the row-wise operations. Each takes its forward call's options.

None changes its inputs. One that can have several results takes `into=` in place of `out=`: a tuple
with an array to write, or None, for each.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle._calls import call
from treadle._errors import InvalidValueError
from treadle._frameworks import Array
from treadle._operations import _pair, _parts


def _outputs(operation: str, into: object, count: int, name: str = "into") -> Sequence[Any]:
    if into is None:
        return (None,) * count
    if not isinstance(into, tuple | list) or len(into) != count:
        raise InvalidValueError(f"{operation}: {name} must be a tuple of {count} arrays or None")
    return into


def gated_backward(
    d_out: Array,
    gate: Array,
    value: Array | None = None,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    into: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(d_gate, d_value) of `gated`. Without `value`, the one gradient of activation(gate)."""
    outputs = _outputs("gated_backward", into, 1 if value is None else 2)
    d_value = None if value is None else outputs[1]
    return call(
        "gated_backward", d_out, gate, value, activation, alpha, limit, outputs[0], d_value, kernel
    )


def glu_backward(
    d_out: Array,
    x: Array,
    dim: int = -1,
    *,
    activation: str = "sigmoid",
    gate: str = "second",
    alpha: float = 1.702,
    limit: float = 7.0,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `glu`'s x."""
    return call("glu_backward", x, dim, activation, gate, alpha, limit, d_out, out, kernel)


def rms_norm_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    d_residual: Array | None = None,
    return_d_weight: bool = True,
    into: Sequence[Array | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(dx, d_weight) of `rms_norm`, or dx alone. d_weight is float32, and repeats bit for bit.

    x is what was normalised, in d_out's dtype or float32. After a call with a residual that is the
    residual as the call left it, and dx is the gradient of both terms of its sum. `d_residual`, the
    gradient from that sum's other uses, is like x and is added to dx.
    """
    outputs = _outputs("rms_norm_backward", into, 2 if return_d_weight else 1)
    dx, d_weight = outputs[0], outputs[1] if return_d_weight else None
    return call(
        "rms_norm_backward",
        d_out,
        x,
        weight,
        eps,
        weight_offset,
        d_residual,
        return_d_weight,
        dx,
        d_weight,
        kernel,
    )


def rope_backward(
    d_out: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """The gradient of `rope`'s x: d_out turned by the opposite angles. `out` may be d_out."""
    return call("rope_backward", d_out, cos, sin, positions, interleaved, out, kernel)


def merge_attention_backward(
    d_out: Array,
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    d_lse: Array | None = None,
    into: Sequence[Sequence[Array | None] | None] | None = None,
    kernel: str | None = None,
) -> Any:
    """(d_outs, d_lses) of `merge_attention`: two tuples, with an array like each part's.

    A row of a part whose lse is -inf is not read, and gets zeros. `into` is a pair of such tuples.
    """
    name = "merge_attention_backward"
    parts, sums = _parts(name, "outs", outs), _parts(name, "lses", lses)
    count = len(parts)
    d_outs, d_lses = _pair(name, "into", into, "tuples or None")
    outputs = (*_outputs(name, d_outs, count, "into[0]"), *_outputs(name, d_lses, count, "into[1]"))
    results = call("merge_attention_backward", d_out, parts, sums, d_lse, outputs, kernel)
    is_plan = isinstance(kernel, tuple)  # for `explain`
    return results if is_plan else (results[:count], results[count:])
