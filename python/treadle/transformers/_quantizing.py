"""Converts a model's linear layers to GGUF blocks, with the bits that ggml's quantizers give."""

import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, pytorch_utils

from treadle import GgufWeight
from treadle._errors import InvalidValueError
from treadle.transformers import _linear
from treadle.transformers._quantized_layers import (
    QuantizedLinear,
    StoredWeight,
    guard_methods,
    install,
)

_BLOCK = 32  # weights that share a scale
_WEIGHTS_AT_ONCE = 1 << 22  # which bounds the float32 copies
_OUTPUT_TYPE = "Q8_0"  # errors in the output layer reach the logits undamped
_PLAIN = (nn.Linear, pytorch_utils.Conv1D, _linear.Linear, _linear.Conv1D)
_LINEAR = (*_PLAIN, QuantizedLinear)


def _divided(blocks: Tensor, scales: Tensor) -> Tensor:
    """ggml multiplies by the reciprocal, which rounds differently from a division."""
    return blocks * scales.reciprocal().nan_to_num(posinf=0, neginf=0)


def _q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    # On a GPU, PyTorch would multiply by the reciprocal of a divisor that is a Python number.
    scales = blocks.abs().amax(-1, keepdim=True) / blocks.new_full((1,), 127)
    values = _divided(blocks, scales)
    halves_away_from_zero = values.trunc() + (2 * values.frac()).trunc()
    return scales, halves_away_from_zero.to(torch.int8).view(torch.uint8)


def _q4_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    low, high = (_divided(blocks, scales) + 8.5).clamp(max=15).to(torch.uint8).chunk(2, -1)
    return scales, low | high << 4


# Each type's scales and bytes of codes for [blocks, 32], and the magnitude of its largest code.
_TYPES = {"Q8_0": (_q8_0, 127), "Q4_0": (_q4_0, 8)}


def quantized(weight: Tensor, type: str) -> GgufWeight:
    """Of an [n, k] weight, on its device."""
    encode, _ = _TYPES[type]
    pieces = []
    for rows in weight.detach().split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        scales, codes = encode(rows.float().reshape(-1, _BLOCK))
        blocks = torch.cat([scales.half().flatten().view(torch.uint8).view(-1, 2), codes], -1)
        pieces.append(blocks.view(len(rows), -1))
    return GgufWeight(torch.cat(pieces), type)


def _matrix(layer: nn.Module) -> Tensor:
    """A linear layer's weight as [n, k]."""
    return layer.weight.T if isinstance(layer, pytorch_utils.Conv1D) else layer.weight


def _why_left(layer: nn.Module) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return "they hold another quantized type already"
    if type(layer) not in _PLAIN or not _linear.is_plain(layer.weight) or "forward" in vars(layer):
        return "they are not plain linear layers"
    if layer.weight.is_meta:
        return "their weights are not in memory"
    if _matrix(layer).shape[1] % _BLOCK or not layer.weight.numel():
        return f"their rows are not whole blocks of {_BLOCK}"
    return None


def _check_range(name: str, weight: Tensor, type: str) -> None:
    limit = _TYPES[type][1] * torch.finfo(torch.float16).max
    largest = torch.stack(weight.detach().aminmax()).abs().max().item()
    if not largest <= limit:
        raise InvalidValueError(
            f"patch: {name}.weight holds {largest:g}, but {type} holds magnitudes up to {limit:g}"
        )


def choose_types(model: PreTrainedModel, type: str, keep: Sequence[str]) -> dict[nn.Module, str]:
    """The layers to convert, each with its type. Raises and warns before anything is changed."""
    if not isinstance(type, str) or type not in _TYPES:
        raise InvalidValueError(f"patch: quantize is {type!r}, but must be {' or '.join(_TYPES)}")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, _LINEAR)}
    for pattern in [keep] if isinstance(keep, str) else keep:
        named = [m for name, m in model.named_modules() if fnmatchcase(name, pattern)]
        if not named:
            raise InvalidValueError(f"patch: keep has {pattern!r}, which names no layer")
        kept = {id(part) for module in named for part in (*module.modules(), *module.parameters())}
        layers = {name: m for name, m in layers.items() if kept.isdisjoint((id(m), id(m.weight)))}

    types, output = {}, model.get_output_embeddings()
    left: dict[str, list[str]] = {}
    for name, layer in layers.items():
        wanted = _OUTPUT_TYPE if layer is output else type
        if isinstance(layer, QuantizedLinear) and layer.weight.format == wanted:
            continue
        if reason := _why_left(layer):
            left.setdefault(reason, []).append(name)
        else:
            _check_range(name, layer.weight, wanted)
            types[layer] = wanted
    for reason, names in left.items():
        which = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        warnings.warn(f"patch: some layers are not converted, as {reason}: {which}", stacklevel=3)
    return types


def convert(model: PreTrainedModel, types: dict[nn.Module, str]) -> None:
    """Frees each weight as it goes. Layers and embeddings that shared one then share its blocks."""
    embeddings = [m for m in model.modules() if type(m) is nn.Embedding and m.max_norm is None]
    sharing: dict[tuple[int, bool], list[nn.Module]] = {}
    for layer in (*types, *embeddings):
        is_transposed = isinstance(layer, pytorch_utils.Conv1D)
        sharing.setdefault((id(layer.weight), is_transposed), []).append(layer)

    for layers in sharing.values():
        if (first := layers[0]) in types:
            weight = StoredWeight(quantized(_matrix(first), types[first]), first.weight.dtype)
            for layer in layers:
                install(layer, weight)
    guard_methods(model)
