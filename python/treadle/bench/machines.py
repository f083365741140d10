"""A device and the framework that holds its arrays and supplies its peers."""

import ctypes
import importlib
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np

import treadle
from treadle import _native
from treadle._frameworks import CPU
from treadle.bench.results import Limits
from treadle.bench.timing import Call, CudaTimer, HostTimer, Timer, seconds_of, wait_until_idle
from treadle.reference.arrays import Array

_MOST_COMPILED_SHAPES = 256  # of one function; PyTorch stops at 8 by itself

# What holds PyTorch's own kernels, oneDNN and MKL to an instruction set. "avx512" keeps the
# bfloat16 and float16 extensions and leaves out AMX.
_CEILING_VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
INSTRUCTION_SETS = {
    "avx2": ("avx2", "AVX2", "AVX2"),
    "avx512": ("avx512", "AVX512_CORE_FP16", "AVX512_E3"),
}


def hold_torch_to(instruction_set: str) -> None:
    """Limits the instructions that PyTorch will use once it is imported."""
    os.environ.update(zip(_CEILING_VARIABLES, INSTRUCTION_SETS[instruction_set], strict=True))


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, as a GPU's allocator does.

    Otherwise every large output is mapped afresh, and its page faults outweigh a quick kernel.
    """
    trim_threshold, most_mapped_blocks = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(most_mapped_blocks, 0)


@cache
def _compile(formula: Callable[..., Array]) -> Any:
    """For each exact shape, and failing where PyTorch would fall back to eager calls."""
    importlib.import_module("torch._dynamo").config.recompile_limit = _MOST_COMPILED_SHAPES
    # Launch sizes are tuned anew, since the process that filled the cache may have shared its GPU.
    options = {"autotune_local_cache": False}
    torch = importlib.import_module("torch")
    return torch.compile(formula, dynamic=False, fullgraph=True, options=options)


# These ask about the CPU alone, since `treadle.devices` would start every GPU.
def cpu_threads() -> int:
    """How many threads Treadle now uses."""
    return _native.device_info((CPU, 0))[2]


def instruction_sets() -> list[str]:
    """Those of `INSTRUCTION_SETS` that this CPU has, the widest last."""
    features = _native.device_info((CPU, 0))[1].split()
    return [name for name in INSTRUCTION_SETS if name in features]


class Machine:
    """The CPU, with NumPy."""

    device = "cpu"
    torch: Any = None
    most_copies = 8  # of a case's inputs
    copy_bytes = 1 << 27
    matmul_size = 1536
    matmul_dtype = "float32"
    formula_peer = "PyTorch"  # the name of what `compiled` gives

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def name(self) -> str:
        threads = cpu_threads()
        return f"{_native.device_info((CPU, 0))[0]}, {threads} thread{'s' * (threads > 1)}"

    def check(self) -> None:
        """Raises if a fault has left the device unusable."""

    def describe(self) -> str:
        """The peers' versions."""
        return f"NumPy {np.__version__}"

    def lacks(self, dtype: str) -> str | None:
        """Why arrays of `dtype` cannot be made, or None."""
        if dtype == "bfloat16":
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                return "The bfloat16 cases need PyTorch or ml_dtypes."
        return None

    def random(self, dtype: str, *shape: int) -> Array:
        """Gaussian values. Zeros would flatter a chip that is limited by its power."""
        return self._random.standard_normal(shape, np.float32).astype(dtype, copy=False)

    def integers(self, end: int, *shape: int) -> Array:
        """Random indices below `end`."""
        return self._random.integers(end, size=shape)

    def array(self, values: Array, dtype: str) -> Array:
        return np.asarray(values, dtype)

    def clone(self, x: Array) -> Array:
        return x.copy("K")

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def compiled(self, formula: Callable[..., Array]) -> Callable[..., Array]:
        """As programs run it on this device, given `torch.nn.functional` as its first argument."""
        return partial(formula, self.torch.nn.functional)

    def copying(self, x: Array, count: int) -> dict[str, Call]:
        """A copy of the first `count` bytes of the dense `x`. NumPy's one thread bounds nothing."""
        return {}

    def reading(self, x: Array) -> dict[str, Call]:
        """Likewise a read of all of `x`."""
        return {}

    def set_threads(self, count: int) -> None:
        """Sets Treadle's thread count, which follows OpenMP's. NumPy's BLAS keeps its own."""
        library = ctypes.CDLL(_native.__file__)
        if hasattr(library, "omp_set_num_threads"):
            library.omp_set_num_threads(count)
        if cpu_threads() != count:
            raise treadle.UnsupportedError(f"this build cannot run on {count} threads")

    def timer(self, calls: Sequence[Call]) -> Timer:
        """Times the work that calls do."""
        return _TimerBesideBlas(calls)

    def uncaptured_timer(self, calls: Sequence[Call]) -> Timer:
        """Likewise without a CUDA graph, for calls whose work outlasts their launch."""
        return self.timer(calls)

    def eager_timer(self, calls: Sequence[Call]) -> Timer:
        """Times calls as a Python program sees them."""
        return HostTimer(calls)

    def measure_limits(self) -> Limits:
        """The rates of a large copy and of a large matmul, by the framework's own kernels."""
        size = self.matmul_size
        a, b = (self.random(self.matmul_dtype, size, size) for _ in range(2))
        return Limits(
            bytes_per_second=2 * self.copy_bytes / self._copy_seconds(),
            flops_per_second=2 * size**3 / seconds_of(lambda: a @ b.T, self.timer),
        )

    def _copy_seconds(self) -> float:
        # NumPy copies on one thread, but lets go of the interpreter while it does.
        threads = cpu_threads()
        source, target = (
            np.array_split(np.ones(self.copy_bytes, np.uint8), threads) for _ in range(2)
        )
        with ThreadPoolExecutor(threads) as pool:
            return seconds_of(lambda: list(pool.map(np.copyto, target, source)), self.timer)


