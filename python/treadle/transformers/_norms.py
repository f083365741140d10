"""RMS norms that run on Treadle."""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle.transformers._formulas import formula
from treadle.transformers._linear import is_plain


def _normalise(norm: nn.Module, eps: float, offset: float, x: Tensor) -> Tensor:
    weight = norm.weight
    # Models differ in which of two dtypes their result takes.
    if weight.dtype != x.dtype or weight.shape != x.shape[-1:]:
        return type(norm).forward(norm, x)
    return treadle.rms_norm(x, weight, eps=eps, weight_offset=offset)


def norm_forward(norm: nn.Module) -> partial[Tensor] | None:
    """A forward that equals the module's own, if that is (weight + offset) * x / rms(x)."""
    if not is_plain(getattr(norm, "weight", None)) or norm.weight.ndim != 1:
        return None
    whole = formula(norm)
    match _without_casts(whole):
        case [operator.mul, left, right] if _has_the_dtype_of_x(whole):
            for scale, normalised in (left, right), (right, left):
                eps, offset = _eps_of(normalised), _offset_of(scale)
                if eps is not None and offset is not None:
                    return partial(_normalise, norm, eps, offset)
    return None


def _eps_of(term: Any) -> float | None:
    """Of x / sqrt(mean(x^2) + eps)."""
    match term:
        case [operator.mul, "x", [torch.rsqrt, mean] | [torch.pow, mean, -0.5]]:
            match mean:
                case [operator.add, [".mean", [".pow", "x", 2], -1, ("keepdim", True)], float(eps)]:
                    return eps
    return None


def _offset_of(term: Any) -> float | None:
    match term:
        case ["weight"]:
            return 0.0
        case [operator.add, float(offset) | int(offset), ["weight"]]:
            return offset
    return None


def _without_casts(term: Any) -> Any:
    """Leaves out the casts to float32 and back, which Treadle's arithmetic makes too."""
    match term:
        case [".float", inner] | [".to", inner, torch.float32]:
            return _without_casts(inner)
        case list():
            return _without_casts(term[1]) if _casts_back(term) else [*map(_without_casts, term)]
    return term


def _casts_back(term: Any) -> bool:
    return term[:1] + term[2:] in ([".type_as", "x"], [".to", [getattr, "x", "dtype"]])


def _has_the_dtype_of_x(term: Any) -> bool:
    """If the weight has it."""
    match term:
        case [operator.mul | operator.add, left, right]:
            return _has_the_dtype_of_x(left) and _has_the_dtype_of_x(right)
        case list():
            return term == ["weight"] or _casts_back(term)
    return True
