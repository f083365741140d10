"""The few steps that NumPy and PyTorch spell differently."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy array or a PyTorch tensor


def namespace(x: Array) -> Any:
    """The module whose functions work on `x`."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(x, torch.Tensor) else np


def dtype_name(dtype: object) -> str:
    """The name, such as "bfloat16", of a NumPy or PyTorch dtype."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return str(dtype).removeprefix("torch.")


def to_numpy(x: Array) -> Array:
    """`x` on the host. A bfloat16 tensor widens to float32, since NumPy has no such type."""
    if namespace(x) is np:
        return np.asarray(x)
    return (x.float() if dtype_name(x.dtype) == "bfloat16" else x).detach().cpu().numpy()


def moved(x: Array, like: Array) -> Array:
    """`x` in the framework and on the device of `like`."""
    xp = namespace(like)
    return to_numpy(x) if xp is np else xp.as_tensor(x, device=like.device)


def float64(x: Array, like: Array = None) -> Array:
    """`x` widened, and moved beside `like` if that is given."""
    wide = np.array(x, np.float64) if namespace(x) is np else x.detach().double()
    return wide if like is None else moved(wide, like)


def rounded(x: Array, dtype: str) -> Array:
    """The float64 array `x` with each element rounded to the nearest value of `dtype`."""
    xp = namespace(x)
    if xp is not np:
        return x.to(getattr(xp, dtype)).double()
    if dtype != "bfloat16":
        return x.astype(dtype).astype(np.float64)
    bits = x.astype(np.float32).view(np.uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), x, nearest_even.view(np.float32))


def by_groups(a: Array, b: Array) -> Array:
    """a @ b for [B, H, rows, n] and [B, Hk, n, columns], where H / Hk heads share one of b's."""
    batch, heads, rows, inner = a.shape
    folded = a.reshape(batch, b.shape[1], heads // max(b.shape[1], 1) * rows, inner)
    return (folded @ b).reshape(batch, heads, rows, b.shape[3])


def erfc(x: Array) -> Array:
    """The complementary error function, which NumPy lacks."""
    xp = namespace(x)
    return np.vectorize(math.erfc, otypes=[np.float64])(x) if xp is np else xp.erfc(x)
