"""Runs Hugging Face Transformers models on Treadle.

`register()` adds attn_implementation="treadle". `patch(model)` selects it in a loaded model, and
routes the model's linear layers, gated MLPs and RMS norms through Treadle too. `Cache` is a paged
cache for such a model, which may be quantized.
"""

from typing import Any, TypeVar

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from treadle._errors import DTypeError, UnsupportedError
from treadle.transformers._attention import attention
from treadle.transformers._cache import Cache
from treadle.transformers._layers import patch_layers
from treadle.transformers._masks import describe_mask

__all__ = ["Cache", "patch", "register"]

_NAME = "treadle"

Model = TypeVar("Model", bound=Any)


def register() -> None:
    """Adds attn_implementation="treadle" to Transformers. Calling it again changes nothing."""
    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, describe_mask)  # without one, padding is ignored


def patch(model: Model) -> Model:
    """Routes a model's attention, linear layers, gated MLPs and RMS norms through Treadle.

    The model is changed in place, and returned. Its parameters and their names stay as they are.
    """
    if not isinstance(model, PreTrainedModel):
        raise DTypeError(f"patch: model is a {type(model).__name__}, but must be a PreTrainedModel")
    register()
    model.set_attn_implementation(_NAME)
    if model.config._attn_implementation != _NAME:
        raise UnsupportedError(
            f"patch: {type(model).__name__} has attention code of its own, which cannot be replaced"
        )
    patch_layers(model)
    return model
