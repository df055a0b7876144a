"""The README's chart."""

from html import escape

_STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 }
.figure { font-size: 12px; fill: #59636e } .ratio { font-weight: 600 }
.ours { fill: #0969da } .peer { fill: #afb8c1 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .figure { fill: #9198a1 } .ours { fill: #4493f8 } .peer { fill: #59636e }
}
"""
_BAR, _ROW = 420, 62


def draw(rows):
    """Each row is a title, the peer's name, its cost, Olane's cost and their unit."""
    parts = []
    for number, (title, peer, theirs, ours, unit) in enumerate(rows):
        top = 18 + number * _ROW
        ratio = f'<tspan class="ratio">{theirs / ours:.1f}&#215;</tspan>'
        parts.append(f'<text y="{top}">{escape(title)}: {ratio}</text>')
        for offset, (kind, name, cost) in enumerate(
            (("ours", "Olane", ours), ("peer", peer, theirs))
        ):
            width, y = _BAR * cost / max(theirs, ours), top + 7 + offset * 16
            figure = f"{cost:,.0f}" if cost >= 100 else f"{cost:.2g}"
            parts.append(f'<rect class="{kind}" y="{y}" width="{width:.1f}" height="12" rx="2"/>')
            place = f'x="{width + 6:.1f}" y="{y + 10}"'
            parts.append(f'<text class="figure" {place}>{name} {figure} {unit}</text>')
    size = f'width="{_BAR + 150}" height="{len(rows) * _ROW}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_STYLE}</style>',
            *parts,
            "</svg>\n",
        ]
    )
