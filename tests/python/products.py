"""Seeded calls for the kernels of `matmul` and `gated_linear`, and which of them may refuse."""

import numpy as np

from harness import DTYPES, misaligned, padded, sample
from layouts import spread, transposed


def is_general(kernel):
    """Whether it serves every call."""
    return (
        kernel is None or kernel.startswith("packed") or kernel in ("cuda_tiled", "cuda_two_step")
    )


def is_specialist(kernel):
    """Whether it is a GPU kernel for a few kinds of call, which `Draw` often makes."""
    return not (is_general(kernel) or kernel == "cublaslt" or kernel.startswith("few_rows"))


def rows_for(kernel, rows):
    """`rows`, unless the kernel takes only one."""
    return 1 if kernel == "sm80_one_row" else rows


def integers(shape, dtype, seed):
    """Values from -1 to 1, in aligned rows with NaN between them."""
    values = np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32).astype(dtype)
    return padded(values, 8 + -shape[-1] % 8)


def project(x, weight):
    return x.double() @ weight.double().mT


class Draw:
    """The parts of one call. Most calls are dense and aligned, as the fast kernels need."""

    def __init__(self, seed, kernel=None):
        self._random = np.random.default_rng(seed)
        self.is_tidy = self.chance(0.7)
        rows = self.pick(
            1, 1, 2, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 270
        )
        self.rows = rows_for(kernel, rows)
        self.columns = self.pick(16, 24, 56, 64, 72, 128, 136, 264, 520)
        self.depth = self.pick(8, 64, 72, 128, 256, 520, 1024, 2056, 4096, 6152)
        if self.chance(0.3):
            self.columns += self.pick(-1, 1, 2, 4)
        if not self.is_tidy and self.chance(0.5):
            self.depth += self.pick(-7, -1, 1, 4)
        if self.rows * self.columns * self.depth > 2**25:
            self.depth = self.depth % 256 + 256

        half = self.pick("float16", "bfloat16")
        pairs = [(half, half)] * 7 + [("float32", half)] * 3 + [(half, "float32"), ("float32",) * 2]
        self.a_dtype, self.b_dtype = self.pick(*pairs)
        narrowest = min(
            self.a_dtype, self.b_dtype, key=lambda name: np.dtype(DTYPES[name]).itemsize
        )
        usual = self.a_dtype if self.a_dtype == self.b_dtype else "float32"
        self.out_dtype = self.pick(usual, usual, "float32", narrowest)
        self.precision = self.pick("exact", "exact", "tf32", "narrow")

    def pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def chance(self, share):
        return self._random.random() < share

    def values(self, shape, dtype, scale=1.0):
        return (sample(shape, seed=self._random.integers(2**31)) * scale).astype(dtype)

    def weights(self, shape):
        """Their products have a deviation of 1, where activations are far from straight."""
        return self.values(shape, self.b_dtype, self.depth**-0.5)

    def stored(self, array):
        """`array` with dense rows if the call is tidy, or else in any layout."""
        layouts = [np.asarray, np.asarray, padded]
        if not self.is_tidy:
            layouts += [misaligned, spread, *[transposed] * (array.ndim > 1)]
        return self.pick(*layouts)(array)
