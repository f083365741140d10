"""The main job, where only the package and NumPy are installed. It is also type-checked there."""

import importlib.metadata
import importlib.util
from typing import assert_type

import numpy as np

import treadle
import treadle.compat
from treadle import reference

assert importlib.util.find_spec("torch") is None
assert "site-packages" in treadle.__file__

random = np.random.default_rng(0)
q, k, v = (random.standard_normal((1, 128, heads, 64)).astype(np.float16) for heads in (8, 2, 2))
out = treadle.attention(q, k, v, causal=True)
assert reference.attention(q, k, v, causal=True).error(out) <= 1
assert_type(treadle.explain("attention", q, k, v).kernel, str | None)

package = importlib.metadata.distribution("treadle")
assert package.version == treadle.__version__
assert "Apache License" in (package.read_text("licenses/LICENSE") or "")
assert package.metadata["Description"].startswith("# Treadle")

# A wheel's builder may take this metadata for litter.
treadle.compat.install()
assert importlib.metadata.version("flash-attn")

print(f"Treadle {treadle.__version__} runs with NumPy {np.__version__}")
