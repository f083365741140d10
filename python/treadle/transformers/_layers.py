"""Puts Treadle's forward into each layer of a model that it can stand in for."""

from torch import nn

from treadle.transformers._linear import replacement
from treadle.transformers._mlps import gated_forward
from treadle.transformers._norms import norm_forward


def patch_layers(model: nn.Module) -> None:
    for module in model.modules():
        if kind := replacement(module):
            module.__class__ = kind
        elif "forward" in vars(module):
            continue  # patched already, by us or by another library
        elif forward := gated_forward(module) or norm_forward(module):
            module.forward = forward
