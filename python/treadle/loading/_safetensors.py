"""Safetensors files, through the `safetensors` package, and the EXL3 layers in them."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._errors import InvalidValueError, UnsupportedError
from treadle._frameworks import Array, dtype_name, numpy_dtype
from treadle._weights import Exl3Weight
from treadle.loading._checkpoint import (
    Checkpoint,
    Layer,
    check_new,
    check_within_file,
    import_extra,
)

_CODEBOOKS = ("mcg", "mul1")  # a layer with neither tensor has the codebook "3inst"
_EXL3_SUFFIXES = {"trellis", "suh", "svh", "su", "sv", "bias", *_CODEBOOKS}
_LENGTH_BYTES = 8  # a file starts with the length of its header


class SafetensorsCheckpoint(Checkpoint):
    """A safetensors file, or all those in a folder."""

    def __init__(self, path: str | os.PathLike[str], *, device: object = None) -> None:
        path = Path(path)
        self._files: dict[str, Any] = {}
        for part in _parts(path):
            file = _open(part, "numpy" if device is None else "pt")
            check_new(part, file.keys(), self._files)
            self._files |= dict.fromkeys(file.keys(), file)
        super().__init__(path, device, self._files.keys())

        self._suffixes: dict[str, set[str]] = {}
        for layer, _, suffix in (name.rpartition(".") for name in self.names):
            self._suffixes.setdefault(layer, set()).add(suffix)

    def has_layer(self, name: str) -> bool:
        return super().has_layer(name) or self._is_exl3(name)

    def layer(self, name: str, shape: tuple[int, int] | None = None) -> Layer:
        name = name.removesuffix(".weight")
        if not self._is_exl3(name):
            return super().layer(name, shape)
        suffixes = self._suffixes[name]
        codebook, multiplier = self._codebook(name)
        trellis = self.tensor(f"{name}.trellis")
        suh, svh = (
            self.tensor(f"{name}.{old if old in suffixes and new not in suffixes else new}")
            for new, old in (("suh", "su"), ("svh", "sv"))
        )
        self.unread -= {f"{name}.su", f"{name}.sv"}
        label = f"{self.path}: {name}"
        weight = Exl3Weight(
            trellis, suh, svh, codebook=codebook, multiplier=multiplier, shape=shape, name=label
        )
        if "bias" not in suffixes:
            return Layer(weight, None)

        bias, outputs, padded = self.tensor(f"{name}.bias"), weight.shape[0], 16 * trellis.shape[1]
        if tuple(bias.shape) not in ((outputs,), (padded,)):
            raise InvalidValueError(
                f"{label}.bias has shape {list(bias.shape)}, but must have [{padded}]"
            )
        return Layer(weight, bias[:outputs])  # type: ignore[index]

    def _is_exl3(self, name: str) -> bool:
        return not self._suffixes.get(name, set()).isdisjoint(_EXL3_SUFFIXES - {"bias"})

    def _codebook(self, name: str) -> tuple[str, int | None]:
        """An EXL3 layer's codebook and its multiplier."""
        suffixes = self._suffixes[name]
        # A later version of the format would name its codebook by a new suffix.
        if unknown := suffixes - _EXL3_SUFFIXES:
            raise UnsupportedError(
                f"{self.path}: {name}.{min(unknown)} is no known codebook or part of an EXL3 "
                f"layer, which are {', '.join(sorted(_EXL3_SUFFIXES))}"
            )
        match [codebook for codebook in _CODEBOOKS if codebook in suffixes]:
            case []:
                return "3inst", None
            case [codebook]:
                scalar: Array = self.tensor(f"{name}.{codebook}")
            case both:
                raise InvalidValueError(
                    f"{self.path}: {name} names two codebooks, {' and '.join(both)}"
                )
        dtype, shape = dtype_name(scalar.dtype), list(scalar.shape)
        if dtype not in ("int32", "uint32") or shape not in ([], [1]):
            raise InvalidValueError(
                f"{self.path}: {name}.{codebook} is {dtype} {shape}, but must be one int32"
            )
        return codebook, scalar.item() % 2**32

    def _read(self, name: str) -> Array:
        file = self._files[name]
        if self.device is not None:
            return file.get_tensor(name).to(self.device)
        stored = file.get_slice(name).get_dtype()
        if stored == "BF16":
            numpy_dtype("bfloat16")  # teaches NumPy the name
        try:
            return file.get_tensor(name)
        except (TypeError, AttributeError) as error:
            raise UnsupportedError(
                f"{self.path}: {name} is {stored}, which NumPy lacks: give a device"
            ) from error


def _parts(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (parts := sorted(path.glob("*.safetensors"))):
        raise InvalidValueError(
            f"{path}: the folder holds no .safetensors file, and a GGUF file needs its own path"
        )
    return parts


def _open(path: Path, framework: str) -> Any:
    safetensors = import_extra("safetensors", path)
    if framework == "pt":
        import_extra("torch", path)
    try:
        return safetensors.safe_open(path, framework)
    except safetensors.SafetensorError as error:
        for end, name in _ends(path):
            check_within_file(path, name, end)
        raise InvalidValueError(f"{path}: its header is truncated or damaged ({error})") from error


def _ends(path: Path) -> list[tuple[int, str]]:
    """Where each tensor ends, in order, as far as a file that the package refuses still says."""
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, AttributeError):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length < path.stat().st_size:
            return sorted(
                (_LENGTH_BYTES + length + entry["data_offsets"][1], name)
                for name, entry in json.loads(file.read(length)).items()
                if name != "__metadata__"
            )
    return []
