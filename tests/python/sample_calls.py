"""A seeded call of every operation, at any size, for tests of what all calls share."""

from functools import partial

import numpy as np

import treadle
from harness import sample
from quantized_weights import random_weight


def sample_calls(device, rows, width, seed=0):
    """Names each a function that makes a `partial`. `width` is a multiple of 256."""
    heads, depth = width // 128, 64

    def arrays(*shapes, dtype="float16"):
        made = (sample(shape, dtype, seed=9 * seed + at) for at, shape in enumerate(shapes))
        return [device.put(array / 4) for array in made]

    def indices(values):
        return device.put(np.array(values, np.int32))

    def qkv(queries=rows, keys=rows, batch=(1,)):
        cache = (*batch, keys, heads // 2, depth)
        return arrays((*batch, queries, heads, depth), cache, cache)

    def attention_backward():
        inputs = qkv()
        out, lse = treadle.attention(*inputs, causal=True, return_lse=True)
        options = {"causal": True, "deterministic": True}
        return partial(treadle.attention_backward, *arrays(out.shape), *inputs, out, lse, **options)

    def paged():
        q, k, v = qkv(1, 16, (rows,))
        table = indices([np.arange(rows), np.arange(rows)[::-1]])
        lengths = indices([16 * rows, 5 * rows])
        return partial(treadle.attention, q[:2], k, v, page_table=table, kv_lengths=lengths)

    def cache_append():
        _, k, v = qkv(batch=())
        return partial(treadle.cache_append, k, v, *qkv()[1:], indices(range(rows)))

    def parts():
        lses = arrays(*[(heads, rows)] * 2, dtype="float32")
        return arrays(*[(rows, heads, depth)] * 2), lses

    def quantized(kind, count):
        weight = random_weight(kind, width // 2, width).map(device.put)
        return partial(treadle.linear, *arrays((count, width)), weight)

    def of(operation, *shapes, **options):
        return lambda: partial(operation, *arrays(*shapes), **options)

    x, weight, angles = (rows, width), (width // 8, width), (rows, depth // 2)
    return {
        "attention": lambda: partial(treadle.attention, *qkv(), causal=True, return_lse=True),
        "attention_packed": lambda: partial(
            treadle.attention, *qkv(batch=()), cu_seqlens_q=indices([0, rows // 3, rows])
        ),
        "attention_decoding": lambda: partial(treadle.attention, *qkv(1, 16 * rows)),
        "attention_paged": paged,
        "attention_probs": lambda: partial(treadle.attention_probs, *qkv()[:2]),
        "attention_backward": attention_backward,
        "merge_attention": lambda: partial(treadle.merge_attention, *parts()),
        "merge_attention_backward": lambda: partial(
            treadle.merge_attention_backward, *arrays((rows, heads, depth)), *parts()
        ),
        "rope": of(treadle.rope, (rows, heads, depth), angles, angles),
        "rope_backward": of(treadle.rope_backward, (rows, heads, depth), angles, angles),
        "cache_append": cache_append,
        "matmul": of(treadle.matmul, x, weight[::-1]),
        "linear": of(treadle.linear, (2, width), weight),
        "gated_linear": of(treadle.gated_linear, x, weight, weight),
        "linear_gguf": lambda: quantized("Q4_K", 1),
        "linear_exl3": lambda: quantized((4, "3inst"), 1),
        "rms_norm": of(treadle.rms_norm, x, (width,)),
        "rms_norm_backward": of(treadle.rms_norm_backward, x, x, (width,)),
        "hadamard": of(treadle.hadamard, x),
        "hadamard_pair": of(treadle.hadamard_pair, x, x),
        "hadamard_quantize": of(treadle.hadamard_quantize, x, dtype="int8"),
        "glu": of(treadle.glu, x),
        "glu_backward": of(treadle.glu_backward, (rows, width // 2), x),
        "gated": of(treadle.gated, x, x),
        "gated_backward": of(treadle.gated_backward, x, x, x),
    }


NAMES = list(sample_calls(None, 0, 0))


def explain(call):
    return treadle.explain(call.func, *call.args, **call.keywords)


def flattened(values):
    """The items of tuples and lists, however nested."""
    if not isinstance(values, tuple | list):
        return [values]
    return [item for value in values for item in flattened(value)]
