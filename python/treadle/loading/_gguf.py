"""GGUF files, through the `gguf` package."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from treadle._errors import Error, InvalidValueError, UnsupportedError
from treadle._frameworks import Array, numpy_dtype
from treadle._weights import GgufWeight
from treadle.loading._checkpoint import (
    Checkpoint,
    Weight,
    check_new,
    check_within_file,
    import_extra,
)


class GgufCheckpoint(Checkpoint):
    """A mapped GGUF file, or all the parts of a split one. On the CPU nothing is copied."""

    def __init__(self, path: str | os.PathLike[str], *, device: object = None) -> None:
        path = Path(path)
        readers = {part: _open(part) for part in _parts(path)}
        self._fields = next(iter(readers.values())).fields
        self._tensors: dict[str, Any] = {}
        for part, reader in readers.items():
            tensors = {tensor.name: tensor for tensor in reader.tensors}
            check_new(part, tensors, self._tensors)
            self._tensors |= tensors
        super().__init__(path, device, self._tensors.keys())

    def metadata(self, key: str, default: Any = None) -> Any:
        """The value of a key such as "general.architecture"."""
        return self._fields[key].contents() if key in self._fields else default

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, with its rows first, without reading it."""
        self._check_name(name)
        return tuple(self._tensors[name].shape[::-1].tolist())

    def _read(self, name: str) -> Weight:
        tensor = self._tensors[name]
        type, data = tensor.tensor_type.name, np.asarray(tensor.data)
        if type == "BF16":  # which the package gives as bytes
            return self._placed(data).view(self._bfloat16())
        if data.dtype == np.uint8:
            return GgufWeight(self._placed(data), type, name=f"{self.path}: {name}")
        return self._placed(data)

    def _placed(self, data: Array) -> Array:
        if self.device is None:
            return data
        return import_extra("torch", self.path).from_numpy(data).to(self.device)

    def _bfloat16(self) -> Any:
        if self.device is None:
            return numpy_dtype("bfloat16")
        return import_extra("torch", self.path).bfloat16


def _parts(path: Path) -> list[Path]:
    """The files of a model that is split as llama.cpp splits them, or else `path` alone."""
    if not (match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    stem, count = match.groups()
    numbers = range(1, max(int(count), 1) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise InvalidValueError(f"{path}: it starts with {magic!r}, so it is no GGUF file")
    gguf = import_extra("gguf", path)

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        """The package's own errors name neither the tensor nor the cause."""

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            for field in fields:
                _check_tensor(gguf, path, int(start), field)
            super()._build_tensors(start, fields)

    try:
        reader = Reader(path, "c")  # copy on write, since PyTorch has no read-only tensors
    except Error:
        raise
    except (ValueError, IndexError, KeyError) as error:
        raise InvalidValueError(f"{path}: its header is truncated or damaged ({error})") from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise UnsupportedError(f"{path}: it is big-endian, but must be little-endian")
    return reader


def _check_tensor(gguf: Any, path: Path, start: int, field: Any) -> None:
    sizes, (number,), (offset,) = (part.tolist() for part in field.parts[-3:])
    if number not in gguf.GGML_QUANT_SIZES:
        raise UnsupportedError(
            f"{path}: {field.name} has type number {number}, which the gguf package does not know"
        )
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[number]
    if sizes and sizes[0] % block_weights:
        raise InvalidValueError(
            f"{path}: {field.name} has rows of {sizes[0]} weights, but must have whole "
            f"{gguf.GGMLQuantizationType(number).name} blocks of {block_weights}"
        )
    end = start + offset + math.prod(sizes) // block_weights * block_bytes
    check_within_file(path, field.name, end)
