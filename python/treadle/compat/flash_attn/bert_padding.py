"""Moves PyTorch tensors between padded and packed batches."""

from treadle._frameworks import Array


def index_first_axis(input: Array, indices: Array) -> Array:
    return input[indices]


def index_put_first_axis(values: Array, indices: Array, first_axis_dim: int) -> Array:
    """The inverse of `index_first_axis`. The other rows are zero."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Array, attention_mask: Array, unused_mask: Array | None = None
) -> tuple[Array, Array, Array, int, Array]:
    """Packs the tokens of [B, S, ...] that either [B, S] mask marks.

    Returns them, their indices in the flattened batch, the sequences' offsets, the longest length,
    and each sequence's count of tokens in `attention_mask`.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    indices = kept.flatten().nonzero().flatten()
    lengths = kept.sum(1)
    offsets = lengths.new_zeros(len(lengths) + 1)
    offsets[1:] = lengths.cumsum(0)
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets.int(), int(lengths.max()), used.sum(1).int()


def pad_input(hidden_states: Array, indices: Array, batch: int, seqlen: int) -> Array:
    """The inverse of `unpad_input`: [batch, seqlen, ...], with zeros as padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.unflatten(0, (batch, seqlen))
