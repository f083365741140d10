"""`KVCache`: its books, and its results against attention over each sequence's own tokens."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from harness import CPU, CUDA, TorchDevice, assert_accurate, assert_equal, sample
from treadle import KVCache, reference


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return {"numpy": CPU, "torch": TorchDevice("cpu"), "cuda": CUDA}[request.param]


def new_cache(device, *sizes, **options):
    return KVCache(*sizes, dtype=device.dtype("float16"), device=device.name, **options)


def test_prefills_and_decodes_share_a_batch(device):
    cache = new_cache(device, 12, 2, 32, layers=2, page_size=4, value_dim=16)
    angles = sample((20, 8))
    cos, sin = device.put(np.cos(angles), np.sin(angles))
    shapes = (3, 20, 4, 32), (3, 20, 2, 32), (3, 20, 2, 16)
    whole = [sample(shape, "float16", seed=seed) for seed, shape in enumerate(shapes)]
    q, k, v = device.put(*whole)
    turned = (treadle.rope(x, cos, sin) for x in (q, k))
    expected = reference.attention(*turned, v, causal=True)

    names, out = [cache.add() for _ in range(3)], np.zeros((3, 20, 4, 16), np.float16)
    for counts in [(9, 1, 0), (1, 14, 3), (1, 1, 1), (9, 4, 0)]:
        starts = [cache.length(name) for name in names]
        rows = np.concatenate([np.arange(n) + s for n, s in zip(counts, starts, strict=True)])
        index = np.repeat(range(3), counts), rows
        q, k, v = device.put(*(x[index] for x in whole))
        step = cache.extend(dict(zip(names, counts, strict=True)))
        cache.append(step, k, v, 1, q=q, cos=cos, sin=sin)
        cache.append(step, k * 0, v * 0, 0)
        out[index] = device.get(cache.attend(step, q, 1))
    shares = reference.to_numpy(expected.shares(out))
    assert shares[:2].max() <= 1
    assert shares[2, :4].max() <= 1
    assert cache.free_pages == 1


@pytest.mark.parametrize(
    ("format", "bits"), [(None, 16), ("int8", 8.5), ("fp8", 8.5), (("int8", "int4"), 6.5)]
)
def test_formats(device, format, bits):
    cache = new_cache(device, 1, 2, 64, page_size=8, format=format)
    cache.grow(3)
    assert cache.nbytes == 2 * 4 * 8 * 2 * 64 * bits / 8
    q, k, v = device.put(*(sample((2, 11, 2, 64), "float16", seed=seed) for seed in range(3)))
    step = cache.extend({cache.add(): 11, cache.add(): 11})
    cache.append(step, k, v)
    cache.grow(1)

    pages = cache.keys[0], cache.values[0]
    for held, expected in zip(pages, reference.cache_append(k, v, *pages), strict=True):
        assert expected.error(reference.read_slots(held, step.slots.reshape(2, 11))) <= 1
    options = {"page_table": step.page_table, "kv_lengths": step.kv_lengths, "softcap": 5.0}
    expected = reference.attention(q, *pages, causal=True, **options)
    assert_accurate(cache.attend(step, q, softcap=5.0), expected)


@settings(max_examples=40)
@given(data=st.data())
def test_sequences_keep_their_tokens_whatever_is_done_to_others(data):
    size = data.draw(st.sampled_from([1, 3, 4]))
    cache = KVCache(8, 1, 1, dtype=np.float32, page_size=size)
    model, serial = {cache.add(): []}, 0
    for _ in range(25):
        name = data.draw(st.sampled_from(list(model)))
        action = data.draw(st.sampled_from(["extend", "extend", "fork", "truncate", "replace"]))
        if action == "fork":
            model[cache.fork(name)] = list(model[name])
        elif action == "truncate":
            del model[name][data.draw(st.integers(0, len(model[name]))) :]
            cache.truncate(name, len(model[name]))
        elif action == "replace":
            cache.free(name)
            del model[name]
            model[cache.add()] = []
        else:
            counts = {name: data.draw(st.integers(0, 3)) for name in model}
            try:
                step = cache.extend(counts)
            except treadle.CacheFullError:
                roomy = copy.deepcopy(cache)
                roomy.grow(100)
                roomy.extend(counts)
                assert roomy.free_pages < 100
                continue
            tokens = np.arange(serial, serial := serial + sum(counts.values()), dtype=np.float32)
            cache.append(step, tokens[:, None, None], tokens[:, None, None])
            for name, new in zip(model, np.split(tokens, step.cu_seqlens_q[1:-1]), strict=True):
                model[name] += new.tolist()

    step = cache.extend(dict.fromkeys(model, 0), max_length=10 * size)
    assert step.page_table.shape == (len(model), 10)
    for tokens, pages, length in zip(model.values(), step.page_table, step.kv_lengths, strict=True):
        assert length == len(tokens)
        assert_equal(cache.values[0][pages].ravel()[:length], tokens)
    for name in model:
        cache.free(name)
    assert cache.free_pages == cache.pages == 8


def test_bad_arguments_are_named():
    cache = KVCache(2, 1, 32, dtype=np.float16, page_size=4)
    first, second = cache.add(), cache.add()
    step, x = cache.extend({first: 1, second: 3}), sample((2, 2, 1, 32), "float16")
    cases = [
        (treadle.CacheFullError, "need 1 pages, but 0 are free", lambda: cache.extend({second: 2})),
        (ValueError, "there is no sequence 7", lambda: cache.free(7)),
        (ValueError, "count is -1, but must be at least 0", lambda: cache.extend({first: -1})),
        (TypeError, "count is 1.5, but must be an integer", lambda: cache.extend({first: 1.5})),
        (ValueError, "max_length is 3", lambda: cache.extend({second: 1}, max_length=3)),
        (ValueError, "length is 2, but the sequence has 1", lambda: cache.truncate(first, 2)),
        (ValueError, r"sequences have \[1, 3\] new tokens", lambda: cache.append(step, x, x)),
        (ValueError, "format is 'int2'", lambda: new_cache(CPU, 1, 1, 32, format="int2")),
        (ValueError, "a head size is 80", lambda: new_cache(CPU, 1, 1, 80, format="fp8")),
        (ValueError, "page_size is 0", lambda: new_cache(CPU, 1, 1, 32, page_size=0)),
        (TypeError, "dtype is float32", lambda: KVCache(1, 1, 32, dtype="float32", format="int8")),
        (ValueError, "a PyTorch dtype", lambda: KVCache(1, 1, 8, dtype="float16", device="cuda")),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=f"^KVCache: .*{message}"):
            call()


def test_positions_of_none_are_each_tokens_place():
    angles, k = sample((8, 4)), sample((3, 1, 8), "float16")
    stored = []
    for options in ({}, {"positions": None}):
        cache = new_cache(CPU, 1, 1, 8, page_size=8)
        name = cache.add()
        cache.extend({name: 2})
        step = cache.extend({name: 3})
        cache.append(step, k, k, cos=np.cos(angles), sin=np.sin(angles), **options)
        stored.append(cache.keys[0][0, 2:5])
    assert_equal(*stored)


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.uint32, np.uint64])
def test_numpy_integers_do_not_overflow_the_books(kind):
    cache = new_cache(CPU, kind(100), 1, 8, page_size=kind(4))
    name = cache.add()
    for _ in range(3):
        cache.extend({name: kind(100)})
    assert (cache.length(name), cache.free_pages) == (300, 25)


@pytest.mark.parametrize("cut", [KVCache.free, lambda cache, name: cache.truncate(name, 1)])
def test_a_step_cannot_write_to_pages_that_its_sequence_gave_up(cut):
    cache, k = new_cache(CPU, 6, 1, 8, page_size=1), sample((3, 1, 8), "float16")
    first, second = cache.add(), cache.add()
    stale, sound = cache.extend({first: 3}), cache.extend({second: 3})
    cut(cache, first)
    cache.append(sound, k, k)
    with pytest.raises(treadle.InvalidValueError, match="sequence 0 has been truncated or freed"):
        cache.append(stale, k, k)


def test_arguments_of_the_wrong_kind_are_named():
    cache, k = new_cache(CPU, 2, 1, 8, layers=2), sample((1, 1, 8), "float16")
    step = cache.extend({cache.add(): 1})
    for message, call in {
        "layer is 2": lambda: cache.attend(step, k, 2),
        "step is a ndarray": lambda: cache.append(k, k, step),
        "k is a list": lambda: cache.append(step, [1], k),
        "counts is": lambda: cache.extend([0]),
        "format is": lambda: new_cache(CPU, 2, 1, 32, format=("int8",)),
        "head_dim is 1024": lambda: new_cache(CPU, 2, 1, 1024),
    }.items():
        with pytest.raises(treadle.Error, match=message):
            call()
