"""Quantized weights as their formats define them, and random ones for tests and benchmarks."""

import functools
from collections.abc import Callable

import numpy as np

from treadle._weights import Exl3Weight, GgufWeight, QuantizedWeight

from .accuracy import Expected, Rounding, expect
from .arrays import Array, float64, moved, to_numpy

_RUN = 128
_USUAL_MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}

# Where a block's float16 numbers lie, and about the deviation of its weights if they are all 1.
_SCALES = {
    "Q8_0": ((0,), 74),
    "Q4_0": ((0,), 4.6),
    "Q5_0": ((0,), 9.2),
    "Q4_K": ((0, 2), 260),
    "Q5_K": ((0, 2), 530),
    "Q6_K": ((208,), 1370),
}


def _float16_at(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _fields(packed: Array, run: int, width: int) -> Array:
    """Of each `run` bytes: the lowest `width` bits of every byte, then the next, and so on."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), packed.shape[1] // run, 1, run) >> shifts & 2**width - 1
    return fields.reshape(len(packed), packed.shape[1] * len(shifts)).astype(np.float32)


def _with_minimums(blocks: Array, codes: Array) -> Array:
    first, second, third = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first % 64, third % 16 + first // 64 * 16]) * _float16_at(blocks, 0)
    minimums = np.hstack([second % 64, third // 16 + second // 64 * 16]) * _float16_at(blocks, 2)
    return scales.repeat(32, 1) * codes - minimums.repeat(32, 1)


def _q6_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, :128], 64, 4) + 16 * _fields(blocks[:, 128:192], 32, 2) - 32
    return (_float16_at(blocks, 208) * blocks[:, 192:208].view(np.int8)).repeat(16, 1) * codes


_DECODERS: dict[str, Callable[[Array], Array]] = {
    "Q8_0": lambda b: _float16_at(b, 0) * b[:, 2:].view(np.int8),
    "Q4_0": lambda b: _float16_at(b, 0) * (_fields(b[:, 2:], 16, 4) - 8),
    "Q5_0": lambda b: (
        _float16_at(b, 0) * (_fields(b[:, 6:], 16, 4) + 16 * _fields(b[:, 2:6], 1, 1) - 16)
    ),
    "Q4_K": lambda b: _with_minimums(b, _fields(b[:, 16:], 32, 4)),
    "Q5_K": lambda b: _with_minimums(
        b, _fields(b[:, 48:], 32, 4) + 16 * _fields(b[:, 16:48], 32, 1)
    ),
    "Q6_K": _q6_k,
}


@functools.lru_cache(maxsize=8)
def _codebook(name: str, multiplier: int) -> Array:
    """The float16 value of each state."""
    u = np.arange(2**16, dtype=np.uint32) * np.uint32(multiplier)
    if name == "mul1":
        sums = u.view(np.uint8).reshape(-1, 4).sum(1)
        return ((1024 + sums) * 887 / 131072 - 1329 / 128).astype(np.float16)
    u += np.uint32(64248484 if name == "3inst" else 0)
    halves = (u & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).reshape(-1, 2)
    return halves.sum(1, dtype=np.float64).astype(np.float16)


def states(trellis: Array) -> Array:
    """The 256 states of each tile along the last axis."""
    ring = np.ascontiguousarray(trellis).view("<u4").astype(">u4").view(np.uint8).astype(np.uint32)
    ends = np.arange(1, 257) * trellis.shape[-1] // 16
    last = (ends - 1) // 8
    three_bytes = ring[..., last - 2] << 16 | ring[..., last - 1] << 8 | ring[..., last]
    return three_bytes >> (-ends % 8).astype(np.uint32) & 0xFFFF


def rotated(weight: Exl3Weight) -> Array:
    """Z transposed, with its padding, as a float16 NumPy array."""
    multiplier = weight.multiplier or _USUAL_MULTIPLIERS[weight.codebook]
    values = _codebook(weight.codebook, multiplier)[states(to_numpy(weight.trellis))]
    rows, columns, _ = values.shape
    # The axes after the tile's own are the bits of a state's number, from the highest.
    t7, t6, t5, t4, t3, t2, t1, t0 = range(2, 10)
    by_bits = values.reshape(rows, columns, *[2] * 8).transpose(
        1, t2, t7, t6, t5, 0, t1, t4, t3, t0
    )
    return by_bits.reshape(16 * columns, 16 * rows)


@functools.cache
def _hadamard() -> Array:
    return functools.reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 7) / _RUN**0.5


def _rotate(x: Array) -> Array:
    return (x.reshape(-1, _RUN) @ moved(_hadamard(), x)).reshape(x.shape)


def dense(weight: QuantizedWeight) -> Array:
    """The [N, K] weight that gives the same layer, as a float64 NumPy array."""
    if isinstance(weight, GgufWeight):
        blocks = np.ascontiguousarray(to_numpy(weight.blocks))
        with np.errstate(invalid="ignore"):
            values = _DECODERS[weight.type](blocks.reshape(-1, weight.TYPES[weight.type].bytes))
        return values.astype(np.float64).reshape(weight.shape)
    assert isinstance(weight, Exl3Weight)
    suh, svh = (float64(to_numpy(x)) for x in (weight.suh, weight.svh))
    whole = (_rotate((_rotate(float64(rotated(weight))) * suh).T) * svh).T
    return whole[: weight.shape[0], : weight.shape[1]]


def dequantize(weight: QuantizedWeight, dtype: str = "float32") -> Expected:
    """`dense`, rounded once."""
    values = dense(weight)
    return expect(lambda step: step(values), dtype)


def projection(x: Array, weight: QuantizedWeight) -> Callable[[Rounding], Array]:
    """The formula of x @ weight.T for float64 rows, with the steps that a kernel may round."""
    if not isinstance(weight, Exl3Weight):
        values = moved(dense(weight), x)
        return lambda step: step(x @ step(values).T)

    outputs, inputs = weight.shape
    values, suh, svh = (float64(part, x) for part in (rotated(weight), weight.suh, weight.svh))
    padded = moved(np.zeros((len(x), len(suh))), x)
    padded[:, :inputs] = x * suh[:inputs]

    def formula(step: Rounding) -> Array:
        sums = step(step(_rotate(step(padded))) @ step(values).T)
        return step(step(_rotate(sums)) * svh)[:, :outputs]

    return formula


def random_gguf(random: np.random.Generator, type: str, n: int, k: int) -> GgufWeight:
    """Any codes, under scales of either sign that give products a deviation of about 1."""
    block, (places, deviation) = GgufWeight.TYPES[type], _SCALES[type]
    count = n * k // block.weights
    blocks = np.frombuffer(bytearray(random.bytes(count * block.bytes)), np.uint8)
    blocks = blocks.reshape(count, block.bytes)
    signs = random.choice([-1, 1], (count, 1))
    # A minimum's unit is about the mean code times the scale's, which centres the weights.
    for at, unit in zip(places, (1, 16 if type == "Q5_K" else 8), strict=False):
        scales = signs * random.uniform(0.5, 1.5, (count, 1)) * unit / (deviation * k**0.5)
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return GgufWeight(blocks.reshape(n, k // block.weights * block.bytes), type)


def random_exl3(
    random: np.random.Generator,
    n: int,
    k: int,
    bits: float = 4,
    codebook: str = "3inst",
    multiplier: int | None = None,
) -> Exl3Weight:
    """Any trellis, between multipliers that give products a deviation of about 1."""
    padded_n, padded_k = (-(-size // _RUN) * _RUN for size in (n, k))
    shape = padded_k // 16, padded_n // 16, int(16 * bits)
    trellis = np.frombuffer(bytearray(random.bytes(2 * int(np.prod(shape)))), np.int16)
    suh, svh = (
        (random.choice([-1, 1], size) * random.uniform(0.5, 1.5, size) * scale).astype(np.float16)
        for size, scale in ((padded_k, k**-0.5), (padded_n, 0.75))
    )
    return Exl3Weight(
        trellis.reshape(shape), suh, svh, codebook=codebook, multiplier=multiplier, shape=(n, k)
    )
