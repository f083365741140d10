"""What a run measured, and its JSON form."""

import json
import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Limits:
    """A device's measured rates."""

    bytes_per_second: float  # of a copy, read plus written
    flops_per_second: float  # of a large matmul


@dataclass
class Device:
    type: str  # "cpu" or "cuda"
    name: str
    peers: str  # the frameworks and their versions
    limits: Limits


@dataclass
class Row:
    """One kernel on one case."""

    group: str
    name: str
    device: str
    dtype: str
    shape: dict[str, Any]  # the workload's parameters
    threads: int | None = None  # on the CPU
    isa: str | None = None  # the instruction set that both sides were held to
    kernel: str | None = None
    forced: bool = False  # whether --kernel chose it
    is_default: bool = False  # whether a call that names no kernel runs it
    series: str = ""  # the part of its group that it is averaged with
    error: float | None = None  # as a share of what the accuracy rule allows
    seconds: float | None = None
    flops: float = 0
    bytes: int = 0  # of its inputs and its output
    weights: int = 0  # that it decodes, where that is what bounds it
    peers: dict[str, float] = field(default_factory=dict)  # their seconds
    peer_failures: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    @property
    def machine(self) -> str:
        """Its key in `Results.devices`."""
        return f"{self.device} ({self.isa})" if self.isa else self.device

    @property
    def is_sound(self) -> bool:
        return self.failure is None and self.error is not None and self.error <= 1

    def is_compute_bound(self, limits: Limits) -> bool:
        return self.flops / limits.flops_per_second > self.bytes / limits.bytes_per_second

    def share(self, limits: Limits) -> float | None:
        """The time that the tighter of the two limits asks for, over the time taken."""
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return least / self.seconds if self.seconds else None

    def speedup(self, peer: str) -> float | None:
        """The peer's time over Treadle's."""
        return self.peers[peer] / self.seconds if self.seconds and peer in self.peers else None


@dataclass(frozen=True)
class Summary:
    """Some rows' speed, over a peer's or a limit."""

    mean: float  # geometric
    worst: float
    worst_row: Row
    count: int


def summarise(rows: Iterable[Row], peer: str) -> Summary | None:
    return summarise_by(rows, lambda row: row.speedup(peer))


def summarise_by(rows: Iterable[Row], ratio: Callable[[Row], float | None]) -> Summary | None:
    """Leaves out wrong answers, whose speed means nothing."""
    pairs = [(speedup, row) for row in rows if row.is_sound and (speedup := ratio(row))]
    if not pairs:
        return None
    mean = statistics.geometric_mean(speedup for speedup, _ in pairs)
    return Summary(mean, *min(pairs, key=lambda pair: pair[0]), count=len(pairs))


def peer_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in (*row.peers, *row.peer_failures)))


@dataclass
class Results:
    version: str
    command: str
    devices: dict[str, Device] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    failures: list[str] = field(default_factory=list)  # of whole devices

    def groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row)
        return groups

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Results":
        try:
            saved = json.loads(text)
            devices = {
                key: Device(**{**device, "limits": Limits(**device["limits"])})
                for key, device in saved["devices"].items()
            }
            rows = [Row(**row) for row in saved["rows"]]
            if unknown := {row.machine for row in rows} - devices.keys():
                raise ValueError(f"it does not describe {', '.join(unknown)}")
            return cls(**{**saved, "devices": devices, "rows": rows})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"not the JSON that treadle bench writes ({error})") from error
