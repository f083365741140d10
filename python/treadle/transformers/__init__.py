"""Runs Hugging Face Transformers models on Treadle.

`register()` adds attn_implementation="treadle". `patch(model)` selects it in a loaded model, and
routes the model's linear layers, gated MLPs and RMS norms through Treadle too. `Cache` is a paged
cache for such a model, which may be quantized. `load` reads a model whose weights are quantized.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from treadle._errors import DTypeError, UnsupportedError
from treadle.transformers._attention import attention
from treadle.transformers._cache import Cache
from treadle.transformers._layers import patch_layers
from treadle.transformers._loading import load_model
from treadle.transformers._masks import describe_mask
from treadle.transformers._quantizing import choose_types, convert

__all__ = ["Cache", "load", "patch", "register"]

_NAME = "treadle"

Model = TypeVar("Model", bound=Any)


def register() -> None:
    """Adds attn_implementation="treadle" to Transformers. Calling it again changes nothing."""
    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, describe_mask)  # without one, padding is ignored


def patch(model: Model, *, quantize: str | None = None, keep: Sequence[str] = ()) -> Model:
    """Routes a model's attention, linear layers, gated MLPs and RMS norms through Treadle.

    The model is changed in place, and returned. Its parameters and their names stay as they are,
    unless `quantize` is "Q8_0" or "Q4_0". That converts the linear layers to GGUF blocks, the
    output layer always to Q8_0, except those in a module whose name matches a pattern in `keep`.
    """
    if not isinstance(model, PreTrainedModel):
        raise DTypeError(f"patch: model is a {type(model).__name__}, but must be a PreTrainedModel")
    types = {} if quantize is None else choose_types(model, quantize, keep)
    register()
    model.set_attn_implementation(_NAME)
    if model.config._attn_implementation != _NAME:
        raise UnsupportedError(
            f"patch: {type(model).__name__} has attention code of its own, which cannot be replaced"
        )
    convert(model, types)
    patch_layers(model)
    return model


def load(
    path: str | os.PathLike[str], *, dtype: Any = None, device: Any = "cpu"
) -> PreTrainedModel:
    """A patched causal language model from a GGUF file or an EXL3 folder, still quantized.

    `dtype` is that of its activations and plain tensors: by default config.json's, or bfloat16.
    """
    return patch(load_model(Path(path), dtype, device))
