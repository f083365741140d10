"""What `cache_append` should leave in a cache."""

from typing import Any

import numpy as np

from treadle._quantized import QuantizedKV

from .accuracy import Expected
from .arrays import Array, dtype_name, float64, moved, namespace, to_numpy
from .caches import GROUP, rotate, stored
from .formulas import rope

_LARGEST_CODE = {"int8": 127, "int4": 8, "fp8": 448}
_FLOAT32_NOISE = 1e-6  # of a head's largest value, from turning and rotating it


def _quantized(x: Array, cache: QuantizedKV) -> Expected:
    """Each element may move to its nearest code, under a scale that is rounded up to float16."""
    xp = namespace(x)
    noise = _FLOAT32_NOISE * GROUP**0.5 * xp.amax(abs(x), -1)[..., None, None]
    x = rotate(x) if cache.rotated else x
    sizes = abs(x).reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
    if cache.scales.dtype == xp.float32:
        step = abs(float64(cache.scales, x)).reshape(())
    else:
        step = xp.amax(sizes, -1)[..., None] / _LARGEST_CODE[cache.format] * (1 + 2**-10) + 2**-24

    if cache.format == "fp8":
        allowed = xp.maximum(sizes / 16, step / 1024)
    elif cache.format == "int4":  # which has no code +8
        allowed = xp.where(sizes > 7 * (step - 2**-24), step, step / 2)
    else:
        allowed = xp.broadcast_to(step / 2, sizes.shape)
    return Expected(x, (allowed + noise).reshape(x.shape), "float32")


def cache_append(
    k: Array, v: Array, k_cache: Array | QuantizedKV, v_cache: Array | QuantizedKV, **rotary: Any
) -> tuple[Expected, Expected]:
    """What to expect of `read_slots` of each cache, for finite values that do not saturate.

    The caches give only their formats. `rotary` is the arguments of `rope`, if keys are turned.
    """

    def unchanged(x: Array) -> Expected:
        return Expected(float64(x), namespace(x).zeros_like(float64(x)), dtype_name(x.dtype))

    def held_by(cache: Array | QuantizedKV, plain: Expected) -> Expected:
        return _quantized(plain.exact, cache) if isinstance(cache, QuantizedKV) else plain

    keys = rope(k, **rotary) if rotary else unchanged(k)
    return held_by(k_cache, keys), held_by(v_cache, unchanged(v))


def read_slots(cache: Array | QuantizedKV, slots: Array) -> Array:
    """float64 [*slots.shape, Hk, D] of what the slots hold, still rotated if the cache is."""
    values = cache.values if isinstance(cache, QuantizedKV) else cache
    places = np.divmod(to_numpy(slots).astype(np.int64), values.shape[1])
    return stored(cache, tuple(moved(place, values) for place in places))
