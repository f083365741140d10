"""Layers whose weights stay quantized."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import treadle
from treadle import Exl3Weight, GgufWeight
from treadle._errors import UnsupportedError
from treadle.torch._autocast import autocast

Quantized = GgufWeight | Exl3Weight


class StoredWeight(nn.Module):  # type: ignore[misc]
    """Stands where a layer's `weight` was. It is a module, so layers that share it move as one."""

    def __init__(self, weight: Quantized, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = torch.Size(weight.shape)
        self._build: Callable[..., Quantized]
        if isinstance(weight, GgufWeight):
            self.format, parts = weight.type, {"blocks": weight.blocks}
            self._build = partial(GgufWeight, type=weight.type)
        else:
            self.format = f"EXL3 {weight.codebook}"
            # As integers, the multipliers are safe from `model.to(dtype)`.
            suh, svh = (x.view(torch.int16) for x in (weight.suh, weight.svh))
            parts = {"trellis": weight.trellis, "suh": suh, "svh": svh}
            options = {name: getattr(weight, name) for name in ("codebook", "multiplier", "shape")}
            self._build = partial(_exl3_of_bits, **options)
        for name, part in parts.items():
            self.register_buffer(name, part)
        self._parts = tuple(parts)
        self.register_buffer(
            "_like", self._buffers[self._parts[0]].new_empty(0, dtype=dtype), False
        )
        self._built: tuple[Tensor, Quantized] | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The model's, which some models cast a layer's input to."""
        return self._like.dtype

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def quantized(self) -> Quantized:
        """What `treadle.linear` takes. It is built again once the buffers have been replaced."""
        parts = [self._buffers[name] for name in self._parts]
        if torch.compiler.is_compiling():
            return self._build(*parts)
        if self._built is None or self._built[0] is not parts[0]:
            self._built = parts[0], self._build(*parts)
        return self._built[1]

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._built = None  # it would hold on to the memory that a move is meant to free
        return super()._apply(*arguments, **options)

    def extra_repr(self) -> str:
        return f"{self.format}, {list(self.shape)}"


def _exl3_of_bits(trellis: Tensor, suh: Tensor, svh: Tensor, **options: Any) -> Exl3Weight:
    return Exl3Weight(trellis, suh.view(torch.float16), svh.view(torch.float16), **options)


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    weight: StoredWeight

    @property
    def in_features(self) -> int:
        return int(self.weight.shape[1])

    @property
    def out_features(self) -> int:
        return int(self.weight.shape[0])

    def forward(self, input: Tensor) -> Tensor:
        return treadle.linear(autocast(input), self.weight.quantized, self.bias)


class QuantizedEmbedding(nn.Module):  # type: ignore[misc]
    """Expands only the rows of GGUF blocks that it looks up."""

    weight: StoredWeight

    def forward(self, input: Tensor) -> Tensor:
        rows = self.weight.blocks.index_select(0, input.flatten())
        values = GgufWeight(rows, self.weight.format).dequantize(self.weight.dtype)
        return values.view(*input.shape, self.weight.shape[1])


def install(layer: nn.Module, weight: StoredWeight) -> None:
    """Turns a linear layer or an embedding into its quantized kind, keeping its bias and hooks."""
    del layer.weight
    layer.weight = weight
    layer.__class__ = QuantizedEmbedding if isinstance(layer, nn.Embedding) else QuantizedLinear


def guard_methods(model: nn.Module) -> None:
    """Replaces those that take every weight for a tensor, if the model has a quantized one."""
    if any(isinstance(module, StoredWeight) for module in model.modules()):
        model.tie_weights, model.save_pretrained = _stay_tied, _refuse_saving
        model.resize_token_embeddings = _refuse_resizing


def _stay_tied(*arguments: object, **options: object) -> None:
    """Tied layers share their `StoredWeight` already."""


def _refuse_resizing(*arguments: object, **options: object) -> NoReturn:
    raise UnsupportedError(
        "resize_token_embeddings: the model has quantized layers; resize it before it is quantized"
    )


def _refuse_saving(*arguments: object, **options: object) -> NoReturn:
    raise UnsupportedError(
        "save_pretrained: the model has quantized layers, which from_pretrained would fill with "
        "random weights; save its state_dict(), or the model before it is quantized"
    )
