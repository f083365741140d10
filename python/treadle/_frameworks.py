"""What differs between array libraries: sharing memory, allocating it, and the current stream.

The extension module calls these methods. A framework is imported only once one of its arrays has
been seen, and so only after the program imported it.
"""

import os
import sys
from functools import cache
from typing import Any

from treadle import _native
from treadle._errors import DTypeError, InvalidValueError, NeedsAutogradError, UnsupportedError

Array = Any
Shape = tuple[int, ...]

# A DLPack capsule; or a capsule inside a tuple, whose integers are really bfloat16 or FP8; or an
# array whose type has `__dlpack_c_exchange_api__`.
Exported = object

CPU, CUDA = 1, 2
_NO_SYNCHRONISATION = -1


class Framework:
    """Any library whose arrays speak DLPack. Its results are NumPy arrays."""

    def admit(self, kind: type) -> None:
        """Raises if arrays of this type cannot be used. Asked once for each type."""

    def read(self, array: Array) -> Exported:
        return _capsule(array)

    def write(self, array: Array) -> Exported:
        """Like `read`, for an array given as `out`."""
        return self.read(array)

    def written(self, array: Array) -> None:
        """Follows `write` once the call has succeeded."""

    def empty(
        self, like: Array, shape: Shape, strides: Shape, dtype: str
    ) -> tuple[Array, Exported]:
        """A new dense array on the device of `like`."""
        if like.__dlpack_device__()[0] == CUDA:
            raise UnsupportedError(f"cannot allocate GPU memory beside a {type(like).__name__}")
        return _framework(NumPy).empty(like, shape, strides, dtype)

    def stream(self, array: Array) -> int | None:
        """Where a call on `array` runs. None means on the default stream, and then waiting."""
        return None

    def current_stream(self, gpu: int) -> int:
        return 0

    def seed(self, like: Array) -> int | Array:
        """A new seed for dropout: an int, or one int64 on the device of `like`."""
        return int.from_bytes(os.urandom(8), "little")


class NumPy(Framework):
    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def read(self, array: Array) -> Exported:
        dtype = array.dtype
        if dtype.type.__name__ == "bfloat16":
            return (self._export(array.view("uint16")),)
        if dtype.type.__name__ == "float8_e4m3fn":
            return (self._export(array.view("uint8")),)
        if dtype.kind not in "fiubc" or dtype.isbuiltin == 2 or not dtype.isnative:
            raise DTypeError(
                f"is {dtype}, but values must be float16, bfloat16 or float32, indices int32, "
                "and masks bool or uint8"
            )
        return self._export(array)

    def empty(
        self, like: Array, shape: Shape, strides: Shape, dtype: str
    ) -> tuple[Array, Exported]:
        array = self._numpy.empty(shape, numpy_dtype(dtype))
        return array, self.read(array)

    def stream(self, array: Array) -> int | None:
        return 0

    def _export(self, array: Array) -> Exported:
        return array.__dlpack__(max_version=(1, 0))


class CuPy(NumPy):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def empty(
        self, like: Array, shape: Shape, strides: Shape, dtype: str
    ) -> tuple[Array, Exported]:
        with like.device:
            array = self._cupy.empty(shape, numpy_dtype(dtype))
        return array, self.read(array)

    def stream(self, array: Array) -> int | None:
        return self.current_stream(array.device.id)

    def current_stream(self, gpu: int) -> int:
        return int(self._cupy.cuda.get_current_stream(gpu).ptr)

    def _export(self, array: Array) -> Exported:
        return _capsule(array, stream=_NO_SYNCHRONISATION)


class Jax(Framework):
    """JAX shows no stream, so a call waits for its inputs and then for its own results."""

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def read(self, array: Array) -> Exported:
        if isinstance(array, self._jax.core.Tracer):
            raise UnsupportedError("is being traced, but Treadle works only in eager JAX")
        return array.block_until_ready().__dlpack__()

    def write(self, array: Array) -> Exported:
        raise InvalidValueError("is a JAX array, which is immutable")

    def empty(
        self, like: Array, shape: Shape, strides: Shape, dtype: str
    ) -> tuple[Array, Exported]:
        (device,) = like.devices()
        array = self._jax.numpy.zeros(shape, dtype, device=device)
        return array, self.read(array)


