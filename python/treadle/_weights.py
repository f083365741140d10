"""Quantized weights, which `linear` and `gated_linear` take as their files hold them."""

import copy
import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from treadle import _native
from treadle._calls import call
from treadle._errors import DTypeError, Error, InvalidValueError, UnsupportedError
from treadle._frameworks import Array, dtype_name

_TILE = 16


class BlockType(NamedTuple):
    number: int
    """As GGUF files and the C interface give it."""
    weights: int
    bytes: int


class QuantizedWeight:
    """A layer's [N, K] weight: a `GgufWeight` or an `Exl3Weight`. Its arrays are not copied."""

    # The fields of the C struct: data, suh, svh, type, multiplier, N and K.
    _parts: tuple[Array, Array, Array, int, int, int, int]

    @property
    def shape(self) -> tuple[int, int]:
        """(N, K), as a `torch.nn.Linear`'s weight has."""
        return self._parts[5], self._parts[6]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._parts[:3] if array is not None)

    def map(self, change: Callable[[Array], Array]) -> Self:
        """The same weight in other arrays, such as copies, which `change` makes of each."""
        data, suh, svh = (None if x is None else change(x) for x in self._parts[:3])
        changed = copy.copy(self)
        changed._parts = data, suh, svh, *self._parts[3:]
        return changed

    def to(self, device: object) -> Self:
        """The weight on "cpu", "cuda", "cuda:1" or a torch.device. What moves becomes a tensor."""
        return self.map(lambda array: _moved(array, device))

    def dequantize(
        self,
        dtype: object = None,
        *,
        rotated: bool = False,
        out: Array | None = None,
        kernel: str | None = None,
    ) -> Array:
        """The dense [N, K] weight that gives the same layer, in float32 unless told otherwise.

        With `rotated`, an `Exl3Weight` gives its trellis's own values instead, padding included.
        """
        name = None if dtype is None else dtype_name(dtype)
        return call("dequantize", *self._parts, name, rotated, out, kernel)

    def _check(self, name: str) -> None:
        """Has the library plan a call, which reads no values."""
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return  # every call checks again
        try:
            _native.dequantize(*self._parts, None, False, None, (None,))
        except Error as error:
            raise type(error)(str(error).replace("dequantize: weight", name, 1)) from None


class GgufWeight(QuantizedWeight):
    """`blocks` is uint8 [N, the bytes of a row], and `type` is a key of `TYPES`.

    Errors call the weight `name`.
    """

    TYPES: ClassVar[dict[str, BlockType]] = {
        "Q8_0": BlockType(8, 32, 34),
        "Q4_0": BlockType(2, 32, 18),
        "Q5_0": BlockType(6, 32, 22),
        "Q4_K": BlockType(12, 256, 144),
        "Q5_K": BlockType(13, 256, 176),
        "Q6_K": BlockType(14, 256, 210),
    }

    def __init__(self, blocks: Array, type: str, *, name: str | None = None) -> None:
        name = name or "GgufWeight"
        _require_one_of(tuple(self.TYPES), type, f"{name} has type")
        block, (rows, row_bytes) = self.TYPES[type], _first_sizes(blocks)
        self._type = type
        self._parts = (
            blocks,
            None,
            None,
            block.number,
            0,
            rows,
            row_bytes // block.bytes * block.weights,
        )
        self._check(name)

    @property
    def blocks(self) -> Array:
        return self._parts[0]

    @property
    def type(self) -> str:
        return self._type

    def __repr__(self) -> str:
        return f"GgufWeight({self.type}, shape={self.shape})"


