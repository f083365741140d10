"""flash-attn's ways of addressing a cache, as Treadle's. Nothing here waits for the device."""

from treadle._errors import InvalidValueError
from treadle._frameworks import Array
from treadle.compat.flash_attn._calls import Length


def lengths_of(cache_seqlens: Length | None, q: Array) -> Array | None:
    """int32 [B]. One number serves every sequence."""
    import torch

    if cache_seqlens is None:
        return None
    if isinstance(cache_seqlens, torch.Tensor):
        return cache_seqlens.expand(len(q)) if cache_seqlens.ndim == 0 else cache_seqlens
    return torch.full((len(q),), cache_seqlens, dtype=torch.int32, device=q.device)


def page_table_of(cache_batch_idx: Array | None, block_table: Array | None) -> Array | None:
    """A row of a dense cache is one long page."""
    if cache_batch_idx is None:
        return block_table
    if block_table is not None:
        raise InvalidValueError(
            "flash_attn_with_kvcache: cache_batch_idx is given with block_table, which already "
            "says where each sequence lies"
        )
    return cache_batch_idx[:, None]


def positions_after(lengths: Array, count: int) -> Array:
    """[B, count]: those of each sequence's next tokens."""
    import torch

    if count == 1:
        return lengths[:, None]
    return lengths[:, None] + torch.arange(count, dtype=lengths.dtype, device=lengths.device)


def slots_of(positions: Array, table: Array | None, cache: Array) -> Array:
    """A position that has no place gets a slot past the end, which `cache_append` reports."""
    import torch

    pages, page_size = cache.shape[:2]
    if table is None:
        table = torch.arange(len(positions), device=positions.device)[:, None]
    if table.ndim != 2 or len(table) != len(positions) or 0 in (table.shape[1], page_size):
        raise InvalidValueError(
            f"flash_attn_with_kvcache: pages of {page_size} in a table of shape "
            f"{list(table.shape)} cannot hold a batch of {len(positions)}"
        )
    inside = positions.long().clamp(0, table.shape[1] * page_size - 1)
    slots = torch.add(inside % page_size, table.gather(1, inside // page_size), alpha=page_size)
    return slots.masked_fill_((inside != positions) | (slots < 0), pages * page_size)
