"""The attention function that Transformers calls."""

from typing import Any

import torch
from torch import Tensor

from treadle._errors import InvalidValueError, UnsupportedError, refuse_options
from treadle.torch._autocast import autocast
from treadle.transformers._cache import Cached
from treadle.transformers._layouts import Dense, Layout, Packed
from treadle.transformers._masks import Mask, Offsets, layout_of_tensor

# Keywords that change the result. Models also pass on many that have nothing to do with attention.
_UNSUPPORTED = frozenset(
    {"sinks", "head_mask"}
    | {"indices", "block_indices"}  # sparse attention
    | {"read_index", "write_index", "block_table"}  # a paged cache
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Cached,
    value: Tensor | Cached,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors and gives ([B, Sq, H, Dv], None).

    A mask holds the whole pattern. `is_causal` and `sliding_window` count only without one.
    """
    refused = {name: options[name] is not None for name in sorted(options.keys() & _UNSUPPORTED)}
    refuse_options("attention", output_attentions=output_attentions, **refused)
    q = autocast(query).transpose(1, 2)
    (batch, query_count, heads, _), dtype = q.shape, q.dtype
    paging = {}
    if isinstance(key, Cached):
        q, key_count = q.to(key.cache.dtype), key.length
        (k,), (v,) = key.cache.keys, key.cache.values
        paging = {"page_table": key.step.page_table, "kv_lengths": key.step.kv_lengths}
    else:
        k, v = (autocast(x).transpose(1, 2) for x in (key, value))
        key_count = k.shape[1]
    offsets: Offsets = None
    if cu_seq_lens_q is not None:
        offsets = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k

    layout: Layout
    keeps_rows = position_bias is not None or bool(paging)
    if isinstance(attention_mask, Mask):
        if attention_mask.shape != (batch, 1, query_count, key_count):
            raise InvalidValueError(
                f"attention: the mask was made for the shape {list(attention_mask.shape)}, "
                f"but the layer needs {[batch, 1, query_count, key_count]}"
            )
        layout = attention_mask.layout(offsets, keeps_rows)
    elif attention_mask is not None:
        shape = batch, heads, query_count, key_count
        layout = layout_of_tensor(attention_mask, shape, offsets, keeps_rows)
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = None
        if sliding_window is not None and max(query_count, key_count) > sliding_window:
            window = sliding_window - 1, sliding_window - 1  # it counts the token itself
        if offsets is not None:
            if paging:
                raise UnsupportedError("attention: a Cache with cu_seq_lens_q needs a mask")
            layout = Packed(*offsets, causal, window)
        else:  # As Transformers' sdpa reads the lack of a mask: a single query is the last token.
            align = "top_left" if query_count > 1 else "bottom_right"
            layout = Dense(key_count, causal, window, align)
    scoring = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    return layout.attend(q, k, v, position_bias, **scoring, **paging).to(dtype), None
