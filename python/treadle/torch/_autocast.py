"""torch.autocast's rule for the operands of a matrix product."""

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for x's device, and x has a dtype that it would change."""
    if not (x.is_cuda or x.is_cpu) or x.dtype not in _CASTABLE:
        return False
    return bool(torch.is_autocast_enabled(_device_of(x)))


def autocast(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(_device_of(x))) if is_autocast(x) else x


def _device_of(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"
