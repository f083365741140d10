"""Runs every GPU kernel on awkward shapes, and compares its results with the CPU's.

This is the program to give compute-sanitizer: each array is an allocation of its own, whose bounds
the sanitizer knows, and unlike the test suite it starts quickly under it. It needs CuPy.

    sanitize.py [PATTERN [SHARE]]

PATTERN keeps the kernels whose "operation:kernel" matches, as in "*:sm80_*". SHARE, from "1/4" to
"4/4", keeps every fourth call, so that several processes can split a slow tool's work.

It ends by naming the kernels that ran, and those that match but that no call here reaches.
"""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain, islice
from typing import Any

import cupy
import numpy as np

import treadle
from treadle._inspection import OPERATIONS
from treadle.reference import dequantize, quantize
from treadle.reference.weights import random_exl3, random_gguf

Call = tuple[str, list[Any], dict[str, Any]]

RANDOM = np.random.default_rng(0)
TOLERANCE = 4e-3  # of the largest result; a few roundings of float16
INT8_TOLERANCE = 1 / 127 + TOLERANCE  # a value near a tie may take either code

# These kernels read what a product has stored by TMA, which initcheck takes for unwritten. They get
# memory full of NaN, so that the comparison finds any read of what truly is.
CHAINS = ("cublaslt", "_staged", "_two_step", "_expanded")


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape).astype(np.float16)


