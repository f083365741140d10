"""Any mask is either followed exactly or refused."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("treadle.transformers")


def keys_seen(shape, mask, **options):
    """Which keys each query sees. With q = 0 and one-hot values, the result shows the weights."""
    batch, queries, keys = shape
    integration.register()
    q, k = torch.zeros(batch, 1, queries, 8), torch.zeros(batch, 1, keys, 8)
    v = torch.eye(keys).expand(batch, 1, keys, keys)
    attention = transformers.AttentionInterface()["treadle"]
    return attention(torch.nn.Module(), q, k, v, mask, **options)[0][:, :, 0] > 0


@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 2, 2), (1, 2, 4), (1, 4, 2), (2, 1, 3)])
def test_every_small_mask(shape):
    followed = 0
    for bits in product([False, True], repeat=shape[0] * shape[1] * shape[2]):
        visible = torch.tensor(bits).view(shape)
        try:
            assert torch.equal(keys_seen(shape, visible[:, None]), visible)
            followed += 1
        except treadle.UnsupportedError:
            assert shape[1] > 1, "one query can see any keys"
    assert followed >= 2 ** (shape[0] * shape[2])  # at least every padding of the keys


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=4), st.data())
def test_blocks_along_the_diagonal_are_followed(blocks, data):
    diagonal = data.draw(st.sampled_from([lambda q, k: k, lambda q, k: k - q, lambda q, k: 0]))
    parts = [torch.ones(q, k).tril(diagonal(q, k)) for q, k in [(1, 1), *blocks]]
    visible = torch.block_diag(*parts).bool()[None]
    assert torch.equal(keys_seen(visible.shape, visible[:, None]), visible)


def test_no_mask_means_what_it_does_to_sdpa():
    top_left = torch.ones(1, 2, 4).tril().bool()
    assert torch.equal(keys_seen((1, 2, 4), None, is_causal=True), top_left)
    assert keys_seen((1, 1, 4), None, is_causal=True).all()
    assert keys_seen((1, 2, 4), None, is_causal=False).all()
    assert keys_seen((1, 1, 4), None, sliding_window=4).all()
    with pytest.raises(treadle.UnsupportedError, match="sliding_window is 3"):
        keys_seen((1, 1, 4), None, sliding_window=3)
