"""A process group: moving tensors between its ranks, and making sure that they agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from treadle._errors import DTypeError, Error, InvalidValueError
from treadle._frameworks import Array

Arrival = Callable[[], Array]
"""Waits for a tensor that is on its way. On a GPU it is the current stream that waits."""


@dataclass(frozen=True)
class Ranks:
    """Every transfer is an all-to-all, which unlike a send gloo also offers for GPU tensors."""

    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, operation: str, group: Any) -> "Ranks":
        if not dist.is_available() or not dist.is_initialized():
            raise InvalidValueError(
                f"{operation}: there is no process group: start with torchrun, and call "
                "torch.distributed.init_process_group"
            )
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise InvalidValueError(f"{operation}: rank {dist.get_rank()} is not in group")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise DTypeError(
                f"{operation}: group is a {type(group).__name__}, but must be a ProcessGroup"
            )
        return cls(group, dist.get_rank(group), dist.get_world_size(group))

    def exchange(self, parts: Array) -> Arrival:
        """Starts sending parts[r] to each rank r. What arrives is stacked by its sender."""
        return self._all_to_all(parts, None, None)

    def pass_on(self, x: Array) -> Arrival:
        """Starts sending `x` to the next rank. What arrives is the previous rank's."""

        def only(rank: int) -> list[int]:
            return [len(x) if other == rank % self.size else 0 for other in range(self.size)]

        return self._all_to_all(x, only(self.rank - 1), only(self.rank + 1))

    def collect(self, x: Array) -> list[Array]:
        """Every rank's `x`."""
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), self.group)
        return parts

    def _all_to_all(
        self, x: Array, rows_in: list[int] | None, rows_out: list[int] | None
    ) -> Arrival:
        received = x.new_empty(x.shape)
        pending = [
            dist.all_to_all_single(
                received, x.contiguous(), rows_in, rows_out, self.group, async_op=True
            )
        ]

        def wait() -> Array:
            pending.pop().wait()  # dropping the work frees what was sent
            return received

        return wait

    def first_ranks(self, value: Any) -> Any:
        """Rank 0's `value`."""
        return self._everyones(value)[0]

    @contextmanager
    def agreement(self, operation: str) -> Iterator[dict[str, Any]]:
        """Raises on every rank if the body raises on any, or if their facts differ.

        The body fills the dict that it is given with plain values, under names for the message.
        """
        facts: dict[str, Any] = {"the operation": operation}
        try:
            yield facts
        except Exception as error:  # whatever it is, the others must not wait for this rank
            self._everyones((type(error) if isinstance(error, Error) else Error, str(error)))
            raise

        reports = self._everyones(facts)
        for rank, report in enumerate(reports):
            if isinstance(report, tuple):
                kind, message = report
                raise kind(f"{operation}: the call failed on rank {rank}: {message}")
        for name, first in reports[0].items():
            for rank, report in enumerate(reports):
                if report[name] != first:
                    raise InvalidValueError(
                        f"{operation}: the ranks disagree on {name}, which is {first} on rank 0 "
                        f"and {report[name]} on rank {rank}"
                    )

    def _everyones(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values


def require_tensor(operation: str, name: str, x: object) -> None:
    if not isinstance(x, torch.Tensor):
        raise DTypeError(f"{operation}: {name} is a {type(x).__name__}, but must be a torch.Tensor")


def describe(x: Array | None) -> str | None:
    """What the ranks must share of a tensor."""
    if x is None:
        return None
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} ({x.device.type})"
