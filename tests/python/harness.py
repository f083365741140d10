"""What every test of an operation is built from.

    @each_kernel("gated")                 # runs once for each (device, kernel); or @each_device
    @each_dtype
    def test_silu(device, kernel, dtype):
        gate, value = device.put(sample((3, 40), dtype, seed=1), sample((3, 40), dtype, seed=2))
        out = device.output((3, 40), dtype)
        treadle.gated(gate, value, out=out, kernel=kernel)
        assert_accurate(out, reference.gated(gate, value))

Inputs start as NumPy arrays, and `device.put` turns them into NumPy arrays on "cpu" and PyTorch
tensors on "cuda". A reference computes wherever its arguments are, so give it the device's arrays.
The bytes around every `device.output` are checked when the test ends.

Markers: `gpu` is on exactly the tests that need one, and they are skipped without it. `huge` is for
tests that take gigabytes.
"""

import ctypes
import functools
import math
import os
import re
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import treadle
from treadle import reference

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
DISTRIBUTIONS = ("gaussian", "peaked", "outliers")

_ALIGNMENT = 256
_GUARD_BYTES = 1024
_GUARD_VALUE = 0xA5

_PROCESS = ctypes.CDLL(None)

# `make sanitize` sets a limit, since its kernels are hundreds of times slower.
_MAX_BYTES = float(os.environ.get("TREADLE_TEST_MAX_BYTES") or math.inf)


def _skip_if_too_large(size):
    if size > _MAX_BYTES:
        pytest.skip(f"needs an array of more than {_MAX_BYTES:.0f} bytes")


def sample(shape, dtype="float32", distribution="gaussian", *, seed=0):
    """A seeded NumPy array. Give each input of a call its own seed.

    "peaked" has a deviation of 4, so that a softmax over such queries and keys picks a few of them.
    "outliers" has one element in a hundred 20 times as large, as real activations do.
    """
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape, dtype=np.float32)
    if distribution == "peaked":
        values *= 4
    elif distribution == "outliers":
        values[random.random(shape, dtype=np.float32) < 0.01] *= 20
    elif distribution != "gaussian":
        raise ValueError(f"{distribution!r} is not one of {DISTRIBUTIONS}")
    values = values.astype(dtype)
    _skip_if_too_large(values.nbytes)
    return values


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def misaligned(array, elements=1):
    """A dense copy of a float array that starts `elements` into a buffer of NaN."""
    buffer = np.full(array.size + 2 * elements, np.nan, array.dtype)
    view = buffer[elements : elements + array.size].reshape(array.shape)
    view[...] = array
    return view


def padded(array, elements=8):
    """A copy of a float array whose rows are each followed by `elements` of NaN."""
    *outer, width = array.shape
    view = np.full((*outer, width + elements), np.nan, array.dtype)[..., :width]
    view[...] = array
    return view


