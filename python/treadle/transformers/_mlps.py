"""Gated MLPs that run on Treadle."""

import operator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import activations

import treadle
from treadle.torch._autocast import autocast
from treadle.transformers._formulas import formula
from treadle.transformers._linear import Linear
from treadle.transformers._quantized_layers import QuantizedLinear

_ACTIVATIONS = {
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "gelu_quick",
}


def _weight_alone(layer: nn.Module) -> Any:
    """The layer's weight, if its call can be skipped. Hooks and adapters may come after `patch`."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return None
    if layer._backward_hooks or layer._backward_pre_hooks:
        return None
    if type(layer) not in (Linear, QuantizedLinear) or layer.bias is not None:
        return None
    return autocast(layer.weight) if type(layer) is Linear else layer.weight.quantized


def _halves(weight: Any) -> Any:
    """Its first and last rows, where they are weights of their own."""
    if isinstance(weight, treadle.GgufWeight):
        return [treadle.GgufWeight(blocks, weight.type) for blocks in weight.blocks.chunk(2)]
    return weight.chunk(2) if isinstance(weight, Tensor) else None


def _separate(mlp: nn.Module, gate: str, up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    w_gate, w_up = _weight_alone(layers[gate]), _weight_alone(layers[up])
    if w_gate is not None and type(w_gate) is type(w_up):
        hidden = treadle.gated_linear(autocast(x), w_gate, w_up, activation=activation)
    else:
        hidden = treadle.gated(layers[gate](x), layers[up](x), activation=activation)
    return layers[down](hidden)


def _fused(mlp: nn.Module, gate_up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    if weights := _halves(_weight_alone(layers[gate_up])):
        hidden = treadle.gated_linear(autocast(x), *weights, activation=activation)
    else:
        hidden = treadle.glu(layers[gate_up](x), activation=activation, gate="first")
    return layers[down](hidden)


def gated_forward(mlp: nn.Module) -> partial[Tensor] | None:
    """A forward that equals the module's own, if that is down(activation(gate(x)) * up(x))."""
    layers = dict(mlp.named_children())
    gates = {name: _ACTIVATIONS[type(m)] for name, m in layers.items() if type(m) in _ACTIVATIONS}
    widths = {name: m.out_features for name, m in layers.items() if hasattr(m, "out_features")}
    if len(gates) != 1 or len(widths) not in (2, 3):
        return None
    match formula(mlp):
        case [str(down), [operator.mul, left, right]] if down in widths:
            pass
        case _:
            return None

    ((function, activation),) = gates.items()
    for factors in (left, right), (right, left):
        match factors:
            case [[f, [str(gate), "x"]], [str(up), "x"]] if f == function:
                if gate in widths and widths[gate] == widths.get(up):
                    return partial(_separate, mlp, gate, up, down, activation)
            case [[f, [operator.getitem, halves, 0]], [operator.getitem, same, 1]] if f == function:
                match halves:
                    case [".chunk", [str(gate_up), "x"], 2, ("dim", -1)] if same == halves:
                        return partial(_fused, mlp, gate_up, down, activation)
    return None
