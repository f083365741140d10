"""A seeded value for each of attention's options, for tests that use them alone or together."""

from dataclasses import dataclass

import numpy as np

from harness import sample


@dataclass(frozen=True)
class Sizes:
    """Of a call. `queries` and `keys` are the rows that each sequence has room for."""

    heads: int
    queries: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, q, k):
        return cls(q.shape[2], np.full(len(q), q.shape[1]), np.full(len(q), k.shape[1]))

    @property
    def scores(self):
        return len(self.queries), self.heads, int(self.queries.max()), int(self.keys.max())


def flags(shape, share=0.7, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def blocks(scores, block_size, share=0.5, seed=0):
    """The options for a random block mask over scores of this shape."""
    *outer, queries, keys = scores
    shape = (*outer, -(-queries // block_size[0]), -(-keys // block_size[1]))
    return {"block_mask": flags(shape, share, seed), "block_size": block_size}


def hide_with_nan(q, k, v, *, q_lengths=None, kv_lengths=None, kv_starts=None, **options):
    """Fills with NaN the rows that lengths and starts leave out."""

    def sequences(x, name):
        ends = options.get(name)
        return x if ends is None else np.split(x, ends)[1:-1]

    for b, rows in enumerate(sequences(q, "cu_seqlens_q")):
        if q_lengths is not None:
            rows[q_lengths[b] :] = np.nan
    for x in (k, v):
        for b, rows in enumerate(sequences(x, "cu_seqlens_k")):
            if kv_lengths is not None:
                rows[kv_lengths[b] :] = np.nan
            if kv_starts is not None:
                rows[: kv_starts[b]] = np.nan


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _broadcast(random, shape):
    """`shape` with some axes of size 1, and perhaps without the first."""
    shape = [1 if random.random() < 0.25 else size for size in shape]
    return tuple(shape[_pick(random, 0, 0, 1, 2) :])


def _floats(random, shape):
    dtype = _pick(random, "float16", "bfloat16", "float32")
    return sample(shape, dtype, seed=random.integers(1 << 30))


def _window(random, sizes):
    keys = sizes.scores[3]
    left, right = (
        _pick(random, None, 0, *random.integers(keys + 2, size=2).tolist()) for _ in "lr"
    )
    return {"window": (left, right)}


def _bias(random, sizes):
    bias = _floats(random, _broadcast(random, sizes.scores))
    bias[random.random(bias.shape) < _pick(random, 0, 0.2)] = -np.inf
    return {"bias": bias}


def _mask(random, sizes):
    mask = random.random(_broadcast(random, sizes.scores)) < _pick(random, 0.02, 0.7, 0.99)
    return {"mask": _pick(random, mask, mask.astype(np.uint8) << 7)}


def _block_mask(random, sizes):
    block_size = _pick(random, (128, 128), (64, 64), (1, 1), (7, 50), (100, 3), (16, 256))
    outer = _broadcast(random, sizes.scores[:2])
    return blocks((*outer, *sizes.scores[2:]), block_size, 0.6, random.integers(1 << 30))


def _per_head(random, sizes):
    return _floats(random, _pick(random, sizes.scores[:2], (sizes.heads,)))


def _up_to(random, limits):
    return np.where(random.random(len(limits)) < 0.2, limits, random.integers(limits + 1)).astype(
        np.int32
    )


def _dropout(random, _):
    seed = int(random.integers(1 << 63))
    return {"dropout": _pick(random, 0.1, 0.5), "seed": _pick(random, seed, np.array([seed]))}


# Each takes a NumPy generator and the call's Sizes, and gives keyword arguments.
OPTIONS = {
    "causal": lambda random, sizes: {"causal": True},
    "top_left": lambda random, sizes: {"align": "top_left"},
    "scale": lambda random, sizes: {"scale": _pick(random, 0.3, -0.1, 0.0)},
    "window": _window,
    "softcap": lambda random, sizes: {"softcap": _pick(random, 1.5, 30.0)},
    "alibi_slopes": lambda random, sizes: {"alibi_slopes": _per_head(random, sizes) / 16},
    "sinks": lambda random, sizes: {"sinks": _per_head(random, sizes) * 4},
    "bias": _bias,
    "mask": _mask,
    "block_mask": _block_mask,
    "dropout": _dropout,
    "q_lengths": lambda random, sizes: {"q_lengths": _up_to(random, sizes.queries)},
    "kv_lengths": lambda random, sizes: {"kv_lengths": _up_to(random, sizes.keys)},
    "kv_starts": lambda random, sizes: {"kv_starts": _up_to(random, sizes.keys // 2)},
    "q_offset": lambda random, sizes: {"q_offset": _pick(random, 1, 37, 128)},
    "k_offset": lambda random, sizes: {"k_offset": _pick(random, 1, 37, 64)},
    "out_dtype": lambda random, sizes: {
        "out_dtype": _pick(random, "float32", "float32", "float16", "bfloat16")
    },
}


def random_options(names, sizes, seed):
    random = np.random.default_rng(seed)
    return {key: x for name in names for key, x in OPTIONS[name](random, sizes).items()}
