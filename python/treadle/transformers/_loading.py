"""Builds a model around the tensors of a GGUF file or an EXL3 folder, without expanding them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from treadle._errors import DTypeError, InvalidValueError, UnsupportedError
from treadle._frameworks import dtype_name
from treadle.loading import GgufCheckpoint, SafetensorsCheckpoint, open_checkpoint
from treadle.transformers._gguf_models import GgufModel
from treadle.transformers._quantized_layers import StoredWeight, guard_methods, install

_DTYPES = ("float16", "bfloat16", "float32")
_RECOMPUTED = ("rotary_emb.inv_freq",)  # older checkpoints hold it, though it follows from settings


class FolderModel:
    """A folder whose config.json and tensors' names are those of Transformers."""

    def __init__(self, checkpoint: SafetensorsCheckpoint) -> None:
        self._folder = folder = checkpoint.path
        self.has_layer, self.layer = checkpoint.has_layer, checkpoint.layer
        self.tensor = checkpoint.tensor
        if not (folder / "config.json").is_file():
            raise InvalidValueError(f"{folder}: it must be a folder that holds config.json")
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        method = (vars(self.config).pop("quantization_config", None) or {}).get("quant_method")
        if method not in (None, "exl3"):
            raise UnsupportedError(f"{folder}: its quant_method is {method!r}, but must be 'exl3'")
        # exllamav3 stores a quantized output layer even if the model ties it to the embedding.
        if self.has_layer("lm_head"):
            self.config.tie_word_embeddings = False

    def finish(self, model: nn.Module) -> None:
        if (self._folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(self._folder)


def load_model(path: Path, dtype: object, device: Any) -> PreTrainedModel:
    checkpoint: Any = open_checkpoint(path, device=torch.device(device))
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    source = GgufModel(checkpoint) if is_gguf else FolderModel(checkpoint)
    kind = dtype_name((source.config.dtype or "bfloat16") if dtype is None else dtype)
    if kind not in _DTYPES:
        raise DTypeError(f"load: dtype is {kind}, but must be one of {', '.join(_DTYPES)}")
    model = _without_weights(source.config, getattr(torch, kind), device)

    filled: dict[Tensor, Any] = {}  # by the parameter without values that each stands in for
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, nn.Embedding):
            _fill_layer(module, name, source, filled)
        else:
            _fill_other(module, name, source, filled)
    source.finish(model)

    if unread := sorted(name for name in checkpoint.unread if not name.endswith(_RECOMPUTED)):
        raise UnsupportedError(f"{path}: {unread[0]} has no place in {type(model).__name__}")
    guard_methods(model)
    return model.eval()


def _without_weights(config: Any, dtype: torch.dtype, device: Any) -> PreTrainedModel:
    """The model, with no memory for its parameters, and its buffers as its settings give them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.zeros_like(buffer, device=device))
            model._init_weights(module)
    return model


def _parameter(values: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(values.to(dtype), requires_grad=False)


def _fill_layer(
    module: nn.Module, name: str, source: GgufModel | FolderModel, filled: dict[Tensor, Any]
) -> None:
    """A linear layer or an embedding, either of which may be quantized."""
    empty, bias = module.weight, None
    if empty not in filled:
        weight, bias = source.layer(name, tuple(empty.shape))
        stand_in: Any = _parameter if isinstance(weight, Tensor) else StoredWeight
        filled[empty] = stand_in(weight, empty.dtype)
    if bias is None and getattr(module, "bias", None) is not None:
        bias = source.tensor(f"{name}.bias", empty.shape[:1])
    if bias is not None:
        module.bias = _parameter(bias, empty.dtype)

    if isinstance(filled[empty], StoredWeight):
        install(module, filled[empty])
    else:
        module.weight = filled[empty]


def _fill_other(
    module: nn.Module, name: str, source: GgufModel | FolderModel, filled: dict[Tensor, Any]
) -> None:
    """Its own parameters and stored buffers, which its code needs as plain tensors."""

    def read(key: str, like: Tensor) -> Tensor:
        full_name = f"{name}.{key}".removeprefix(".")
        if not isinstance(values := source.tensor(full_name, like.shape), Tensor):
            kind = type(module).__name__
            raise UnsupportedError(f"load: {full_name} is quantized, which a {kind} cannot be")
        return values

    for key, empty in list(module.named_parameters(recurse=False)):
        if empty not in filled:
            filled[empty] = _parameter(read(key, empty), empty.dtype)
        setattr(module, key, filled[empty])
    for key, buffer in module.named_buffers(recurse=False):
        if key not in module._non_persistent_buffers_set:
            buffer.copy_(read(key, buffer))