def option_calls(q: Any, k: Any, v: Any) -> Iterator[Call]:
    queries, keys = q.shape[1], k.shape[1]
    padded = {
        "q_lengths": np.array([queries, 70], np.int32),
        "kv_lengths": np.array([130, keys], np.int32),
        "kv_starts": np.array([0, 37], np.int32),
    }
    yield "attention", [q, k, v], {"window": (90, 5), "sinks": normal(4), **padded}
    blocks = RANDOM.random((4, -(-queries // 100), -(-keys // 130))) < 0.6
    sparse = {"block_mask": blocks, "block_size": (100, 130), "dropout": 0.2, "seed": 1}
    yield "attention", [q, k, v], {"softcap": 9.0, "alibi_slopes": normal(4) / 64, **sparse}
    yield "attention", [q, k, v], {"dropout": 0.2, "seed": 1, "k_offset": 5}
    yield "attention", [q, k, v], {"out_dtype": "float32"}
    for width in (256, keys):  # read in chunks, and singly
        dense = {"bias": normal(queries, width), "mask": RANDOM.random((queries, width)) < 0.8}
        yield "attention", [q, k[:, :width], v[:, :width]], dense


def attention_calls() -> Iterator[Call]:
    for size in (24, 80, 128, 256):
        q, k, v = normal(2, 333, 4, size), normal(2, 271, 2, size), normal(2, 271, 2, size)
        k[:, 200] *= 20  # outgrows the maxima so far
        yield "attention", [q, k, v], {}
        yield "attention", [q, k, v], {"causal": True}
        offsets = {
            "cu_seqlens_q": np.array([3, 3, 70, 71, 333], np.int32),
            "cu_seqlens_k": np.array([0, 9, 9, 140, 271], np.int32),
        }
        yield "attention", [q[0], k[0], v[0]], {"causal": True, **offsets}
        yield from option_calls(q, k, v)
    yield "attention", [normal(1, 70, 2, 59), normal(1, 90, 1, 59), normal(1, 90, 1, 111)], {}
    yield "attention", [normal(1, 70, 1, 512) for _ in range(3)], {"causal": True}
    yield "attention", [normal(70, 5, 9, 32) for _ in range(3)], {}  # more tiles than blocks


def backward_calls() -> Iterator[Call]:
    """Of attention's calls, most of them also deterministic and with a gradient of lse."""
    narrow = "attention", [normal(1, 333, 2, 64) for _ in "qkv"], {"causal": True}
    for _, arrays, options in chain([narrow], attention_calls()):
        out, lse = treadle.attention(*arrays, return_lse=True, **options)
        saved = [normal(*out.shape).astype(out.dtype), *arrays, out, lse]
        wanted = {f"return_d_{name}": name in options for name in ("bias", "sinks")}
        yield "attention_backward", saved, options | wanted
        if not options.keys() & {"dropout", "out_dtype"}:
            repeated = {"deterministic": True, "d_lse": normal(*lse.shape).astype(np.float32)}
            yield "attention_backward", saved, options | wanted | repeated


def cache_calls() -> Iterator[Call]:
    """Sequences that end with the table, in a cache whose first and last pages are in use."""
    queries, keys = [1, 0, 4, 16, 150, 1], np.array([700, 9, 0, 65, 200, 768], np.int32)
    offsets = np.cumsum([0, *queries], dtype=np.int32)
    for size, page_size in ((64, 1), (96, 24), (128, 16), (256, 256)):
        table = RANDOM.permutation(6 * 768 // page_size).astype(np.int32).reshape(6, -1)
        table[0, 0], table[-1, -1], table[2] = 0, table.size - 1, -1
        q, k, v = (
            normal(offsets[-1], 8, size),
            *(normal(table.size, page_size, 2, size) for _ in "kv"),
        )
        paged = {"page_table": table, "kv_lengths": keys, "causal": True}
        mixed = {"cu_seqlens_q": offsets, **paged}
        yield "attention", [q, k, v], mixed
        yield "attention", [q, k, v], {"batch_invariant": True, "window": (90, 0), **mixed}
        yield "attention", [q, k, v], {"softcap": 9.0, "bias": normal(150, 768), **mixed}
        yield "attention", [q[:6, None], k, v], {"num_splits": 5, **paged}
        for name in ("int8", "int4", "fp8"):
            yield "attention", [q, *(quantize(x, name, rotated=True) for x in (k, v))], mixed
        yield "attention", [q[:6, None], quantize(k, "fp8", scale=0.02), v], paged
        dense = [x.reshape(6, 768, 2, size)[:, :333].copy() for x in (k, v)]
        yield "attention", [q[:6, None], *dense], {}
        yield "attention", [q[:6, None], *(quantize(x, "int4") for x in dense)], {}


def append_calls() -> Iterator[Call]:
    """Into the first and the last slot, among others."""
    k, v, slots = normal(5, 3, 96), normal(5, 3, 32), np.array([20, -1, 0, 7, 6], np.int32)
    plain = [normal(7, 3, *x.shape[1:]) for x in (k, v)]
    formats = [[quantize(x, name, rotated=True) for x in plain] for name in ("int8", "int4", "fp8")]
    rotary = {"q": normal(5, 6, 96), "cos": normal(5, 40), "sin": normal(5, 40)}
    for caches in (plain, *formats, [quantize(x, "fp8", scale=0.05) for x in plain]):
        for interleaved in (False, True):
            yield "cache_append", [k, v, *caches, slots], {"interleaved": interleaved, **rotary}


def matmul_calls() -> Iterator[Call]:
    for rows, depth, columns in ((1, 64, 72), (67, 33, 5), (130, 136, 72)):
        a, b = normal(6, rows, depth), normal(2, depth, columns)
        yield "matmul", [a, b], {}
        epilogue = {"alpha": 0.1, "beta": 2.0, "bias": normal(columns), "activation": "silu"}
        yield "matmul", [a[0], b[0]], {"out": normal(rows, columns), **epilogue}
        yield "linear", [a[0], normal(columns, depth), normal(columns)], {}
    for queries in (1, 5):  # K.Q and P.V of grouped heads
        cache = normal(2, 264, 128)
        yield "matmul", [normal(8, queries, 128), cache.swapaxes(1, 2)], {}
        yield "matmul", [normal(8, queries, 264), cache], {}
    many = [normal(140, 72, 64), normal(140, 24, 64).swapaxes(1, 2)]  # more tiles than blocks
    yield "matmul", many, {}
    yield "matmul", [normal(21, 520), normal(520, 1)], {}  # one column


def linear_calls() -> Iterator[Call]:
    """Every count of row tiles, with sums that outlast a ring of stages or that blocks share."""
    for rows, outputs, depth in (
        (1, 40, 4160),
        (1, 37, 1096),
        (1, 1, 520),
        (7, 136, 576),
        (13, 72, 200),
        (29, 40, 1088),
        (61, 72, 576),
        (100, 136, 328),
        (136, 264, 584),
    ):
        x, weight = normal(rows, depth) / 16, normal(2 * outputs, depth)
        halves = weight[:outputs], weight[outputs:]
        yield "linear", [x, halves[0]], {}
        yield "gated_linear", [x, *halves], {}
        if rows in (1, 7, 29, 136):
            wide = x.astype(np.float32)
            yield "linear", [x, halves[0], normal(outputs)], {"out_dtype": "float32"}
            yield "linear", [wide, halves[0]], {}
            yield "linear", [wide, halves[0]], {"precision": "narrow"}
            yield "gated_linear", [wide, *halves], {"activation": "gelu"}
    yield "gated_linear", [normal(3, 33), normal(5, 33), normal(5, 33)], {}
    for precision in ("exact", "tf32"):
        floats = [normal(rows, 72).astype(np.float32) for rows in (70, 40)]
        yield "linear", floats, {"precision": precision}


def hadamard_calls() -> Iterator[Call]:
    for block in (2, 32, 128, 1024, 12, 96, 2048, 5120, 8192, 14336, 32768):
        x = normal(7, 3 * block) if block <= 1024 else normal(2, block)
        pre, post = normal(2, x.shape[1])
        yield "hadamard", [x], {"block": block}
        yield "hadamard", [x], {"block": block, "pre": pre, "post": post}
        yield "hadamard_quantize", [x], {"dtype": "int8", "block": block}
        if block in (128, 5120):
            yield "hadamard", [x], {"block": block, "post": post, "transpose": True}
            yield "hadamard_quantize", [x], {"dtype": "int8", "block": block, "pre": pre}
            yield "hadamard_pair", [x, x[:1]], {"block": block}
            yield "hadamard", [x.astype(np.float32)], {"block": block}
    for order, block in ((4, 4), (40, 640), (172, 11008)):
        signs = RANDOM.choice([-1, 1], (order, order)).astype(np.float16)
        yield "hadamard", [normal(2, block)], {"base": signs}


def quantized_calls() -> Iterator[Call]:
    """Each kind of weight, at sizes that leave ragged tiles, and sums that outlast a ring."""
    sizes = (1, 40, 4352), (7, 136, 768), (16, 24, 24576), (29, 72, 1024), (150, 136, 512)
    makers: list[Callable[[int, int], Any]] = [
        *(partial(random_gguf, RANDOM, kind) for kind in treadle.GgufWeight.TYPES),
        partial(random_exl3, RANDOM, bits=4),
        partial(random_exl3, RANDOM, bits=2.5, codebook="mcg"),
        partial(random_exl3, RANDOM, bits=7, codebook="mul1"),
    ]
    for make in makers:
        for rows, outputs, depth in sizes:
            x, gate, up = normal(rows, depth), make(outputs, depth), make(outputs, depth)
            yield "quantized_linear", [x, gate, normal(outputs)], {}
            if rows in (7, 150):
                yield "quantized_gated_linear", [x, gate, up], {}
                yield "quantized_linear", [x.astype(np.float32), gate], {}
        yield "dequantize", [gate], {}
    for rows in (3, 150):
        yield "quantized_linear", [normal(rows, 96), random_gguf(RANDOM, "Q4_0", 5, 96)], {}
        yield "quantized_linear", [normal(rows, 130), random_exl3(RANDOM, 5, 130)], {}
    yield "dequantize", [random_exl3(RANDOM, 5, 130)], {"rotated": True}


def norm_calls() -> Iterator[Call]:
    for rows, width in ((9, 3), (9, 136), (3, 4096), (2, 4099), (2, 40000)):
        arrays = [normal(rows, width), normal(width)]
        yield "rms_norm", arrays, {}
        for dtype in (np.float16, np.float32):
            yield "rms_norm", arrays, {"residual": normal(rows, width).astype(dtype)}


def other_calls() -> Iterator[Call]:
    yield "attention_probs", [normal(2, 33, 4, 24), normal(2, 71, 2, 24)], {"causal": True}
    yield "rope", [normal(2, 33, 3, 40), normal(33, 16), normal(33, 16)], {}
    for size in (7, 64):
        lses = normal(3, 2, 4, 33).astype(np.float32)
        yield "merge_attention", [normal(3, 2, 33, 4, size), lses], {}
    for width in (3, 40, 1032):
        yield "gated", [normal(7, width), normal(7, width)], {}
        yield "glu", [normal(7, 2 * width)], {"gate": "even"}
        yield "glu", [normal(6, width)], {"dim": 0}


def gradient_calls() -> Iterator[Call]:
    for rows, width in ((9, 3), (20000, 136), (1100, 1024), (3, 8192), (2, 4099), (2, 40000)):
        d_out, x, weight = normal(rows, width), normal(rows, width), normal(width)
        yield "rms_norm_backward", [d_out, x, weight], {}
        wide = x.astype(np.float32)
        yield "rms_norm_backward", [d_out, wide, weight], {"d_residual": wide}
    yield "rope_backward", [normal(2, 33, 3, 40), normal(33, 16), normal(33, 16)], {}
    for parts, size in ((2, 7), (7, 64)):
        outs, lses = normal(parts, 2, 33, 4, size), normal(parts, 2, 4, 33).astype(np.float32)
        lses[0, :, :, :5] = -np.inf
        yield "merge_attention_backward", [outs[0], outs, lses], {"d_lse": lses[1]}
    for width in (3, 40, 1032):
        yield "gated_backward", [normal(7, width) for _ in range(3)], {}
        yield "gated_backward", [normal(7, width) for _ in range(2)], {"activation": "gelu"}
        yield "glu_backward", [normal(7, width), normal(7, 2 * width)], {"gate": "even"}
        yield "glu_backward", [normal(3, width), normal(6, width)], {"dim": 0}


def to_gpu(value: Any) -> Any:
    if isinstance(value, treadle.GgufWeight | treadle.Exl3Weight):
        return value.map(to_gpu)
    if isinstance(value, treadle.QuantizedKV):
        return replace(value, values=to_gpu(value.values), scales=to_gpu(value.scales))
    if not isinstance(value, np.ndarray):
        return value
    if value.ndim > 1 and value.strides[-1] > value.strides[-2] == value.itemsize:
        return cupy.asarray(value.swapaxes(-1, -2)).swapaxes(-1, -2)  # stays transposed
    return cupy.asarray(value)


def to_host(value: Any) -> Any:
    if isinstance(value, treadle.QuantizedKV):
        return dequantize(
            replace(value, values=to_host(value.values), scales=to_host(value.scales))
        )
    return cupy.asnumpy(value)


def allocate_nans(size: int) -> Any:
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    memory.memset(0xFF, size)
    return memory


def result_of(name: str, arrays: list[Any], options: dict[str, Any]) -> Any:
    """The first output, or all that a call writes. It writes to copies of its arguments."""
    if name == "cache_append" or options.keys() & {"out", "residual"}:
        arrays, options = deepcopy((arrays, options))
    result = OPERATIONS[name](*arrays, **options)
    if name == "cache_append":
        outputs = [*arrays[2:4], options["q"]]
    elif name == "hadamard_quantize":
        values, scales = map(to_host, result)
        outputs = [values.reshape(*scales.shape, -1) * scales[..., None]]
    elif name == "merge_attention_backward":
        outputs = [*result[0], *result[1]]
    elif name == "hadamard_pair" or (name.endswith("_backward") and isinstance(result, tuple)):
        outputs = result
    elif "residual" in options:
        outputs = [result, options["residual"]]
    else:
        outputs = [result[0] if isinstance(result, tuple) else result]
    return np.concatenate([to_host(x).ravel() for x in outputs], dtype=np.float32)


def failures(call: Call, wanted: set[str], ran: set[str]) -> Iterator[str]:
    """Runs the `wanted` kernels that accept a call, and adds them to `ran`."""
    name, arrays, options = call
    if not any(label.startswith(f"{name}:") for label in wanted):
        return
    gpu_arrays = [to_gpu(array) for array in arrays]
    gpu_options = {key: to_gpu(value) for key, value in options.items()}
    refusals = treadle.explain(name, *gpu_arrays, **gpu_options).refusals
    kernels = [k for k, refusal in refusals.items() if refusal is None and f"{name}:{k}" in wanted]
    if not kernels:
        return
    expected = result_of(*call)
    tolerance = INT8_TOLERANCE if name == "hadamard_quantize" else TOLERANCE
    for kernel in kernels:
        with cupy.cuda.using_allocator(allocate_nans if kernel.endswith(CHAINS) else None):
            result = result_of(name, gpu_arrays, gpu_options | {"kernel": kernel})
        ran.add(f"{name}:{kernel}")
        if not np.abs(result - expected).max() <= tolerance * np.abs(expected).max():
            yield f"{kernel} differs from the CPU: {name} {arrays[0].shape} {list(options)}"


def main(pattern: str = "*", share: str = "1/1") -> int:
    cupy.cuda.set_allocator(None)
    known = (f"{name}:{kernel}" for name in OPERATIONS for kernel in treadle.kernels(name, "cuda"))
    wanted = {label for label in known if fnmatch(label, pattern)}
    ran, wrong = set(), 0
    own, shares = map(int, share.split("/"))
    calls = chain(
        attention_calls(),
        backward_calls(),
        cache_calls(),
        append_calls(),
        matmul_calls(),
        linear_calls(),
        quantized_calls(),
        hadamard_calls(),
        norm_calls(),
        other_calls(),
        gradient_calls(),
    )
    try:
        for call in islice(calls, own - 1, None, shares):
            for failure in failures(call, wanted, ran):
                print(failure, flush=True)
                wrong += 1
    finally:  # racecheck is slow enough to be interrupted
        print("ran", *sorted(ran), flush=True)
    if missed := wanted - ran:
        print("not reached", *sorted(missed))
    return 1 if wrong or not ran else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
