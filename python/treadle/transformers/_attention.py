"""The attention function that Transformers calls."""

from typing import Any

import torch
from torch import Tensor

from treadle._errors import InvalidValueError, UnsupportedError, refuse_options
from treadle.transformers._layers import autocast
from treadle.transformers._layouts import Dense, Layout, Packed
from treadle.transformers._masks import Mask, Offsets, layout_of_tensor

# Keywords that change the result. Models also pass on many that have nothing to do with attention.
_UNSUPPORTED = frozenset(
    {"softcap", "s_aux", "sinks", "position_bias", "head_mask"}
    | {"indices", "block_indices"}  # sparse attention
    | {"read_index", "write_index", "block_table"}  # a paged cache
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors and gives ([B, Sq, H, Dv], None).

    A mask holds the whole pattern. `is_causal` and `sliding_window` count only without one.
    """
    refused = {name: options[name] is not None for name in sorted(options.keys() & _UNSUPPORTED)}
    refuse_options("attention", dropout=dropout, output_attentions=output_attentions, **refused)
    q, k, v = (autocast(x).transpose(1, 2) for x in (query, key, value))
    shape = q.shape[0], 1, q.shape[1], k.shape[1]
    offsets: Offsets = None
    if cu_seq_lens_q is not None:
        offsets = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k

    layout: Layout
    if isinstance(attention_mask, Mask):
        if attention_mask.shape != shape:
            raise InvalidValueError(
                f"attention: the mask was made for the shape {list(attention_mask.shape)}, "
                f"but the layer needs {list(shape)}"
            )
        layout = attention_mask.layout(offsets)
    elif attention_mask is not None:
        layout = layout_of_tensor(attention_mask, shape, offsets)
    elif sliding_window is not None and k.shape[1] > sliding_window:
        raise UnsupportedError(
            f"attention: sliding_window is {sliding_window}, which is not supported with "
            f"{k.shape[1]} keys"
        )
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if offsets is not None:
            layout = Packed(*offsets, causal)
        else:  # as Transformers' sdpa reads the lack of a mask
            layout = Dense(k.shape[1], causal and q.shape[1] > 1, "top_left")
    return layout.attend(q, k, v, scaling), None
