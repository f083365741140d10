"""The description of a quantized cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle._frameworks import Array


@dataclass(frozen=True, eq=False)
class QuantizedKV:
    """Keys or values [..., D] in 8 or 4 bits. A channel is its code times its scale.

    | `format` | `values`                          | Code                                       |
    | "int8"   | int8 [..., D]                     | the value                                  |
    | "int4"   | uint8 [..., D / 2]                | the nibble less 8; even channels are low   |
    | "fp8"    | float8_e4m3fn or uint8 [..., D]   | the value, in e4m3                         |

    `scales` is float16 [..., D / 32], one for each group of 32 channels. "fp8" also takes one
    float32 element for the whole array. If `rotated`, each group holds its orthonormal Hadamard
    transform, which `attention` undoes.
    """

    values: Array
    scales: Array
    format: str
    rotated: bool = False


def map_parts(cache: Array | QuantizedKV, change: Callable[[Array], Array]) -> Array | QuantizedKV:
    """Applies `change` to a plain cache, or to the values and the scales of a quantized one."""
    if isinstance(cache, QuantizedKV):
        return replace(cache, values=change(cache.values), scales=change(cache.scales))
    return change(cache)
