"""Any mask is followed exactly."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    for bits in product([False, True], repeat=shape[0] * shape[1] * shape[2]):
        visible = torch.tensor(bits).view(shape)
        assert torch.equal(keys_seen(shape, visible[:, None]), visible)


def test_a_large_mask_with_hidden_blocks():
    visible = torch.zeros(1, 300, 270, dtype=torch.bool)
    visible[0, [0, 127, 128, 299, 299], [269, 128, 127, 0, 256]] = True
    assert torch.equal(keys_seen(visible.shape, visible[:, None]), visible)


@given(st.data())
def test_a_description_means_what_transformers_own_mask_does(data):
    utils = transformers.masking_utils
    size, queries, past, unused = (data.draw(st.integers(least, 5)) for least in (1, 1, 0, 0))
    dropped = data.draw(st.integers(0, past))  # by a sliding cache
    window = utils.sliding_window_causal_mask_function(size)
    functions = [
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        window,
        utils.sliding_window_causal_mask_function(size + 1),
        utils.sliding_window_bidirectional_mask_function(size),
        utils.or_masks(window, lambda batch, head, query, key: key == 0),
    ]
    runs = st.lists(st.integers(0, past + queries), min_size=2, max_size=2).map(sorted)
    padding = torch.zeros(2, past + queries, dtype=torch.bool)
    for row in (0, 1, *data.draw(st.lists(st.just(1), max_size=1))):
        padding[row, slice(*data.draw(runs))] = True
    shape = 2, queries, past + queries + unused - dropped
    arguments = dict(zip(("batch_size", "q_length", "kv_length"), shape, strict=True))
    arguments |= {"q_offset": past, "kv_offset": dropped, "local_size": size}
    arguments |= {"attention_mask": data.draw(st.sampled_from([None, padding]))}
    integration.register()
    for function in functions:
        arguments |= {"mask_function": function, "allow_is_causal_skip": False}
        described = transformers.AttentionMaskInterface()["treadle"](**arguments)
        assert torch.equal(keys_seen(shape, described), utils.sdpa_mask(**arguments)[:, 0])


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


def test_a_sliding_window_counts_the_token_itself():
    band = torch.ones(1, 3, 3).triu(-1).bool()
    assert torch.equal(keys_seen((1, 3, 3), None, sliding_window=2), band.tril())
    assert torch.equal(keys_seen((1, 3, 3), None, sliding_window=2, is_causal=False), band.tril(1))
    assert keys_seen((1, 1, 3), None, sliding_window=2).tolist() == [[[False, True, True]]]
