"""Arguments that hold several values, which the extension module takes one by one."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle._errors import DTypeError, InvalidValueError
from treadle._frameworks import Array

NEITHER = (None, None)


def as_pair(operation: str, name: str, value: object, of: str = "arrays or None") -> Sequence[Any]:
    if value is None:
        return NEITHER
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InvalidValueError(f"{operation}: {name} must be a pair, of {of}")
    return value


def as_outputs(operation: str, into: object, count: int, name: str = "into") -> Sequence[Any]:
    if into is None:
        return (None,) * count
    if not isinstance(into, tuple | list) or len(into) != count:
        raise InvalidValueError(f"{operation}: {name} must be a tuple of {count} arrays or None")
    return into


def as_parts(operation: str, name: str, arrays: Iterable[Array]) -> tuple[Array, ...]:
    try:
        return tuple(arrays)
    except TypeError as error:
        raise DTypeError(f"{operation}: {name} must be a sequence of arrays: {error}") from None
