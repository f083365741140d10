"""Which tokens of a sequence each rank holds."""

from dataclasses import dataclass
from typing import Any

import torch

from treadle._errors import AxisError, InvalidValueError, UnsupportedError
from treadle._frameworks import Array
from treadle.distributed._ranks import Ranks, describe, require_tensor

_SPANS_OF_A_SHARD = {"contiguous": 1, "zigzag": 2}


@dataclass(frozen=True)
class Span:
    """Tokens that follow each other both in a shard and in the whole sequence."""

    row: int  # of the first, in the shard
    position: int  # of the first, in the sequence
    length: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)


@dataclass(frozen=True)
class Layout:
    """In "zigzag" the sequence has 2P spans, and rank r holds the rth from each end."""

    name: str
    ranks: int

    @classmethod
    def of(cls, operation: str, name: str, ranks: Ranks) -> "Layout":
        if not isinstance(name, str) or name not in _SPANS_OF_A_SHARD:
            raise InvalidValueError(
                f"{operation}: layout is {name!r}, but must be 'contiguous' or 'zigzag'"
            )
        return cls(name, ranks.size)

    def require_whole_spans(self, operation: str, name: str, tokens: int, shards: int = 1) -> None:
        if tokens % (count := shards * _SPANS_OF_A_SHARD[self.name]):
            raise InvalidValueError(
                f"{operation}: {name} has {tokens} tokens, but the {self.name} layout needs a "
                f"multiple of {count}"
            )

    def spans(self, rank: int, tokens: int) -> list[Span]:
        """Of a rank's shard of so many tokens."""
        if self.name == "contiguous":
            return [Span(0, rank * tokens, tokens)]
        half = tokens // 2
        return [Span(0, rank * half, half), Span(half, (2 * self.ranks - 1 - rank) * half, half)]

    def shard(self, whole: Array, dim: int, rank: int, out: Array | None = None) -> Array:
        spans = self.spans(rank, whole.shape[dim] // self.ranks)
        return torch.cat([whole.narrow(dim, s.position, s.length) for s in spans], dim, out=out)

    def joined(self, shards: list[Array], dim: int) -> Array:
        pieces = [
            (span.position, shard.narrow(dim, span.row, span.length))
            for rank, shard in enumerate(shards)
            for span in self.spans(rank, shard.shape[dim])
        ]
        return torch.cat([piece for _, piece in sorted(pieces, key=lambda pair: pair[0])], dim)


def _tokens_of(operation: str, x: Array, dim: int) -> int:
    require_tensor(operation, "x", x)
    if not -x.ndim <= dim < x.ndim:
        raise AxisError(f"{operation}: dim is {dim}, but x has {x.ndim} axes")
    return int(x.shape[dim])


def shard(x: Array, group: Any = None, *, layout: str = "contiguous", dim: int = 1) -> Array:
    """A copy of this rank's tokens of `x`, which has the whole sequence along `dim`.

    Nothing is communicated. Shard the positions and the labels as the tokens are.
    """
    name = "distributed.shard"
    ranks = Ranks.of(name, group)
    order = Layout.of(name, layout, ranks)
    order.require_whole_spans(name, "x", _tokens_of(name, x, dim), ranks.size)
    return order.shard(x, dim, ranks.rank)


def gather(x: Array, group: Any = None, *, layout: str = "contiguous", dim: int = 1) -> Array:
    """The whole sequence, on every rank, from each rank's shard `x`. It has no gradient."""
    name = "distributed.gather"
    ranks = Ranks.of(name, group)
    with ranks.agreement(name) as facts:
        order = Layout.of(name, layout, ranks)
        order.require_whole_spans(name, "x", _tokens_of(name, x, dim))
        if x.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name}: x requires a gradient, which is not offered: detach it, and compute "
                "the loss on the shard"
            )
        facts.update(x=describe(x), layout=layout, dim=dim % x.ndim)
    return order.joined(ranks.collect(x), dim)
