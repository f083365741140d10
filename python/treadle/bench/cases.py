"""The benchmark's cases, in named groups."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from treadle import GgufWeight
from treadle.bench import serving
from treadle.bench.gradients import Backward, Deterministic
from treadle.bench.products import GatedLinear, GroupedScores, GroupedValues, Linear, MixedLinear
from treadle.bench.rowwise import Glu, Hadamard, QuantizedHadamard, RmsNorm
from treadle.bench.variants import Biased, BlockSparse, Dropped, Softcapped, Windowed
from treadle.bench.weights import Exl3, Gguf, QuantizedGatedLinear, QuantizedLinear
from treadle.bench.workloads import Attention, PackedAttention, Workload
from treadle.reference import ACTIVATIONS

DTYPES = ("float32", "bfloat16", "float16")

GROUPS = {
    "gpu-grid": "attention over 16,384 tokens of 2,048 hidden units",
    "gpu-uneven": "attention with uneven lengths, grouped heads, float16 and a batch of one",
    "gpu-heads": "attention with other head sizes, and in float32",
    "gpu-packed": "attention over packed sequences",
    "gpu-sm80": "attention by the kernels for Ampere and Ada",
    "gpu-flex": "block-sparse, windowed and softcapped attention",
    "gpu-scores": "attention with a dense bias, and with dropout",
    "gpu-call": "the host's time for a tiny eager call",
    "gpu-backward": "attention's backward pass over 16,384 tokens of 2,048 hidden units",
    "gpu-backward-sm80": "attention's backward pass by the kernels for Ampere and Ada",
    "gpu-decode": "decoding with 32 query heads on 8 KV heads of 128",
    "gpu-paged": "shuffled pages, batch invariance and mixed batches, against Treadle without them",
    "gpu-quantized": "rotated 8- and 4-bit caches, against Treadle's own in bfloat16",
    "gpu-hadamard": "the Hadamard transform",
    "gpu-gates": "gated activations",
    "gpu-norm": "RMS normalisation",
    "gpu-grouped": "K.Q and P.V for grouped heads, against folding each group into rows by hand",
    "gpu-linear": "linear layers of 1 to 64 rows",
    "gpu-gemm": "linear layers of 128 rows and more",
    "gpu-mixed": "linear layers with float16 weights and float32 activations",
    "gpu-gated-linear": "SwiGLU's two projections and its gate",
    "gpu-gguf": "linear layers with GGUF blocks, against the same weights in bfloat16",
    "gpu-exl3": "linear layers with EXL3 trellises, against the same weights in bfloat16",
    "cpu-attention": "attention",
    "cpu-backward": "attention's backward pass",
    "cpu-decode": "decoding with 32 query heads on 8 KV heads of 128",
    "cpu-scaling": "attention on more and more threads",
    "cpu-call": "the time of a tiny call",
    "cpu-linear": "linear layers",
    "cpu-gates": "gated activations",
    "cpu-hadamard": "the Hadamard transform",
    "cpu-weights": "quantized linear layers, against Treadle's own in bfloat16",
    "cpu-avx2": "attention on an AVX-512 CPU, with both sides held to AVX2",
}


@dataclass(frozen=True)
class Case:
    group: str
    workload: Workload
    dtype: str = "bfloat16"
    quick: bool = False  # whether --quick includes it
    threads: int | None = None  # in place of the run's
    isa: str | None = None  # the CPU instruction set that both sides are held to
    kernels: str = "*"  # the best kernel that matches this pattern runs
    peer: str | None = None  # the only one to race
    series: str = ""  # the part of its group that it is averaged with

    @property
    def device(self) -> str:
        return "cuda" if self.group.startswith("gpu-") else "cpu"

    @property
    def name(self) -> str:
        return self.workload.label() + (f" t{self.threads}" if self.threads else "")

    @property
    def is_eager(self) -> bool:
        """Whether it times the call rather than the kernel."""
        return self.group.endswith("-call")

    @property
    def has_compiled_peer(self) -> bool:
        return self.device == "cuda" and self.workload.setup_seconds > 0


_TINY = Attention(1, 16, 8, 64, heads_first=True, pinned_peers=False)
_WEIGHTS = ((4096, 4096), (28672, 4096), (4096, 14336))  # Llama 3 8B's, as (outputs, depth)
_EXL3 = Exl3(4)


def _packed_batches() -> Iterator[PackedAttention]:
    """256 sentences of 8 to 256 tokens and 16 documents of 64 to 4,096, evenly distributed."""
    draws = np.random.RandomState(0).randint(0, 2**32, 256 + 16, dtype=np.int64)
    sentences, documents = 8 + draws[:256] % 249, 64 + draws[256:] % 4033
    yield PackedAttention(tuple(documents.tolist()), heads=32, head_dim=128, causal=True)
    yield PackedAttention(tuple(sentences.tolist()), heads=12, head_dim=32)


def _grid(*head_dims: int, lengths: tuple[int, ...] = (1024, 4096, 16384)) -> Iterator[Attention]:
    for head_dim, causal, tokens in product(head_dims, (False, True), lengths):
        yield Attention(16384 // tokens, tokens, 2048 // head_dim, head_dim, causal)


def _gpu_attention() -> Iterator[Case]:
    for cell in _grid(64, 128, 256):
        yield Case("gpu-grid", cell, quick=cell.head_dim == 128 and cell.tokens == 4096)

    for batch, tokens, heads, kv_heads, head_dim, causal, dtype in (
        (16, 777, 12, None, 64, False, "float16"),
        (4, 3000, 32, 8, 64, True, "bfloat16"),
        (1, 10000, 20, None, 64, False, "bfloat16"),
        (1, 777, 32, 8, 128, True, "bfloat16"),
        (8, 777, 32, 8, 128, True, "float16"),
        (1, 3000, 24, None, 128, False, "bfloat16"),
        (2, 3000, 28, 4, 128, True, "bfloat16"),
        (1, 10000, 32, 8, 128, True, "float16"),
        (1, 10000, 12, None, 128, False, "float16"),
        (8, 777, 16, 8, 256, True, "bfloat16"),
        (2, 3000, 8, None, 256, False, "float16"),
        (1, 10000, 8, 4, 256, True, "bfloat16"),
    ):
        yield Case("gpu-uneven", Attention(batch, tokens, heads, head_dim, causal, kv_heads), dtype)

    for head_dim, causal in ((40, False), (72, False), (80, True), (96, True), (160, False)):
        yield Case("gpu-heads", Attention(4, 4096, 16, head_dim, causal))
    yield Case("gpu-heads", Attention(4, 4096, 16, 192, causal=True, value_dim=128), peer="cuDNN")
    yield Case("gpu-heads", Attention(1, 4096, 8, 512, pinned_peers=False))
    yield Case("gpu-heads", Attention(1, 4096, 16, 64, pinned_peers=False), "float32")

    for packed in _packed_batches():
        yield Case("gpu-packed", packed, quick=True)
    for cell in _grid(64, 128):
        yield Case("gpu-sm80", cell, kernels="sm80_d[0-9]*", peer="FA2")
    for kind in (BlockSparse, Windowed, Softcapped):
        yield Case("gpu-flex", kind(2, 8192, 16, 128))
    yield Case("gpu-scores", Biased(2, 8192, 16, 128))
    yield Case("gpu-scores", Dropped(4, 4096, 16, 128))
    yield Case("gpu-call", _TINY)


def _gpu_backward() -> Iterator[Case]:
    cells = list(_grid(64, 128, lengths=(1024, 8192)))
    for cell in cells:
        yield Case("gpu-backward", Backward(cell), peer="cuDNN", series="head sizes 64 and 128")
    for cell in cells:
        grouped = replace(cell, kv_heads=cell.heads // 4)
        yield Case("gpu-backward", Backward(grouped), peer="cuDNN", series="grouped heads")
    for cell in cells:
        yield Case("gpu-backward", Deterministic(cell), series="deterministic")
    for cell in _grid(256, lengths=(4096,)):
        yield Case("gpu-backward", Backward(cell), series="head size 256")
    yield Case("gpu-backward", Backward(next(_packed_batches())), series="packed")
    for cell in cells:
        yield Case("gpu-backward-sm80", Backward(cell), kernels="sm80_d[0-9]*", peer="FA2")


def _ragged_lengths(space: Callable[..., Any], count: int) -> tuple[int, ...]:
    """From 1 to 32k, in no order."""
    lengths = space(1, 32768, count).round().astype(int)
    return tuple(np.random.default_rng(0).permutation(lengths).tolist())


def _gpu_serving() -> Iterator[Case]:
    lengths: tuple[int, ...]
    large, medium = (4096,) * 64, (4096,) * 16
    skewed, even = _ragged_lengths(np.geomspace, 32), _ragged_lengths(np.linspace, 16)
    for lengths in ((1024,), (8192,), (65536,), medium, large):
        yield Case("gpu-decode", serving.Decoding(lengths))
    for lengths in (skewed, even):
        yield Case("gpu-decode", serving.Ragged(lengths, page_size=256))
    for queries in (4, 16):
        yield Case("gpu-decode", serving.Speculative(medium, queries))

    for page_size in (16, 1):
        yield Case("gpu-paged", serving.Paged(large, page_size=page_size))
    yield Case("gpu-paged", serving.Paged((4096,) * 2, queries=4096, page_size=16))
    for lengths in ((8192,), large, skewed):
        yield Case("gpu-paged", serving.Invariant(lengths, page_size=16))
    yield Case("gpu-paged", serving.Mixed((2048, *large[1:]), page_size=16))

    for format in ("int8", "fp8", "int4"):
        yield Case("gpu-quantized", serving.Quantized(large, page_size=64, format=format))
    yield Case("gpu-quantized", serving.Append(16384, page_size=64, format="int4"))


def _gpu_hadamard() -> Iterator[Case]:
    def case(series: str, workload: Workload, dtype: str = "float16") -> Case:
        return Case("gpu-hadamard", workload, dtype, workload == quick, series=series)

    rows = 16384
    quick = Hadamard(rows, 8192)
    for block in (32, 64, 128, 256, 512, 1024):
        yield case("blocks to 1,024", Hadamard(rows, 8192, block))
    yield case("blocks to 1,024", Hadamard(rows, 8192, 1024), "bfloat16")
    for block in (2048, 4096, 8192, 16384, 32768):
        yield case("blocks of 2,048 to 32,768", Hadamard(rows, max(block, 8192), block))
    yield case("blocks of 2,048 to 32,768", Hadamard(rows, 8192, 8192), "bfloat16")
    for block, dtype in ((5120, "float16"), (14336, "float16"), (14336, "bfloat16")):
        yield case("5,120 and 14,336", Hadamard(rows, block, block), dtype)
    yield case("with a base", Hadamard(rows, 11008, 11008, base=172))
    for block, codes in product((128, 8192), ("int8", "float8_e4m3fn")):
        yield case("quantized", QuantizedHadamard(rows, 8192, block, codes))
    for few, (width, block) in product((1, 256), ((8192, 128), (14336, 14336))):
        yield case("1 and 256 rows", Hadamard(few, width, block))


def _gpu_gates_and_norms() -> Iterator[Case]:
    for rows, activation in product((1, 256, 16384), ACTIVATIONS):
        yield Case("gpu-gates", Glu(rows, 28672, activation))
    for residual, rows in product((False, True), (1, 256, 16384)):
        series = "with a residual" if residual else "plain"
        yield Case("gpu-norm", RmsNorm(rows, 4096, residual), series=series)


def _gpu_products() -> Iterator[Case]:
    for series, kind in (("K.Q", GroupedScores), ("P.V", GroupedValues)):
        for batch, queries, keys in ((1, 1, 8192), (32, 1, 2048), (1, 512, 4096)):
            yield Case("gpu-grouped", kind(batch, queries, keys), quick=batch == 32, series=series)

    quick = Linear(1, 4096, 4096), Linear(4096, 4096, 4096)
    row_counts = {"gpu-linear": (1, 4, 8, 16, 32, 64), "gpu-gemm": (128, 256, 1024, 4096)}
    for group, counts in row_counts.items():
        for weight, rows in product(_WEIGHTS, counts):
            linear = Linear(rows, *weight)
            yield Case(group, linear, quick=linear in quick)
    for weight, rows in product(_WEIGHTS, (1, 4, 8)):
        yield Case("gpu-mixed", MixedLinear(rows, *weight), "float16")

    spans = {"1 to 16 rows": (1, 16), "64 to 1,024 rows": (64, 256, 1024), "4,096 rows": (4096,)}
    for series, span in spans.items():
        for rows in span:
            yield Case("gpu-gated-linear", GatedLinear(rows, 28672, 4096), series=series)


def _gpu_gguf() -> Iterator[Case]:
    def cases(series: str, types: Iterable[str], rows: int, n: int, k: int) -> Iterator[Case]:
        for type in types:
            yield Case("gpu-gguf", QuantizedLinear(rows, n, k, Gguf(type)), series=series)

    small, large, deep = _WEIGHTS
    four_bits = ("Q4_0", "Q4_K")
    others = [type for type in GgufWeight.TYPES if type not in four_bits]
    for name, types in (("4 bits", four_bits), ("5 to 8 bits", others)):
        for count, rows in (("one row", 1), ("16 rows", 16), ("64 rows", 64)):
            yield from cases(f"{name}, {count}", types, rows, *large)
    yield from cases("4 bits, one row, small weight", four_bits, 1, *small)
    yield from cases("one row, deep weight", ("Q4_K", "Q6_K"), 1, *deep)
    yield from cases("256 rows", ("Q4_K",), 256, *large)
    for weight in small, large:
        yield from cases("4,096 rows", ("Q8_0", "Q4_K", "Q6_K"), 4096, *weight)
    for rows in (1, 16):
        yield Case("gpu-gguf", QuantizedGatedLinear(rows, *large, Gguf("Q4_K")), series="gated")


def _gpu_exl3() -> Iterator[Case]:
    def case(series: str, rows: int, weight: tuple[int, int], format: Exl3 = _EXL3) -> Case:
        return Case("gpu-exl3", QuantizedLinear(rows, *weight, format), series=series)

    small, large, _ = _WEIGHTS
    for codebook in ("3inst", "mcg", "mul1"):
        yield case("4 bits, one row", 1, large, Exl3(4, codebook))
    for bits in (2, 3, 6):
        yield case("2, 3 and 6 bits, one row", 1, large, Exl3(bits))
    yield case("one row, small weight", 1, small)
    for rows in (16, 64):
        yield case(f"{rows} rows", rows, large)
    for weight in small, large:
        yield case("4,096 rows", 4096, weight)
    for rows in (1, 16):
        yield Case("gpu-exl3", QuantizedGatedLinear(rows, *large, _EXL3), series="gated")


def _cpu_weights() -> Iterator[Case]:
    _, large, _ = _WEIGHTS
    for type in GgufWeight.TYPES:
        series = f"{type if type in ('Q8_0', 'Q4_K') else 'other types'}, one row"
        yield Case("cpu-weights", QuantizedLinear(1, *large, Gguf(type)), series=series)
    yield Case("cpu-weights", QuantizedLinear(1, 4096, 4096, _EXL3), series="EXL3, one row")
    for rows in (16, 512):
        workload = QuantizedLinear(rows, 4096, 4096, Gguf("Q4_K"))
        yield Case("cpu-weights", workload, series=f"{rows} rows")


def _cpu(threads: int) -> Iterator[Case]:
    for dtype, tokens, (head_dim, causal) in product(
        DTYPES, (1024, 4096), ((64, False), (128, True))
    ):
        workload = Attention(1, tokens, 8, head_dim, causal, heads_first=True)
        yield Case("cpu-attention", workload, dtype, quick=tokens == 1024 and dtype != "bfloat16")

    for tokens, (head_dim, causal) in product((1024, 4096), ((64, False), (128, True))):
        workload = Attention(1, tokens, 8, head_dim, causal, heads_first=True)
        yield Case("cpu-backward", Backward(workload), "float32")

    yield Case("cpu-decode", serving.Decoding((16384,)))

    for count in sorted({min(count, threads) for count in (1, 2, 4, 8, 16)}):
        workload = Attention(1, 4096, 8, 64, heads_first=True)
        yield Case("cpu-scaling", workload, "float32", threads=count)
    yield Case("cpu-call", _TINY, "float32")

    yield from _cpu_others()
    yield from _cpu_weights()


def _cpu_others() -> Iterator[Case]:
    for case in (
        Case("cpu-linear", Linear(512, 2048, 2048), quick=True, series="512 rows"),
        Case("cpu-linear", Linear(16, 4096, 4096), series="16 rows"),
        Case("cpu-linear", Linear(1, 14336, 4096), series="one row"),
        Case("cpu-gates", Glu(512, 22016), quick=True, series="gates"),
        Case("cpu-gates", Glu(512, 22016, "sigmoid"), series="gates"),
        Case("cpu-gates", Glu(512, 22016, "gelu"), peer="copy", series="gates"),
        Case("cpu-hadamard", Hadamard(2048, 8192), quick=True, series="blocks to 1,024"),
        Case("cpu-hadamard", Hadamard(2048, 8192, 1024), series="blocks to 1,024"),
        Case("cpu-hadamard", Hadamard(1024, 14336, 14336), series="14,336"),
    ):
        yield replace(case, dtype="float32")
        # PyTorch's 16-bit matmul can take seconds.
        peer = "copy" if case.group == "cpu-hadamard" else case.peer
        yield from (replace(case, dtype=dtype, quick=False, peer=peer) for dtype in DTYPES[1:])

    # A server's last cache may hold the tensors above. These calls move over 500 MB.
    for dtype in DTYPES:
        rows = 4096 if dtype == "float32" else 8192
        for group, workload in (
            ("cpu-gates", Glu(rows, 22016)),
            ("cpu-gates", Glu(rows, 22016, "gelu")),
            ("cpu-hadamard", Hadamard(2 * rows, 8192, 1024)),
            ("cpu-hadamard", Hadamard(2 * rows, 14336, 14336)),
        ):
            yield Case(group, workload, dtype, peer="copy", series="beyond the cache")


def all_cases(threads: int, isa: str | None = None) -> list[Case]:
    """Every case, group by group, for a CPU that may use these threads and this instruction set."""
    cpu = [replace(case, isa=isa) for case in _cpu(threads)]
    cpu.sort(key=lambda case: list(GROUPS).index(case.group))
    narrower = [
        replace(case, group="cpu-avx2", isa="avx2", quick=False)
        for case in cpu
        if case.group == "cpu-attention" and isa == "avx512"
    ]
    gpu = (
        _gpu_attention,
        _gpu_backward,
        _gpu_serving,
        _gpu_hadamard,
        _gpu_gates_and_norms,
        _gpu_products,
        _gpu_gguf,
        _gpu_exl3,
    )
    return [*(case for cases in gpu for case in cases()), *cpu, *narrower]
