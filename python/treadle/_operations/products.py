"""Matrix products, on dense and quantized weights."""

from treadle._calls import call
from treadle._frameworks import Array, dtype_name
from treadle._weights import QuantizedWeight, parts_of_pair


def matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Array | None = None,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """activation(alpha * a @ b + bias) + beta * out, for a [..., M, K], b [..., K, N] and bias [N].

    On each batch axis one size must divide the other, and the smaller side repeats in runs: sizes
    2 and 6 use matrices 0, 0, 0, 1, 1, 1. `activation` is one of `gated`'s, except "swiglu_oai".
    A `beta` other than 0 needs `out=`.

    Sums are float32. A float32 operand beside a 16-bit one gives float32, and is used as it is
    unless `precision` lets it be rounded: to "tf32", or with "narrow" to its partner's dtype.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    return call("matmul", a, b, alpha, beta, bias, activation, dtype, precision, out, kernel)


def linear(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """x @ weight.T + bias, for x [..., K], weight [N, K] and bias [N]. The rest is `matmul`'s.

    The weight may be a `GgufWeight` or an `Exl3Weight`. The result then has x's dtype, or float32.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if isinstance(weight, QuantizedWeight):
        return call("quantized_linear", x, *weight._parts, bias, dtype, precision, out, kernel)
    return call("linear", x, weight, bias, dtype, precision, out, kernel)


def gated_linear(
    x: Array,
    w_gate: Array | QuantizedWeight,
    w_up: Array | QuantizedWeight,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`gated` of x @ w_gate.T and x @ w_up.T, for x [..., K] and weights [N, K].

    The weights may be halves of one array, or its even and odd rows, or be two quantized weights
    of one format. `out_dtype` and `precision` are `matmul`'s.
    """
    dtype = None if out_dtype is None else dtype_name(out_dtype)
    if isinstance(w_gate, QuantizedWeight) or isinstance(w_up, QuantizedWeight):
        options = activation, alpha, limit, dtype, precision, out, kernel
        return call("quantized_gated_linear", x, *parts_of_pair(w_gate, w_up), *options)
    return call(
        "gated_linear", x, w_gate, w_up, activation, alpha, limit, dtype, precision, out, kernel
    )
