"""Results as tables, for a terminal or in Markdown."""

from treadle.bench.cases import GROUPS
from treadle.bench.results import (
    Device,
    Limits,
    Results,
    Row,
    Summary,
    peer_names,
    summarise,
    summarise_by,
)

_TEXT_COLUMNS = 3  # these align left, and the figures after them right
_STREAMED_BYTES = 1 << 25  # a case with fewer says more about launches and caches than memory

_LEGEND = (
    "error: against float64, as a share of what the accuracy rule allows.\n"
    "limit: share of the measured copy or matmul rate.  vs: the peer's time over Treadle's."
)


def _three_digits(value: float) -> str:
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def format_seconds(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms")
    return f"{_three_digits(seconds * scale)} {unit}"


def flops_unit(device: str) -> tuple[float, str]:
    return (1e9, "GFLOP/s") if device == "cpu" else (1e12, "TFLOP/s")


def _format_flops(per_second: float, device: str) -> str:
    scale, unit = flops_unit(device)
    return f"{_three_digits(per_second / scale)} {unit}"


def _weights_unit(device: str) -> tuple[float, str]:
    return (1e9, "e9") if device == "cpu" else (1e12, "e12")


def _format_bytes(per_second: float) -> str:
    return f"{_three_digits(per_second / 1e9)} GB/s"


def describe_device(device: Device) -> str:
    copy = _format_bytes(device.limits.bytes_per_second)
    matmul = _format_flops(device.limits.flops_per_second, device.type)
    return f"{device.name}: copy {copy}, matmul {matmul}. Peers: {device.peers}."


def _cells(row: Row, limits: Limits, peers: list[str]) -> list[str]:
    mark = " *" if row.forced and row.is_default else ""
    cells = [row.name, row.dtype, (row.kernel or "-") + mark]
    if row.seconds is None or row.error is None:
        return [*cells, "FAILED", *["-"] * (3 + len(peers))]
    if row.weights:
        scale, unit = _weights_unit(row.device)
        rate = f"{_three_digits(row.weights / row.seconds / scale)}{unit} weights/s"
    elif row.is_compute_bound(limits):
        rate = _format_flops(row.flops / row.seconds, row.device)
    else:
        rate = _format_bytes(row.bytes / row.seconds)
    error = f"{row.error:.2f}" if row.is_sound else f"WRONG {row.error:.3g}"
    cells += [error, format_seconds(row.seconds), rate, f"{row.share(limits):.0%}"]
    return cells + [f"{ratio:.2f}x" if (ratio := row.speedup(peer)) else "-" for peer in peers]


def _scaling(rows: list[Row], peers: list[str]) -> list[str]:
    first, last = rows[0], rows[-1]
    if first is last or not first.seconds or not last.seconds:
        return []
    gains = {"Treadle": first.seconds / last.seconds}
    gains |= {
        p: first.peers[p] / last.peers[p] for p in peers if p in {*first.peers} & {*last.peers}
    }
    listed = ", ".join(f"{name} {gain:.1f}x" for name, gain in gains.items())
    return [f"from {first.threads} to {last.threads} threads: {listed}"]


def _by_series(rows: list[Row]) -> dict[str, list[Row]]:
    """The rows that are averaged together. On a CPU, a peer's speed differs widely with the dtype.

    Where --kernel chose the rows, each kernel has its own series, after those of the defaults.
    """
    labelled = [("default", row) for row in rows if row.forced and row.is_default]
    labelled += [(row.kernel or "" if row.forced else "", row) for row in rows]
    series: dict[str, list[Row]] = {}
    for kernel, row in labelled:
        part = f"{row.series}:" if row.series else row.device == "cpu" and row.dtype
        series.setdefault("".join(f"{word} " for word in (kernel, part) if word), []).append(row)
    return series


def _format_summary(summary: Summary, rows: list[Row], unit: str) -> str:
    """Also counts the rows that were left out for a failure or a wrong answer."""
    worst = summary.worst_row
    where = f"{worst.name}, {worst.dtype}" if len({r.dtype for r in rows}) > 1 else worst.name
    text = f"{summary.worst:.2f}{unit} ({where})"
    if summary.count > 1:
        text = f"geometric mean {summary.mean:.2f}{unit} over {summary.count}, worst {text}"
    unsound = sum(not row.is_sound for row in rows)
    return f"{text}; {unsound} failed or wrong" if unsound else text


def _summaries(rows: list[Row], limits: Limits, peers: list[str]) -> list[str]:
    """Of one series. One that has a name is summarised even if it is a single case."""
    is_named = bool(rows[0].series)
    lines = _scaling(rows, peers) if rows[0].group == "cpu-scaling" else []
    for peer in peers:
        if (summary := summarise(rows, peer)) and (is_named or summary.count > 1):
            lines.append(f"vs {peer}: {_format_summary(summary, rows, 'x')}")
    scale, unit = _weights_unit(rows[0].device)
    if summary := summarise_by(rows, lambda row: row.seconds and row.weights / row.seconds / scale):
        lines.append(f"weights a second: {_format_summary(summary, rows, unit)}")
    is_streamed = all(row.bytes >= _STREAMED_BYTES for row in rows if row.is_sound)
    if is_named and is_streamed and any(row.peers.keys() & {"copy", "read"} for row in rows):
        summary = summarise_by(rows, lambda row: row.share(limits))
        lines += [f"of the limit: {_format_summary(summary, rows, '')}"] if summary else []
    return lines


def _remarks(rows: list[Row], limits: Limits, peers: list[str]) -> list[str]:
    """Means and worst cases, for each series; then the failures."""
    remarks = []
    for series, own in _by_series(rows).items():
        remarks += [series + line for line in _summaries(own, limits, peers)]
    for row in rows:
        failures = {row.kernel or "Treadle": row.failure, **row.peer_failures}
        remarks += [f"{who} failed on {row.name}: {why}" for who, why in failures.items() if why]
    return list(dict.fromkeys(remarks))


def group_table(rows: list[Row], limits: Limits, *, markdown: bool = False) -> str:
    """One group's heading, rows and summary."""
    group, peers = rows[0].group, peer_names(rows)
    header = ["case", "dtype", "kernel", "error", "time", "rate", "limit"]
    lines = [header + [f"vs {peer}" for peer in peers], *(_cells(r, limits, peers) for r in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [
        [
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ]
        for line in lines
    ]
    title, remarks = f"{group}: {GROUPS.get(group, '')}", _remarks(rows, limits, peers)

    if not markdown:
        lines.insert(1, ["-" * width for width in widths])
        return "\n  ".join([title, *("  ".join(line) for line in lines), *remarks])
    lines.insert(1, ["-" * (w - 1) + "-:"[i >= _TEXT_COLUMNS] for i, w in enumerate(widths)])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    bullets = "\n".join(f"- {remark}" for remark in remarks)
    return f"### {title}\n\n{table}\n\n{bullets}".rstrip()


def footer(results: Results) -> str:
    return "\n\n".join([_LEGEND, *results.notes, *results.failures])


def report(results: Results, *, markdown: bool = False) -> str:
    """A whole run."""
    groups = results.groups().values()
    parts = [f"Treadle {results.version}: `{results.command}`"]
    for key, device in results.devices.items():
        own = [rows for rows in groups if rows[0].machine == key]
        parts += [describe_device(device)] if own else []
        parts += [group_table(rows, device.limits, markdown=markdown) for rows in own]
    return "\n\n".join([*parts, footer(results)])
