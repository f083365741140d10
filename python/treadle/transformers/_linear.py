"""Linear layers that run on Treadle."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

import treadle
from treadle.torch._autocast import autocast

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_plain(weight: Any) -> bool:
    """Whether this is a parameter that Treadle can read: not a quantized or a distributed one."""
    return type(weight) is nn.Parameter and weight.dtype in _DTYPES


class Linear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return treadle.linear(autocast(input), autocast(self.weight), self.bias)


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is [K, N]."""

    def forward(self, x: Tensor) -> Tensor:
        return treadle.linear(autocast(x), autocast(self.weight).T, self.bias)


# Subclasses, such as quantized layers, mean something else and are left alone.
_REPLACEMENTS = {nn.Linear: Linear, pytorch_utils.Conv1D: Conv1D}


def replacement(module: nn.Module) -> type[nn.Module] | None:
    """The class that stands in for a linear layer's own."""
    kind = _REPLACEMENTS.get(type(module))
    return kind if kind and is_plain(module.weight) else None
