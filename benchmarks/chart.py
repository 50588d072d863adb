"""The README's bar chart, as SVG."""

from __future__ import annotations

from typing import NamedTuple

WIDTH, ROW, LEFT, TOP, LONGEST = 680, 28, 120, 52, 380


class Bar(NamedTuple):
    stage: str
    ratio: float
    peer: str


def draw(bars: list[Bar]) -> str:
    unit, bottom = LONGEST / max(bar.ratio for bar in bars), TOP + ROW * len(bars)
    shapes = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" rx="8" fill="#fff"/>',
        '<text x="20" y="30" font-size="16" font-weight="600">'
        "Speed on a CPU, as a multiple of the best peer's</text>",
    ]
    for index, bar in enumerate(bars):
        top, length = TOP + ROW * index, round(unit * bar.ratio)
        shapes += [
            f'<text x="{LEFT - 10}" y="{top + 15}" text-anchor="end">{bar.stage}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="20" rx="3" fill="#2f6fde"/>',
            f'<text x="{LEFT + length + 8}" y="{top + 15}" font-weight="600">{bar.ratio:.1f}×'
            f'<tspan dx="8" font-weight="400" fill="#667">{bar.peer}</tspan></text>',
        ]
    level = round(LEFT + unit)
    shapes += [
        f'<path d="M{level} {TOP - 6}V{bottom}" stroke="#223" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{bottom + 16}" text-anchor="middle" fill="#667">the peer</text>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="14" fill="#223">\n' + "\n".join(shapes) + "\n</svg>\n"
    )
