"""The functions of the package fast-hadamard-transform. Unlike Treadle's, they do not normalise."""

import math
from functools import cache

import torch
from torch import Tensor

import treadle
from treadle._errors import DTypeError, InvalidValueError

# The matrix of order 40 is [[P, P], [P, -P]]. P borders the circulant matrix with this first row.
_CIRCULANT = "+-++----+-+-++++--+"


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    """scale * H x along the last axis, which is padded to a power of two and then cut back."""
    return _transform(x, scale, 1)


def hadamard_transform_12N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same for 12 times a power of two."""
    return _transform(x, scale, 12)


def hadamard_transform_20N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same for 20 times a power of two."""
    return _transform(x, scale, 20)


def hadamard_transform_28N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same for 28 times a power of two."""
    return _transform(x, scale, 28)


def hadamard_transform_40N(x: Tensor, scale: float = 1.0) -> Tensor:
    """The same for 40 times a power of two. Its matrix is not that of `hadamard_transform_20N`."""
    return _transform(x, scale, 40)


def _transform(x: Tensor, scale: float, order: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise DTypeError(f"hadamard_transform: x is a {type(x).__name__}, but must be a tensor")
    if x.ndim == 0:
        raise InvalidValueError("hadamard_transform: x has shape [], but must have an axis")
    length = x.shape[-1]
    block = order
    while block < length:
        block *= 2
    base = None
    if order == 40:
        base = (_base_of_order_40 if torch.compiler.is_compiling() else _kept_base)(x.device)
    if block == length:
        return treadle.hadamard(x, scale=scale * math.sqrt(block), base=base)
    padded = torch.nn.functional.pad(x, (0, block - length))
    return treadle.hadamard(padded, scale=scale * math.sqrt(block), base=base)[..., :length]


@cache
def _kept_base(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save it for a backward pass
        return _base_of_order_40(device)


def _base_of_order_40(device: torch.device) -> Tensor:
    first = [1 if sign == "+" else -1 for sign in _CIRCULANT]
    half = [[1] + [-1] * len(first)] + [[1, *first[-at:], *first[:-at]] for at in range(len(first))]
    rows = [row + [sign * entry for entry in row] for sign in (1, -1) for row in half]
    return torch.tensor(rows, dtype=torch.float32, device=device)
