"""Quantized caches as their byte layout reads, and a quantizer to make them."""

import math

import numpy as np

from treadle._quantized import QuantizedKV

from .arrays import Array, float64, moved, namespace

GROUP = 32

_ROTATION = np.array(
    [[(-1) ** (i & j).bit_count() for j in range(GROUP)] for i in range(GROUP)]
) / math.sqrt(GROUP)

# What the bytes 0 to 126 mean in e4m3. 127 is NaN, and the top bit is the sign.
_E4M3_MAGNITUDES = np.array(
    [(byte % 8 + 8 * (byte >= 8)) * 2.0 ** (max(byte // 8, 1) - 10) for byte in range(127)]
)
_E4M3 = np.concatenate([_E4M3_MAGNITUDES, [math.nan], -_E4M3_MAGNITUDES, [math.nan]])


def _grouped(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)


def rotate(x: Array) -> Array:
    """Each group of the float64 array `x` times H / sqrt(32), which is its own inverse."""
    return (_grouped(x) @ moved(_ROTATION, x)).reshape(x.shape)


def head_dim(cache: Array | QuantizedKV) -> int:
    if not isinstance(cache, QuantizedKV):
        return int(cache.shape[-1])
    return int(cache.values.shape[-1]) * (2 if cache.format == "int4" else 1)


def is_rotated(cache: Array | QuantizedKV) -> bool:
    return isinstance(cache, QuantizedKV) and cache.rotated


def stored(cache: Array | QuantizedKV, index: object = ...) -> Array:
    """float64 of `cache[index]`, still rotated if the cache is. `index` leaves the last axis."""
    if not isinstance(cache, QuantizedKV):
        return float64(cache[index])
    xp = namespace(cache.values)
    if cache.format == "int8":
        codes = float64(cache.values[index])
    elif cache.format == "int4":
        pairs = cache.values[index]
        codes = float64(xp.stack([pairs & 15, pairs >> 4], -1)) - 8
        codes = codes.reshape(*pairs.shape[:-1], head_dim(cache))
    else:
        bits = cache.values.view(xp.uint8)[index]
        codes = moved(_E4M3, bits)[xp.asarray(bits, dtype=xp.int64, device=bits.device)]
    if cache.scales.dtype == xp.float32:
        return codes * float64(cache.scales).reshape(())
    with np.errstate(invalid="ignore"):
        return (_grouped(codes) * float64(cache.scales[index])[..., None]).reshape(codes.shape)


def dequantize(cache: QuantizedKV) -> Array:
    """The float64 keys or values that a cache stands for, with its rotation undone."""
    return rotate(stored(cache)) if cache.rotated else stored(cache)


def quantize(
    x: Array, format: str, *, rotated: bool = False, scale: float | None = None
) -> QuantizedKV:
    """A cache of NumPy arrays near the finite array `x`. `scale` is one for all of "fp8".

    A group's largest magnitude becomes the largest code: 127, 448, or in "int4" -8, for which the
    scale takes either sign.
    """
    groups = _grouped(rotate(float64(x)) if rotated else float64(x))
    if scale is None:
        peaks = np.take_along_axis(groups, abs(groups).argmax(-1)[..., None], -1)[..., 0]
        steps = {"int8": abs(peaks) / 127, "int4": peaks / -8, "fp8": abs(peaks) / 448}[format]
        scales = steps.astype(np.float16)
    else:
        scales = np.array([scale], np.float32)
    codes = (groups / np.where(scales == 0, 1, scales)[..., None]).reshape(x.shape)

    if format == "int8":
        values = np.rint(codes).clip(-127, 127).astype(np.int8)
    elif format == "int4":
        nibbles = (np.rint(codes).clip(-8, 7) + 8).astype(np.uint8)
        values = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    else:
        middles = (_E4M3_MAGNITUDES[1:] + _E4M3_MAGNITUDES[:-1]) / 2
        below, above = (np.searchsorted(middles, abs(codes), side) for side in ("left", "right"))
        nearest_even = np.where(below % 2 == 0, below, above)
        values = (nearest_even + 128 * np.signbit(codes)).astype(np.uint8)
    return QuantizedKV(values, scales, format, rotated)