def manual_examples(page):
    """The Python examples of a page, given by its path or by its name under docs/."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def _memory_of(array):
    """All the bytes of the buffer that `array` is a view of, and where among them it starts."""
    owner = link = array
    while (link := getattr(link, "base", None)) is not None:
        owner = link if isinstance(link, np.ndarray) else owner
    offset = array.ctypes.data - owner.ctypes.data if array.size else 0
    return owner.ravel("K").view(np.uint8), offset


def _aligned_bytes(size):
    """With no slack, so that AddressSanitizer reports the first byte beyond either end."""
    _skip_if_too_large(size)
    address = ctypes.c_void_p()
    if _PROCESS.posix_memalign(ctypes.byref(address), *map(ctypes.c_size_t, (_ALIGNMENT, size))):
        raise MemoryError
    block = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(block, _PROCESS.free, address)
    return np.frombuffer(block, np.uint8)


class Device:
    """The CPU, through NumPy. `str(device)` and `device.name` are what `treadle.kernels` takes."""

    name = "cpu"
    is_gpu = False

    def __init__(self):
        self._guards = []

    def __repr__(self):
        return self.name

    def put(self, *arrays):
        """Copies of NumPy arrays: one for one, and a tuple for several. None stays None.

        The whole buffer behind a view is copied to a 256-byte boundary, so the view keeps its
        strides, its misalignment and its neighbours. Views of one buffer still share it.
        """
        buffers = {}

        def copy(array):
            memory, offset = _memory_of(array)
            key = memory.ctypes.data, memory.size
            if key not in buffers:
                buffers[key] = self._upload(memory)
            return self._view(buffers[key], offset, array)

        copies = tuple(None if array is None else copy(array) for array in arrays)
        return copies[0] if len(copies) == 1 else copies

    def get(self, array):
        """A NumPy copy of one of this device's arrays, in the same dtype."""
        return np.array(array)

    def dtype(self, name):
        """This device's dtype object of that name, as `out_dtype=` takes it."""
        return np.dtype(name)

    def output(self, shape, dtype):
        """A dense array of NaN with guard bytes on both sides."""
        return self.output_like(np.empty(shape, dtype))

    def output_like(self, layout):
        """An array of NaN laid out as the NumPy view `layout`, with guards around and between."""
        return self.outputs_like(layout, 1)[0]

    def outputs_like(self, layout, count):
        """Several of those, in one transfer."""
        memory, offset = _memory_of(layout)
        offset += _GUARD_BYTES
        size = -(-memory.size // _ALIGNMENT) * _ALIGNMENT + 2 * _GUARD_BYTES
        memory = np.full(size, _GUARD_VALUE, np.uint8)
        Device._view(self, memory, offset, layout)[...] = np.nan
        is_guard = memory == _GUARD_VALUE  # no byte of a NaN has this value
        buffer = self._upload(np.tile(memory, count))
        self._guards.append((buffer, is_guard, offset))
        return [self._view(buffer, i * size + offset, layout) for i in range(count)]

    def check_guards(self):
        """Fails if a byte beside an output has changed. Runs by itself after every test."""
        guards, self._guards = self._guards, []
        for buffer, is_guard, offset in guards:
            memory = self.get(buffer).reshape(-1, is_guard.size)
            written = np.flatnonzero(is_guard & (memory != _GUARD_VALUE))
            outputs, changed = np.divmod(written, is_guard.size)
            assert changed.size == 0, (
                f"{changed.size} bytes outside an output were written, "
                f"the first at {changed[0] - offset} bytes from its start (output {outputs[0]})"
            )

    def poison_allocator(self, nbytes=1 << 16):
        """Frees blocks of NaN, which the next outputs and workspaces are likely to be cut from."""
        blocks = [self._upload(np.full(nbytes >> shift, 0xFF, np.uint8)) for shift in range(8)]
        blocks.clear()

    def _upload(self, memory):
        buffer = _aligned_bytes(memory.size)
        buffer[...] = memory
        return buffer

    def _view(self, buffer, offset, layout):
        if layout.size == 0:
            return np.empty(layout.shape, layout.dtype)
        return np.ndarray(layout.shape, layout.dtype, buffer, offset, layout.strides)


class TorchDevice(Device):
    """A device reached through PyTorch, which is imported only when a test uses it."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self.is_gpu = name != "cpu"

    @property
    def torch(self):
        return pytest.importorskip("torch")

    def get(self, array):
        return np.array(reference.to_numpy(array), reference.dtype_name(array.dtype))

    def dtype(self, name):
        return getattr(self.torch, reference.dtype_name(name))

    def _upload(self, memory):
        return self.torch.tensor(memory, device=self.name)

    def _view(self, buffer, offset, layout):
        dtype, size = self.dtype(layout.dtype), layout.itemsize
        if layout.size == 0:
            return self.torch.empty(layout.shape, dtype=dtype, device=self.name)
        if any(stride < 0 for stride in layout.strides):
            pytest.skip("PyTorch cannot hold negative strides")
        strides = [stride // size for stride in layout.strides]
        return buffer.view(dtype).as_strided(layout.shape, strides, offset // size)


CPU = Device()
CUDA = TorchDevice("cuda")
DEVICES = (CPU, CUDA)


@functools.cache
def why_no_gpu():
    """Why the GPU tests cannot run here, or None if they can."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "needs a GPU"
    try:
        import torch
    except ImportError:
        return "needs PyTorch to reach the GPU"
    if not torch.cuda.is_available():
        return "needs a GPU that PyTorch can use"
    # Asking the build, not the device, lets a context that cannot be created fail its tests.
    if not any(name.startswith("cuda_") for name in treadle.kernels("gated")):
        return "needs a build with CUDA"
    return None


def kernels(operation, device):
    """The names of an operation's kernels on a device; none on a GPU that is not there."""
    if device.is_gpu and why_no_gpu():
        return []
    return list(treadle.kernels(operation, device.name))


def _case(device, *rest):
    label = "-".join(str(part) for part in (device, *rest) if part is not None)
    return pytest.param(device, *rest, id=label, marks=[pytest.mark.gpu] if device.is_gpu else [])


def each_kernel(operation, devices=DEVICES):
    """Parametrises `device` and `kernel` over an operation's kernel table."""
    cases = [_case(d, name) for d in devices for name in kernels(operation, d) or [None]]
    return pytest.mark.parametrize(("device", "kernel"), cases)


each_device = pytest.mark.parametrize("device", [_case(device) for device in DEVICES])
on_gpu = pytest.mark.parametrize("device", [_case(CUDA)])
each_dtype = pytest.mark.parametrize("dtype", list(DTYPES))
each_half_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
each_distribution = pytest.mark.parametrize("distribution", DISTRIBUTIONS)


def assert_accurate(result, expected, label=""):
    """Holds a result to a `treadle.reference` function's dtype, shape and accuracy rule."""
    __tracebackhide__ = True
    assert reference.dtype_name(result.dtype) == expected.dtype, label
    if expected.error(result) <= 1:
        return
    shares = reference.to_numpy(expected.shares(result))
    worst = tuple(int(i) for i in np.unravel_index(shares.argmax(), shares.shape))
    got, exact = (reference.to_numpy(reference.float64(x[worst])) for x in (result, expected.exact))
    with np.printoptions(precision=5, threshold=16, edgeitems=6):
        raise AssertionError(
            f"{label} {(shares > 1).sum()} of {math.prod(shares.shape)} rows are inaccurate, "
            f"first {np.argwhere(shares > 1)[:6].tolist()}. Row {worst} has {shares[worst]:.3g} "
            f"times its allowed error:\n  got   {got}\n  exact {exact}".lstrip()
        )


def assert_equal(result, values):
    """Checks every element against `values`, which broadcast. NaN equals NaN."""
    __tracebackhide__ = True
    got, wanted = (reference.to_numpy(reference.float64(x)) for x in (result, values))
    np.testing.assert_array_equal(got, np.broadcast_to(wanted, got.shape))


def assert_untouched(output):
    """Checks that a `device.output` still holds only NaN, as it must after a refused call."""
    __tracebackhide__ = True
    assert_equal(output, np.nan)
