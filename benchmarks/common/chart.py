"""Draws a bar chart of speed-ups, as SVG that is legible on a light or a dark page."""

from collections.abc import Mapping
from math import log2
from xml.sax.saxutils import escape

_LEFT, _TOP, _ROW, _DOUBLING, _WIDTH = 200, 48, 18, 90, 760
_TICKS = (1, 2, 4, 8, 16, 32)
_STYLE = (
    "text{font:12px sans-serif;fill:#222}line{stroke:#ccc}"
    ".int{fill:#1f6fb2}.float{fill:#d9822b}.title{font-weight:bold;font-size:13px}"
)


def speed_chart(title: str, ratios: Mapping[str, float], floats: set[str]) -> str:
    """Returns the SVG. The scale is logarithmic, and each bar starts at a ratio of 1."""

    def x_of(ratio: float) -> float:
        return _LEFT + _DOUBLING * log2(ratio)

    bottom = _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 8}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" fill="white"/>',
        f'<text class="title" x="8" y="18">{escape(title)}</text>',
    ]
    for tick in _TICKS:
        x = x_of(tick)
        parts.append(f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{_TOP - 4}" y2="{bottom}"/>')
        parts.append(f'<text x="{x:.0f}" y="{_TOP - 9}" text-anchor="middle">{tick}×</text>')
    for number, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: item[1])):
        y, (left, right) = _TOP + _ROW * number, sorted((x_of(1), x_of(ratio)))
        kind, size = "float" if name in floats else "int", f'width="{right - left:.1f}" height="13"'
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
            f'<rect class="{kind}" x="{left:.1f}" y="{y}" {size}/>',
            f'<text x="{right + 5:.1f}" y="{y + 11}">{ratio:.2f}×</text>',
        ]
    for number, (kind, label) in enumerate((("int", "quantized"), ("float", "float"))):
        y = _TOP + _ROW * (number + 1)
        parts.append(f'<rect class="{kind}" x="{_WIDTH - 100}" y="{y}" width="13" height="13"/>')
        parts.append(f'<text x="{_WIDTH - 82}" y="{y + 11}">{label}</text>')
    return "\n".join([*parts, "</svg>", ""])
