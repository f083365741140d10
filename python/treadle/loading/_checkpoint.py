"""What the readers of all file formats share."""

import difflib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from treadle._errors import InvalidValueError, UnsupportedError
from treadle._frameworks import Array
from treadle._weights import QuantizedWeight

Weight = Array | QuantizedWeight


class Layer(NamedTuple):
    """The arguments of `treadle.linear` that follow x."""

    weight: Weight
    bias: Array | None


class Checkpoint(ABC):
    """Named tensors, which are read only when they are asked for.

    `names` has them all, and `unread` those that have not been asked for yet.
    """

    def __init__(self, path: Path, device: object, names: Collection[str]) -> None:
        self.path = path
        self.device = device
        self.names = names
        self.unread = set(names)

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Weight:
        """One tensor, which must have `shape` if that is given."""
        self._check_name(name)
        tensor = self._read(name)
        if shape is not None and tuple(tensor.shape) != tuple(shape):
            raise InvalidValueError(
                f"{self.path}: {name} has shape {list(tensor.shape)}, but must have {list(shape)}"
            )
        self.unread.discard(name)
        return tensor

    def has_layer(self, name: str) -> bool:
        return f"{name}.weight" in self.names

    def layer(self, name: str, shape: tuple[int, int] | None = None) -> Layer:
        """The tensors `name`.weight and `name`.bias, or those of the EXL3 layer `name`.

        `shape` is (outputs, inputs). An EXL3 layer needs it if either is no multiple of 128, since
        the file holds only the padded sizes.
        """
        name = name.removesuffix(".weight")
        weight = self.tensor(f"{name}.weight", shape)
        has_bias = f"{name}.bias" in self.names
        return Layer(weight, self.tensor(f"{name}.bias", weight.shape[:1]) if has_bias else None)

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            nearest = difflib.get_close_matches(name, self.names, n=1)
            hint = f"; the nearest name is {nearest[0]}" if nearest else ""
            raise InvalidValueError(f"{self.path}: there is no tensor {name}{hint}")

    @abstractmethod
    def _read(self, name: str) -> Weight: ...


def import_extra(package: str, path: Path) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"{path}: reading it needs a package that is missing: pip install {package}"
        ) from error


def check_new(path: Path, names: Collection[str], earlier: Collection[str]) -> None:
    """For one of the files of a checkpoint that has several."""
    if repeated := set(names).intersection(earlier):
        raise InvalidValueError(f"{path}: {min(repeated)} is in an earlier file too")


def check_within_file(path: Path, name: str, end: int) -> None:
    if end > (size := path.stat().st_size):
        raise InvalidValueError(
            f"{path}: {name} ends at byte {end:,}, but the file is truncated at {size:,}"
        )