class _TimerBesideBlas(HostTimer):
    """NumPy's BLAS has threads of its own, which spin on every core for a while after a call."""

    def take_turn(self) -> None:
        wait_until_idle()
        super().take_turn()


class TorchCpu(Machine):
    """The CPU, with PyTorch, which shares Treadle's OpenMP threads."""

    copy_bytes = 1 << 28
    matmul_size = 2048

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self._generator = torch.Generator(self.device).manual_seed(0)

    def describe(self) -> str:
        held = os.environ.get("ONEDNN_MAX_CPU_ISA")
        capability = self.torch.backends.cpu.get_cpu_capability()
        limit = f", oneDNN held to {held}" if held else ""
        return f"PyTorch {self.torch.__version__} ({capability}{limit})"

    def lacks(self, dtype: str) -> str | None:
        return None

    def random(self, dtype: str, *shape: int) -> Array:
        values = self.torch.randn(shape, device=self.device, generator=self._generator)
        return values.to(getattr(self.torch, dtype))

    def integers(self, end: int, *shape: int) -> Array:
        return self.torch.randint(end, shape, device=self.device, generator=self._generator)

    def array(self, values: Array, dtype: str) -> Array:
        return self.torch.tensor(values).to(self.device, getattr(self.torch, dtype))

    def clone(self, x: Array) -> Array:
        return x.clone()

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(self.torch, dtype))

    def copying(self, x: Array, count: int) -> dict[str, Call]:
        # Negation makes it a kernel: in a CUDA graph, a short memcpy takes longer than one.
        return {"copy": x.view(-1).view(self.torch.int32)[: count // 4].neg}

    def reading(self, x: Array) -> dict[str, Call]:
        # Seen as float32, 16-bit values need no conversion that could slow the sum.
        return {"read": x.view(-1).view(self.torch.float32).sum}

    def set_threads(self, count: int) -> None:
        self.torch.set_num_threads(count)
        super().set_threads(count)

    def timer(self, calls: Sequence[Call]) -> Timer:
        return HostTimer(calls)

    def _copy_seconds(self) -> float:
        source = self.clone(self.random("float32", 1 << 20).expand(self.copy_bytes >> 22, -1))
        target = self.clone(source)
        return seconds_of(lambda: target.copy_(source), self.uncaptured_timer)


class TorchGpu(TorchCpu):
    """The current CUDA device, with PyTorch."""

    device = "cuda"
    most_copies = 64
    copy_bytes = 1 << 30
    matmul_size = 8192
    matmul_dtype = "bfloat16"
    formula_peer = "compiled"

    def name(self) -> str:
        return str(self.torch.cuda.get_device_name())

    def check(self) -> None:
        cuda = self.torch.cuda
        cuda.synchronize()
        # PyTorch undoes neither its stream nor its allocator's state when a capture breaks.
        if cuda.current_stream().cuda_stream != cuda.default_stream().cuda_stream:
            raise RuntimeError("a call could not be captured in a CUDA graph")

    def describe(self) -> str:
        return f"PyTorch {self.torch.__version__}, cuDNN {self.torch.backends.cudnn.version()}"

    def compiled(self, formula: Callable[..., Array]) -> Callable[..., Array]:
        return super().compiled(_compile(formula))

    def timer(self, calls: Sequence[Call]) -> Timer:
        return CudaTimer(self.torch, calls)

    def eager_timer(self, calls: Sequence[Call]) -> Timer:
        return HostTimer(calls, finish=self.torch.cuda.synchronize)

    def uncaptured_timer(self, calls: Sequence[Call]) -> Timer:
        return CudaTimer(self.torch, calls, graph=False)
