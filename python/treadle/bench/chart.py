"""Attention against its peers, as an SVG bar chart.

It has no background, and only middle tones, so that it reads on light and dark pages alike.
"""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

from treadle.bench.results import Results, Row, peer_names, summarise
from treadle.bench.tables import flops_unit

_CHARTED_GROUPS = ("gpu-grid", "cpu-attention")  # the first that has results is drawn

_INK = "#747e8b"
_COLOURS = ("#e2640f", "#4a8fd4", "#98a2ae")  # Treadle's, then the peers'
_FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"

_WIDTH = 900
_MARGIN = 16
_HEADER = 78
_GUTTER = 28
_PANEL_HEIGHT = 196
_PANEL_TITLE = 40  # above the tallest bar
_PANEL_LABELS = 36  # below the axis


def _text(x: float, y: float, words: str, size: float, **attributes: str) -> str:
    extra = "".join(f' {key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}"{extra}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} rx="1.5" fill="{colour}"/>'


def _rates(row: Row, peers: list[str]) -> list[float | None]:
    """Treadle's and then each peer's, in the device's unit."""
    scale, _ = flops_unit(row.device)
    times = [row.seconds, *(row.peers.get(peer) for peer in peers)]
    return [row.flops / seconds / scale if seconds else None for seconds in times]


@dataclass(frozen=True)
class _Panel:
    """Bars for one head size, mask and dtype, in a cluster for each sequence length."""

    rows: list[Row]
    left: float
    top: float
    width: float

    def draw(self, peers: list[str], highest: float) -> list[str]:
        shape, axis = self.rows[0].shape, self.top + _PANEL_HEIGHT - _PANEL_LABELS
        mask = "causal" if shape["causal"] else "full"
        title = f"Head size {shape['head_dim']}, {mask}, {self.rows[0].dtype}"
        parts = [_text(self.left, self.top + 14, title, 13, font_weight="600")]

        cluster = self.width / len(self.rows)
        pitch = min(34.0, 0.86 * cluster / (1 + len(peers)))
        for index, row in enumerate(self.rows):
            centre = self.left + (index + 0.5) * cluster
            for series, rate in enumerate(_rates(row, peers)):
                if rate is None:
                    continue
                middle = centre + (series - len(peers) / 2) * pitch
                height = rate / highest * (_PANEL_HEIGHT - _PANEL_TITLE - _PANEL_LABELS)
                colour = _COLOURS[series]
                style = {"fill": colour, "font_weight": "700"} if series == 0 else {}
                parts += [
                    _box(middle - pitch / 2 + 1, axis - height, pitch - 2, height, colour),
                    _text(
                        middle, axis - height - 4, f"{rate:.0f}", 11, text_anchor="middle", **style
                    ),
                ]
            tokens = f"{row.shape['tokens'] / 1024:g}k tokens"
            parts.append(_text(centre, axis + 16, tokens, 12, text_anchor="middle"))
        return [*parts, _box(self.left, axis, self.width, 1, _INK)]


def _header(results: Results, rows: list[Row], peers: list[str]) -> list[str]:
    device = results.devices[rows[0].machine]
    title = f"Attention forward, {flops_unit(rows[0].device)[1]} (higher is better)"
    means = [f"{s.mean:.2f}\N{MULTIPLICATION SIGN} {p}" for p in peers if (s := summarise(rows, p))]
    subtitle = f"{device.name}. Geometric mean: {', '.join(means)}." if means else device.name
    parts = [_text(_MARGIN, 28, title, 18, font_weight="700"), _text(_MARGIN, 50, subtitle, 13)]
    names = ["Treadle", *peers]
    for series, name in enumerate(names):
        x = _WIDTH - _MARGIN - 88 * (len(names) - series) + 12
        parts += [_box(x, 17, 12, 12, _COLOURS[series]), _text(x + 18, 28, name, 13)]
    return parts


def draw(results: Results) -> str:
    """The chart of a run. Wrong answers are left out, and of several kernels all but the first."""
    groups = results.groups()
    sound = ([row for row in groups.get(name, []) if row.is_sound] for name in _CHARTED_GROUPS)
    firsts: dict[tuple[str, str], Row] = {}
    for row in next(filter(None, sound), []):
        firsts.setdefault((row.name, row.dtype), row)
    rows = list(firsts.values())
    if not rows:
        raise ValueError(f"a chart needs results from {' or '.join(_CHARTED_GROUPS)}")
    peers = peer_names(rows)[: len(_COLOURS) - 1]
    highest = max(rate for row in rows for rate in _rates(row, peers) if rate)

    panels: dict[tuple[bool, int, str], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.shape["causal"]):
        panels.setdefault((row.shape["causal"], row.shape["head_dim"], row.dtype), []).append(row)
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    width = (_WIDTH - 2 * _MARGIN - (columns - 1) * _GUTTER) / columns
    height = _HEADER + math.ceil(len(panels) / columns) * _PANEL_HEIGHT

    parts = _header(results, rows, peers)
    for index, members in enumerate(panels.values()):
        down, across = divmod(index, columns)
        left, top = _MARGIN + across * (width + _GUTTER), _HEADER + down * _PANEL_HEIGHT
        parts += _Panel(members, left, top, width).draw(peers, highest)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" font-family="{_FONT}" fill="{_INK}">'
    )
    return "\n".join([opening, "<title>Attention against its peers</title>", *parts, "</svg>\n"])
