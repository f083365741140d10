"""The table of operators, and their registration.

An operation has up to two: `treadle::NAME` returns new results, and `treadle::NAME_into` writes
the caller's. Only the first has a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._calls import NATIVE
from treadle.torch import _gradients, _product_gradients, _results
from treadle.torch._autograd import LIBRARY, Backward, Recorded
from treadle.torch._signature import Call, Field, Signature, tensors_in

_NO_BACKWARD = Backward()


def is_traced() -> bool:
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack())


class Operator:
    """`signature` is the extension module's, less `kernel`. Autocast lowers those in `cast`."""

    def __init__(
        self,
        name: str,
        signature: str,
        results: Callable[..., _results.Results],
        backward: Backward = _NO_BACKWARD,
        cast: tuple[str, ...] = (),
    ) -> None:
        self.name, self.results, self.backward, self.cast = name, results, backward, cast
        self.signature = Signature(f"{signature}, str? kernel")
        # A backward pass has as many results as were asked for, and no writing form.
        self.is_backward = name.endswith("_backward")
        title = "Treadle" + name.title().replace("_", "")
        self._node: type[Recorded] = type(title, (Recorded,), {"operation": name, "rule": backward})
        self.returning: Any = None
        self.writing: Any = None
        fields = self.signature.fields
        unwritten = [field for field in fields if field[0] not in ("Out", "Tensor!")]
        self.arguments = tuple(name for _, name in unwritten)
        self.all_arguments = tuple(name for _, name in fields)
        if self.signature.outs:
            self._register_returning(unwritten)
        if not self.is_backward:
            self._register_writing(fields)

    def run(self, call: Call) -> Any:
        """Goes around the dispatcher."""
        return NATIVE[self.name](*self.signature.nest(call))

    def compute(self, **call: Any) -> Sequence[Tensor]:
        """New results, which autograd knows of. Only a tracer needs the dispatcher for that."""
        if is_traced():
            return tensors_in(self.returning(*[call[name] for name in self.arguments]))
        own = {name: call[name] for name in self.arguments}
        return self._node.record(self._new_results, own, self.signature.inputs)

    def _new_results(self, call: Call) -> Sequence[Tensor]:
        return tensors_in(self.run(call))

    def _register_returning(self, fields: Sequence[Field]) -> None:
        count = len(self.signature.outs)

        def named(values: Sequence[Any]) -> Call:
            return dict(zip(self.arguments, values, strict=True))

        def as_returned(results: Sequence[Tensor]) -> Any:
            if self.is_backward:
                return list(results)
            return results[0] if count == 1 else tuple(results)

        def kernel(*values: Any) -> Any:
            return as_returned(self._new_results(named(values)))

        def fake(*values: Any) -> Any:
            results = self.results(**named(values)).values()
            return as_returned([x for result in results for x in tensors_in(result)])

        def autograd(keys: Any, *values: Any) -> Any:
            def run(_: object = None) -> Sequence[Tensor]:
                with torch._C._AutoDispatchBelowAutograd():
                    below = keys & torch._C._after_autograd_keyset
                    return tensors_in(self.returning.redispatch(below, *values))

            if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
                return as_returned(self._node.record(run, named(values), self.signature.inputs))
            return as_returned(run())

        returns = "Tensor[]" if self.is_backward else f"({', '.join(['Tensor'] * count)})"
        self.returning = _register(self.name, fields, returns, kernel, fake)
        LIBRARY.impl(self.name, autograd, "Autograd", with_keyset=True)

    def _register_writing(self, fields: Sequence[Field]) -> None:
        def kernel(*values: Any) -> None:
            self.run(dict(zip(self.all_arguments, values, strict=True)))

        name = f"{self.name}_into" if self.signature.outs else self.name
        self.writing = _register(name, fields, "()", kernel, lambda *_: None)


def _register(
    name: str,
    fields: Sequence[Field],
    returns: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    arguments = [
        f"Tensor(a{at}!)? {field}" if kind in ("Out", "Tensor!") else f"{kind} {field}"
        for at, (kind, field) in enumerate(fields)
    ]
    LIBRARY.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=torch.Tag.pt2_compliant_tag)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"treadle::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.treadle, name).default


def _weight(name: str) -> str:
    """A quantized weight, whose parts `treadle._weights` lists."""
    return (
        f"Tensor {name}, Tensor? {name}_suh, Tensor? {name}_svh, int {name}_type, "
        f"int {name}_multiplier, SymInt {name}_outputs, SymInt {name}_inputs"
    )


_SCORING = (
    "float? scale, bool causal, str align, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Options options, str? out_dtype"
)
_PRODUCT = "str? out_dtype, str precision, Out out"
_GATING = "str activation, float alpha, float limit"
_HALVES = "int dim, str activation, str gate, float alpha, float limit"
_TURNING = "Tensor? positions, bool interleaved"

