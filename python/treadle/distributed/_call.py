"""A checked call, as the methods take it."""

from dataclasses import dataclass
from typing import Any

from treadle._frameworks import Array
from treadle.distributed._layouts import Layout
from treadle.distributed._ranks import Ranks


@dataclass(frozen=True)
class Call:
    """A method has two functions, in which q, k, v, out, lse and their gradients are shards:

    forward(call, q, k, v, sinks) -> (out, lse, saved)
    backward(call, d_out, d_lse, sinks, *saved) -> (dq, dk, dv, d_sinks)

    `sinks` and `alibi_slopes` have every head. lse and d_lse may be None without `return_lse`.
    """

    ranks: Ranks
    layout: Layout
    kv_heads: int
    return_lse: bool
    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    alibi_slopes: Array | None
    dropout: float
    seed: int | None
    deterministic: bool

    @property
    def options(self) -> dict[str, Any]:
        """For `treadle.attention` and `treadle.attention_backward`."""
        own = "ranks", "layout", "kv_heads", "return_lse"
        return {name: value for name, value in vars(self).items() if name not in own}
