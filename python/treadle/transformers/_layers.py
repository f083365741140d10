"""Linear layers and gated MLPs that run on Treadle."""

import copy
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from transformers import activations, pytorch_utils

import treadle

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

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


def autocast(x: Tensor) -> Tensor:
    """`x` as torch.autocast would hand it to a matrix product."""
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return treadle.linear(autocast(input), autocast(self.weight), self.bias)


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is [K, N]."""

    def forward(self, x: Tensor) -> Tensor:
        return treadle.linear(autocast(x), autocast(self.weight).T, self.bias)


# Subclasses, such as quantized layers, mean something else and are left alone.
_REPLACEMENTS = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}


def patch_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            if type(module.weight) is nn.Parameter and module.weight.dtype in _DTYPES:
                module.__class__ = _REPLACEMENTS[type(module)]
        elif "forward" not in vars(module) and (forward := _gated_forward(module)):
            module.forward = forward


# ---- Gated MLPs ----------------------------------------------------------------------------------
# Models that share Llama's layer names also scale, clamp or thin out the gate. So an MLP is known
# by what its forward computes, and never by its names.


def _separate(mlp: nn.Module, gate: str, up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    return layers[down](treadle.gated(layers[gate](x), layers[up](x), activation=activation))


def _fused(mlp: nn.Module, gate_up: str, down: str, activation: str, x: Tensor) -> Tensor:
    layers = mlp._modules
    return layers[down](treadle.glu(layers[gate_up](x), activation=activation, gate="first"))


def _gated_forward(mlp: nn.Module) -> partial[Tensor] | None:
    """A forward that equals the module's own, if that is down(activation(gate(x)) * up(x))."""
    layers = dict(mlp.named_children())
    gates = {name: _ACTIVATIONS[type(m)] for name, m in layers.items() if type(m) in _ACTIVATIONS}
    widths = {name: m.out_features for name, m in layers.items() if hasattr(m, "out_features")}
    if len(gates) != 1 or len(widths) not in (2, 3):
        return None
    match _formula(mlp):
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


class _ChildrenAsLeaves(fx.Tracer):  # type: ignore[misc]
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _formula(module: nn.Module) -> Any:
    """What a module of one input, "x", returns: nested lists [function or child, *arguments]."""
    try:
        nodes = list(_ChildrenAsLeaves().trace(copy.copy(module)).nodes)
    except Exception:  # whatever cannot be traced is no plain formula
        return None
    # A step whose result is unused works in place.
    if any(not node.users or node.op == "placeholder" for node in nodes[1:-1]):
        return None

    def term(node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node.op == "placeholder":
            return "x"
        function = f".{node.target}" if node.op == "call_method" else node.target
        return [function, *map(term, node.args), *node.kwargs.items()]

    return term(nodes[-1].args[0])