class Exl3Weight(QuantizedWeight):
    """`trellis` is int16 [Kp / 16, Np / 16, 16 * bits], `suh` float16 [Kp] and `svh` float16 [Np].

    Kp and Np are multiples of 128, and `shape` is (N, K) if those are smaller. `suh` and `svh`
    may also be an older file's `su` and `sv`: int16, with a sign in each bit. `multiplier` is the
    value of a file's `mcg` or `mul1`, if not the usual one. Errors call the weight `name`.
    """

    CODEBOOKS: ClassVar[tuple[str, ...]] = ("3inst", "mcg", "mul1")

    def __init__(
        self,
        trellis: Array,
        suh: Array,
        svh: Array,
        *,
        codebook: str = "3inst",
        multiplier: int | None = None,
        shape: tuple[int, int] | None = None,
        name: str | None = None,
    ) -> None:
        name = name or "Exl3Weight"
        _require_one_of(self.CODEBOOKS, codebook, f"{name} has codebook")
        if suh is None:  # by which the extension module would take it for a GGUF weight
            raise DTypeError(f"{name}.suh is a NoneType, but must be an array")
        tile_rows, tile_columns = _first_sizes(trellis)
        self._parts = (
            trellis,
            _unpacked(suh, tile_rows, f"{name}.su"),
            _unpacked(svh, tile_columns, f"{name}.sv"),
            self.CODEBOOKS.index(codebook),
            0 if multiplier is None else _unsigned(multiplier, name),
            *((tile_columns * _TILE, tile_rows * _TILE) if shape is None else _sizes(shape, name)),
        )
        self._check(name)

    @property
    def trellis(self) -> Array:
        return self._parts[0]

    @property
    def suh(self) -> Array:
        return self._parts[1]

    @property
    def svh(self) -> Array:
        return self._parts[2]

    @property
    def codebook(self) -> str:
        return self.CODEBOOKS[self._parts[3]]

    @property
    def multiplier(self) -> int | None:
        return self._parts[4] or None

    @property
    def bits(self) -> float:
        """For each weight."""
        return int(self.trellis.shape[2]) / _TILE

    def __repr__(self) -> str:
        return f"Exl3Weight({self.bits:g} bits, {self.codebook}, shape={self.shape})"


def parts_of_pair(w_gate: object, w_up: object) -> tuple[Any, ...]:
    if isinstance(w_gate, QuantizedWeight) and isinstance(w_up, QuantizedWeight):
        return w_gate._parts + w_up._parts
    raise DTypeError(
        f"gated_linear: w_gate is a {type(w_gate).__name__} and w_up a {type(w_up).__name__}, "
        "but both must be quantized, or neither"
    )


def _require_one_of(known: tuple[str, ...], given: object, subject: str) -> None:
    if given not in known:
        raise UnsupportedError(f"{subject} {given!r}, but must have one of {', '.join(known)}")


def _first_sizes(array: Array) -> tuple[int, int]:
    """From a bad array come some sizes, and then the library's own message."""
    sizes = [*getattr(array, "shape", ()), 0, 0]
    return sizes[0], sizes[1]


def _sizes(shape: Any, name: str) -> tuple[int, int]:
    try:
        rows, columns = (operator.index(size) for size in shape)
    except (TypeError, ValueError):
        rows = columns = 0
    if min(rows, columns) <= 0:
        raise InvalidValueError(f"{name} has shape {shape!r}, but must have two positive sizes")
    return rows, columns


def _unsigned(multiplier: Any, name: str) -> int:
    """Files hold it as an int32."""
    if (
        not hasattr(multiplier, "__index__")
        or not -(2**31) <= int(multiplier) < 2**32
        or not multiplier
    ):
        raise InvalidValueError(
            f"{name} has multiplier {multiplier!r}, but must have an integer of 32 bits, and not 0"
        )
    return int(multiplier) % 2**32


def _unpacked(words: Array, count: int, name: str) -> Array:
    """Entry 16 w + b is -1 where bit b of word w is set, and otherwise 1."""
    if dtype_name(getattr(words, "dtype", None)) != "int16":
        return words
    if tuple(words.shape) != (count,):
        raise InvalidValueError(f"{name} has shape {list(words.shape)}, but must have [{count}]")
    if hasattr(words, "__array_namespace__"):
        xp = words.__array_namespace__()
    else:
        xp = sys.modules["torch" if _is_tensor(words) else type(words).__module__.partition(".")[0]]
    signs = xp.stack([1 - 2 * (words >> bit & 1) for bit in range(_TILE)], -1).reshape(-1)
    return xp.asarray(signs, dtype=xp.float16)


def _is_tensor(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _moved(array: Array, device: object) -> Array:
    is_numpy = hasattr(array, "__array_interface__")
    if is_numpy and str(device) == "cpu":
        return array

    import torch

    target = torch.device(str(device))
    if is_numpy:  # a file's map is read-only, which a tensor cannot be
        return torch.tensor(array, device=target)
    return (array if _is_tensor(array) else torch.from_dlpack(array)).to(target)