class Torch(Framework):
    """The exchange table is fast because it checks nothing, which leaves the checks to us."""

    def __init__(self) -> None:
        torch = self._torch = sys.modules["torch"]
        names = ("float16", "bfloat16", "float32", "float8_e4m3fn", "int8", "uint8")
        self._dtypes = {name: getattr(torch, name) for name in names}
        self._can_exchange = _native.can_exchange(torch.Tensor)
        self._is_grad_enabled = torch.is_grad_enabled
        self._is_tracing = getattr(torch._C, "_is_tracing", lambda: False)
        self._forward_ad = torch.autograd.forward_ad

        # What torch.compile's own code calls: each is at least twice as fast as its public form.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", self._public_stream)
        self._current_gpu = getattr(torch._C, "_cuda_getDevice", None)
        self._empty_on_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        self._empty_on_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)

    def admit(self, kind: Any) -> None:
        # Fake, distributed and quantized tensors export an address at which their values are not.
        if kind.__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__:
            raise DTypeError(
                f"is a {kind.__name__}, but must be a tensor that holds its own values"
            )

    def read(self, array: Array) -> Exported:
        if array.requires_grad and self._is_grad_enabled():
            raise NeedsAutogradError("requires a gradient, so every array must be a torch.Tensor")
        if self._forward_ad._current_level >= 0:
            array = self._without_tangent(array)
        if array.is_neg():
            array = array.resolve_neg()
        return array if self._can_exchange else self._torch.to_dlpack(array.detach())

    def write(self, array: Array) -> Exported:
        if array.is_neg():
            raise InvalidValueError("is a lazily negated view, which cannot be written")
        return self.read(array)

    def written(self, array: Array) -> None:
        self._torch.autograd.graph.increment_version(array)

    def empty(
        self, like: Array, shape: Shape, strides: Shape, dtype: str
    ) -> tuple[Array, Exported]:
        gpu = like.get_device()
        if gpu < 0 and self._empty_on_cpu:
            array = self._empty_on_cpu(shape, strides, self._dtypes[dtype])
        elif self._empty_on_gpu and self._current_gpu and gpu >= 0 and gpu == self._current_gpu():
            array = self._empty_on_gpu(shape, strides, self._dtypes[dtype])
        else:
            array = self._torch.empty(shape, dtype=self._dtypes[dtype], device=like.device)
        return array, array if self._can_exchange else self._torch.to_dlpack(array)

    def stream(self, array: Array) -> int | None:
        if self._is_tracing():
            raise UnsupportedError("is being traced, but torch.jit.trace cannot record this call")
        gpu = array.get_device()
        return self._raw_stream(gpu) if gpu >= 0 else 0

    def current_stream(self, gpu: int) -> int:
        return int(self._raw_stream(gpu))

    def seed(self, like: Array) -> int | Array:
        return random_seed(self._torch, like)

    def _public_stream(self, gpu: int) -> int:
        return int(self._torch.cuda.current_stream(gpu).cuda_stream)

    def _without_tangent(self, array: Array) -> Array:
        if self._forward_ad.unpack_dual(array).tangent is not None:
            raise UnsupportedError("has a tangent, but Treadle has no forward-mode gradients")
        return array


def random_seed(torch: Any, like: Array) -> Array:
    """From PyTorch's generator, on the device, so that each replay of a graph draws another."""
    return torch.randint(2**63 - 1, (1,), device=like.device)


def _capsule(array: Array, **options: int) -> Exported:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # before DLPack 1.0
        return array.__dlpack__(**options)


@cache
def numpy_dtype(name: str) -> Any:
    if name not in ("bfloat16", "float8_e4m3fn"):
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise UnsupportedError(f"a {name} result needs the package ml_dtypes") from None
    return getattr(ml_dtypes, name)


_IN_USE: dict[type[Framework], Framework] = {}


def _framework(kind: type[Framework]) -> Framework:
    return _IN_USE.get(kind) or _IN_USE.setdefault(kind, kind())


class _ByType(dict[type, Framework]):
    _PACKAGES = (("torch", Torch), ("numpy", NumPy), ("cupy", CuPy), ("jax", Jax), ("jaxlib", Jax))

    def __missing__(self, kind: type) -> Framework:
        packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
        if not hasattr(kind, "__dlpack__") and "jax" not in packages:
            raise DTypeError(f"is a {kind.__name__}, but must be an array that supports DLPack")
        found = next((known for name, known in self._PACKAGES if name in packages), Framework)
        _framework(found).admit(kind)
        return self.setdefault(kind, _framework(found))


BY_TYPE = _ByType()


def current_streams(gpu: int) -> set[int]:
    """The default stream, and the current one of each framework that has made a call."""
    return {0} | {framework.current_stream(gpu) for framework in list(_IN_USE.values())}


def dtype_name(dtype: object) -> str:
    """The name of any framework's dtype or scalar type, such as "bfloat16"."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
