"""The exceptions, and how the C library's statuses become them."""

from typing import NoReturn


class Error(RuntimeError):
    """The base of every error that Treadle raises."""


class InvalidValueError(Error, ValueError):
    """A shape, stride, device or option is wrong."""


class DTypeError(Error, TypeError):
    """An array has the wrong dtype, or an argument the wrong type."""


class AxisError(Error, IndexError):
    """An axis is out of range."""


class UnsupportedError(Error, ValueError, NotImplementedError):
    """A request that no kernel of this build serves."""


class NeedsAutogradError(UnsupportedError):
    """A tensor requires a gradient. The call is then made again, through `treadle.torch`."""


class CacheFullError(Error):
    """A `KVCache` has too few free pages."""


class DeviceError(Error):
    """The device is missing, or its runtime failed."""


# Keyed by treadle_status.
_BY_STATUS = {
    1: InvalidValueError,
    2: DTypeError,
    3: AxisError,
    4: UnsupportedError,
    7: DeviceError,
}


def fail(status: int, message: bytes) -> NoReturn:
    raise _BY_STATUS.get(status, Error)(message.decode(errors="replace"))


def blame(error: BaseException, operation: str, argument: str) -> NoReturn:
    """Raises `error` again, with the names of the operation and the argument that caused it."""
    if isinstance(error, Error):
        raise type(error)(f"{operation}: {argument} {error}") from None
    if not isinstance(error, Exception):
        raise error
    kind = DTypeError if isinstance(error, TypeError) else InvalidValueError
    reason = str(error).partition("\n")[0]  # torch appends its C++ stack
    raise kind(f"{operation}: {argument} cannot be used: {reason}") from error


def refuse_options(operation: str, **is_given: object) -> None:
    """Raises if any of the named options is given."""
    if names := [name for name, given in is_given.items() if given]:
        verb = "is" if len(names) == 1 else "are"
        raise UnsupportedError(f"{operation}: {' and '.join(names)} {verb} not supported")
