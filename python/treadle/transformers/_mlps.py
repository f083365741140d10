"""Gated MLPs that run on Treadle."""

import operator
from functools import partial

from torch import Tensor, nn
from transformers import activations

import treadle
from treadle.torch._autocast import autocast
from treadle.transformers._formulas import formula
from treadle.transformers._linear import Linear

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


def _is_only_its_weight(layer: nn.Module) -> bool:
    """Whether a call of the layer can be skipped. Hooks and adapters may come after `patch`."""
    return (
        type(layer) is Linear
        and layer.bias is None
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
        and not (layer._backward_hooks or layer._backward_pre_hooks)
    )


def _separate(mlp: nn.Module, gate: str, up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    if _is_only_its_weight(layers[gate]) and _is_only_its_weight(layers[up]):
        weights = autocast(layers[gate].weight), autocast(layers[up].weight)
        hidden = treadle.gated_linear(autocast(x), *weights, activation=activation)
    else:
        hidden = treadle.gated(layers[gate](x), layers[up](x), activation=activation)
    return layers[down](hidden)


def _fused(mlp: nn.Module, gate_up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    if _is_only_its_weight(layers[gate_up]):
        weights = autocast(layers[gate_up].weight).chunk(2)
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
