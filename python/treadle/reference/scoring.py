"""From queries and keys to attention's weights, with every option as its definition reads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .accuracy import Rounding
from .arrays import Array, by_groups, float64, moved, namespace, to_numpy

_WORD = 0xFFFFFFFF


def philox(counter: list[Array], key: int) -> list[Array]:
    """Philox4x32 with 7 rounds, on four arrays of 32-bit words that broadcast together."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    word, shift = np.uint64(_WORD), np.uint64(32)
    for turn in range(7):
        low_key = np.uint64((key + turn * 0x9E3779B9) & _WORD)
        high_key = np.uint64(((key >> 32) + turn * 0xBB67AE85) & _WORD)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (
            right >> shift ^ b ^ low_key,
            right & word,
            left >> shift ^ d ^ high_key,
            left & word,
        )
    return [a, b, c, d]


def dropout_keeps(
    rate: float, seed: int, sequences: Array, heads: int, queries: Array, keys: Array
) -> Array:
    """bool [sequences, heads, queries, keys], for NumPy arrays of absolute positions."""
    blocks, places = np.unique(keys // 32 * 4 + keys % 8 // 2, return_inverse=True)
    counter = [
        queries[:, None],
        blocks,
        np.arange(heads)[:, None, None],
        sequences[:, None, None, None],
    ]
    words = np.stack(philox(counter, seed), -1).astype("<u4")
    draws = words.view("<u2")[..., places, keys % 32 // 8 * 2 + keys % 2]
    return draws >= min(max(math.floor(rate * 65536 + 0.5), 1), 65535)


@dataclass(frozen=True)
class Part:
    """Some scores of sequences that have the same lengths. The arrays are NumPy's, of indices."""

    sequences: Array
    queries: Array
    keys: Array
    query_count: int
    key_count: int


@dataclass(frozen=True)
class Scoring:
    """The options of `treadle.attention` that decide the weights."""

    scale: float | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    softcap: float | None = None
    alibi_slopes: Array = None
    sinks: Array = None
    bias: Array = None
    mask: Array = None
    block_mask: Array = None
    block_size: tuple[int, int] = (128, 128)
    dropout: float = 0.0
    seed: Any = None
    q_offset: int = 0
    k_offset: int = 0

    def weights(self, q: Array, k: Array, part: Part, step: Rounding) -> tuple[Array, Array]:
        """(weights after dropout, lse), for a part's float64 q and k as [B, heads, tokens, D]."""
        xp = namespace(q)
        scores = self._scores(q, k, part, step)
        sinks = -math.inf if self.sinks is None else _per_head(self.sinks, part, q)
        sinks = xp.zeros_like(q[..., :1]) + sinks
        scores = xp.concatenate([scores, sinks], -1)

        top = xp.amax(scores, -1)
        top = xp.where(top == -math.inf, 0.0, top)
        weights = xp.exp(scores - top[..., None])
        total = weights.sum(-1)
        weights = step(weights[..., :-1] / xp.where(total == 0, 1.0, total)[..., None])
        if self.dropout:
            seed = self.seed if isinstance(self.seed, int) else to_numpy(self.seed).item()
            positions = part.queries + self.q_offset, part.keys + self.k_offset
            keeps = dropout_keeps(self.dropout, seed, part.sequences, q.shape[1], *positions)
            weights = step(weights * moved(keeps, q) / (1 - self.dropout))
        return weights, top + xp.log(total)

    def _scores(self, q: Array, k: Array, part: Part, step: Rounding) -> Array:
        xp = namespace(q)
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = step(step(by_groups(q, k.swapaxes(-1, -2))) * scale)
        if self.softcap:
            scores = step(self.softcap * xp.tanh(scores / self.softcap))

        shift = {"bottom_right": part.key_count - part.query_count, "top_left": 0}[self.align]
        diagonal = part.queries + self.q_offset + shift
        ahead = moved(part.keys + self.k_offset, q) - moved(diagonal, q)[:, None]
        if self.alibi_slopes is not None:
            scores = step(scores - _per_head(self.alibi_slopes, part, q) * abs(ahead))

        left, right = self.window or (None, None)
        hidden = [ahead > 0] if self.causal else []
        if left is not None:
            hidden.append(ahead < -left)
        if right is not None:
            hidden.append(ahead > right)
        if self.bias is not None:
            bias = _per_score(self.bias, part, q)
            scores = step(scores + bias)
            hidden.append(bias == -math.inf)
        if self.mask is not None:
            hidden.append(_per_score(self.mask, part, q) == 0)
        if self.block_mask is not None:
            hidden.append(_per_score(self.block_mask, part, q, self.block_size) == 0)
        for hides in hidden:
            scores = xp.where(hides, -math.inf, scores)
        return scores


def _per_score(x: Array, part: Part, like: Array, block: tuple[int, int] = (1, 1)) -> Array:
    """What a part needs of an array that broadcasts to [B, H, Sq, Sk], in float64."""
    x = x[(None,) * (4 - x.ndim)]
    wanted = {0: part.sequences, 2: part.queries // block[0], 3: part.keys // block[1]}
    for axis, indices in wanted.items():
        if x.shape[axis] != 1:
            x = x[(*[slice(None)] * axis, moved(indices, x))]
    return float64(x, like)


def _per_head(x: Array, part: Part, like: Array) -> Array:
    """Likewise, of one that broadcasts to [B, H]."""
    return _per_score(x[..., None, None], part, like)