_TABLE = (
    Operator(
        "attention",
        f"Tensor q, Cache k, Cache v, {_SCORING}, Always return_lse, Out out, Out lse",
        _results.attention,
        Backward(
            _gradients.attention,
            results=("out", "lse"),
            offered="q, k, v, bias and sinks only, and none with a paged or quantized cache",
        ),
        cast=("q", "k", "v"),
    ),
    Operator(
        "attention_backward",
        f"Tensor q, Cache k, Cache v, {_SCORING}, Tensor d_out, Tensor out, Tensor lse, "
        "Tensor? d_lse, Out dq, Out dk, Out dv, bool return_d_bias, Out d_bias, "
        "bool return_d_sinks, Out d_sinks",
        _results.attention_backward,
    ),
    Operator(
        "attention_probs",
        f"Tensor q, Cache k, {_SCORING}, Out out",
        _results.attention_probs,
        cast=("q", "k"),
    ),
    Operator(
        "merge_attention",
        "Tensor[] outs, Tensor[] lses, str? out_dtype, Out out, Out lse",
        _results.merge_attention,
        Backward(_gradients.merge_attention),
    ),
    Operator(
        "rope",
        f"Tensor x, Tensor cos, Tensor sin, {_TURNING}, Out out",
        _results.like_x,
        Backward(_gradients.rope, needs={"x": ()}, offered="x only"),
    ),
    Operator(
        "cache_append",
        "Tensor k, Tensor v, Cache! k_cache, Cache! v_cache, Tensor slots, Tensor! q, "
        f"Tensor? cos, Tensor? sin, {_TURNING}",
        _results.nothing,
    ),
    Operator(
        "matmul",
        f"Tensor a, Tensor b, float alpha, float beta, Tensor? bias, str? activation, {_PRODUCT}",
        _results.matmul,
        Backward(
            _product_gradients.matmul, needs={"a": ("b", "activation"), "b": ("a", "activation")}
        ),
        cast=("a", "b"),
    ),
    Operator(
        "linear",
        f"Tensor x, Tensor weight, Tensor? bias, {_PRODUCT}",
        _results.linear,
        Backward(_product_gradients.linear, needs={"x": ("weight",), "weight": ("x",), "bias": ()}),
        cast=("x", "weight"),
    ),
    Operator(
        "gated_linear",
        f"Tensor x, Tensor w_gate, Tensor w_up, {_GATING}, {_PRODUCT}",
        _results.gated_linear,
        Backward(_product_gradients.gated_linear),
        cast=("x", "w_gate", "w_up"),
    ),
    Operator(
        "quantized_linear",
        f"Tensor x, {_weight('weight')}, Tensor? bias, {_PRODUCT}",
        _results.quantized_linear,
        Backward(
            _product_gradients.quantized_linear,
            needs={"x": (), "bias": ()},
            offered="x and bias only",
        ),
        cast=("x",),
    ),
    Operator(
        "quantized_gated_linear",
        f"Tensor x, {_weight('w_gate')}, {_weight('w_up')}, {_GATING}, {_PRODUCT}",
        _results.quantized_gated_linear,
        Backward(_product_gradients.quantized_gated_linear, offered="x only"),
        cast=("x",),
    ),
    Operator(
        "dequantize", f"{_weight('weight')}, str? dtype, bool rotated, Out out", _results.dequantize
    ),
    Operator(
        "hadamard",
        "Tensor x, int? block, float scale, Tensor? pre, Tensor? post, bool transpose, "
        "Tensor? base, Out out",
        _results.like_x,
        Backward(_gradients.hadamard, needs={"x": ("pre", "post")}, offered="x, pre and post only"),
    ),
    Operator(
        "hadamard_pair",
        "Tensor x1, Tensor x2, int? block, float scale, Tensor? pre1, Tensor? pre2, "
        "Tensor? post1, Tensor? post2, bool transpose, Tensor? base, Out out1, Out out2",
        _results.hadamard_pair,
        Backward(
            _gradients.hadamard_pair,
            needs={"x1": ("pre1", "post1"), "x2": ("pre2", "post2")},
            offered="x1, x2, pre and post only",
        ),
    ),
    Operator(
        "hadamard_quantize",
        "Tensor x, str dtype, int? block, Tensor? pre, Out values, Out scales",
        _results.hadamard_quantize,
    ),
    Operator("glu", f"Tensor x, {_HALVES}, Out out", _results.glu, Backward(_gradients.glu)),
    Operator(
        "gated",
        f"Tensor gate, Tensor value, {_GATING}, Out out",
        _results.gated,
        Backward(_gradients.gated),
    ),
    Operator(
        "rms_norm",
        "Tensor x, Tensor weight, float eps, Tensor! residual, float weight_offset, Out out",
        _results.like_x,
        Backward(_gradients.rms_norm),
    ),
    Operator(
        "merge_attention_backward",
        "Tensor d_out, Tensor[] outs, Tensor[] lses, Tensor? d_lse, Outs into",
        _results.merge_attention_backward,
    ),
    Operator(
        "rope_backward",
        f"Tensor d_out, Tensor cos, Tensor sin, {_TURNING}, Out out",
        _results.rope_backward,
    ),
    Operator("glu_backward", f"Tensor x, {_HALVES}, Tensor d_out, Out out", _results.like_x),
    Operator(
        "gated_backward",
        f"Tensor d_out, Tensor gate, Tensor? value, {_GATING}, Out d_gate, Out d_value",
        _results.gated_backward,
    ),
    Operator(
        "rms_norm_backward",
        "Tensor d_out, Tensor x, Tensor weight, float eps, float weight_offset, "
        "Tensor? d_residual, bool return_d_weight, Out dx, Out d_weight",
        _results.rms_norm_backward,
    ),
)

OPERATORS = {operator.name: operator for operator in _TABLE}
