"""Matrix products with their epilogues and gates, as their definitions read."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from treadle._weights import QuantizedWeight

from .accuracy import Expected, Rounding, expect
from .arrays import Array, dtype_name, float64, moved, rounded
from .formulas import activated, gating
from .weights import projection

# The most that a term changes, relatively, when both its factors are cut to TF32.
_TF32_ERROR = 2.0**-9


def _repeated_in_runs(x: Array, batch: list[int]) -> Array:
    """Stretches the batch axes of `x` to `batch`: two matrices become 0, 0, 0, 1, 1, 1."""
    for axis, size in enumerate(batch):
        if x.shape[axis] not in (1, size):
            runs = np.arange(size) * x.shape[axis] // max(size, 1)
            x = x[(slice(None),) * axis + (moved(runs, x),)]
    return x


def _product(a: Array, b: Array) -> Array:
    rank = max(a.ndim, b.ndim)
    a, b = (x[(None,) * (rank - x.ndim)] for x in (a, b))
    sizes = zip(a.shape[:-2], b.shape[:-2], strict=True)
    batch = [max(pair) if min(pair) else 0 for pair in sizes]
    return _repeated_in_runs(a, batch) @ _repeated_in_runs(b, batch)


def _expect_of_products(
    a: Array, bs: list[Array], finish: Callable[..., Array], out_dtype: object, precision: str
) -> Expected:
    """The rule for `finish(step, *products)`, with a product of `a` and each of `bs`."""
    dtypes = {dtype_name(a.dtype), dtype_name(bs[0].dtype)}
    is_mixed = len(dtypes) > 1
    dtype = dtype_name(out_dtype or ("float32" if is_mixed else a.dtype))
    with np.errstate(all="ignore"):
        left, *rights = (float64(x) for x in (a, *bs))
        if precision == "narrow" and is_mixed:
            (narrower,) = dtypes - {"float32"}
            left, *rights = (rounded(x, narrower) for x in (left, *rights))
        products = [_product(left, right) for right in rights]
        expected = expect(lambda step: finish(step, *products), dtype)
        if precision != "tf32" or "float32" not in dtypes:
            return expected

        # What the terms' errors share adds up as the product does, and the rest as a random walk.
        errors = [
            _TF32_ERROR * (abs(product) + 2 * _product(left**2, right**2) ** 0.5)
            for product, right in zip(products, rights, strict=True)
        ]
        ends = [(p - error, p + error) for p, error in zip(products, errors, strict=True)]
        return expected.allowing(
            [finish(lambda x: x, *corner) for corner in itertools.product(*ends)]
        )


def matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Array = None,
    activation: str | None = None,
    out_dtype: object = None,
    precision: str = "exact",
    out: Array = None,
) -> Expected:
    """activation(alpha * a @ b + bias) + beta * out, where `out` holds its values before the call.

    The smaller side of each batch axis repeats in runs.
    """

    def finish(step: Rounding, product: Array) -> Array:
        y = step(alpha * step(product))
        if bias is not None:
            y = step(y + float64(bias, a))
        if activation is not None:
            y = step(activated(y, activation))
        return y if beta == 0 else step(y + step(beta * float64(out, a)))

    return _expect_of_products(a, [b], finish, out_dtype if out is None else out.dtype, precision)


def _by_rows(x: Array, of_rows: Callable[[Array], Expected]) -> Expected:
    """Treats all the leading axes of `x` as the rows of one matrix."""
    flat = of_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
    exact = flat.exact.reshape((*x.shape[:-1], flat.exact.shape[-1]))
    return Expected(exact, flat.allowed.reshape(x.shape[:-1]), flat.dtype)


def _expect_of_quantized(
    x: Array, weights: list[QuantizedWeight], finish: Callable[..., Array], out_dtype: object
) -> Expected:
    """The rule of x's dtype, to which a kernel may round weights and rotated activations."""

    def of_rows(rows: Array) -> Expected:
        with np.errstate(all="ignore"):
            formulas = [projection(float64(rows), weight) for weight in weights]
        expected = expect(
            lambda step: finish(step, *[formula(step) for formula in formulas]), dtype_name(x.dtype)
        )
        return expected.stored_as(dtype_name(out_dtype or x.dtype))

    return _by_rows(x, of_rows)


def linear(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    out_dtype: object = None,
    precision: str = "exact",
) -> Expected:
    """x @ weight.T + bias."""

    def add_bias(step: Rounding, product: Array) -> Array:
        return product if bias is None else step(product + float64(bias, x))

    if isinstance(weight, QuantizedWeight):
        return _expect_of_quantized(x, [weight], add_bias, out_dtype)
    return _by_rows(
        x, lambda rows: matmul(rows, weight.T, bias=bias, out_dtype=out_dtype, precision=precision)
    )


def gated_linear(
    x: Array,
    w_gate: Array,
    w_up: Array,
    *,
    activation: str = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    out_dtype: object = None,
    precision: str = "exact",
) -> Expected:
    """activation(x @ w_gate.T) * (x @ w_up.T)."""

    def finish(step: Rounding, gate: Array, value: Array) -> Array:
        return gating(step, step(gate), step(value), activation, alpha, limit)

    if isinstance(w_gate, QuantizedWeight):
        return _expect_of_quantized(x, [w_gate, w_up], finish, out_dtype)
    return _by_rows(
        x, lambda rows: _expect_of_products(rows, [w_gate.T, w_up.T], finish, out_dtype, precision)
    )
