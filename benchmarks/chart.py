"""A result's standings as bars, in SVG."""

from xml.sax.saxutils import escape

from benchmarks.report import Result

_LABELS, _BARS, _VALUES, _ROW = 215, 190, 115, 24
_OURS, _OTHERS = "#d9480f", "#868e96"


def chart(result: Result) -> str:
    """One panel for each charted measure, each from zero."""
    width, height = _LABELS + len(result.charted) * (_BARS + _VALUES), _ROW * (len(result.standings) + 2)
    shapes = [f'<rect width="{width}" height="{height}" rx="6" fill="white"/>']
    for row, who in enumerate(result.standings, 2):
        shapes.append(f'<text x="{_LABELS - 10}" y="{row * _ROW}" text-anchor="end">{escape(who)}</text>')
    for panel, measure in enumerate(result.charted):
        left = _LABELS + panel * (_BARS + _VALUES)
        most = max(figures[measure].value for figures in result.standings.values() if measure in figures) or 1
        shapes.append(f'<text x="{left}" y="{_ROW}" font-weight="bold">{escape(measure)}</text>')
        for row, (who, figures) in enumerate(result.standings.items(), 2):
            if figure := figures.get(measure):
                length, colour = round(_BARS * figure.value / most), _OURS if who.startswith("Stoker") else _OTHERS
                shapes.append(f'<rect x="{left}" y="{row * _ROW - 13}" width="{length}" height="17" fill="{colour}"/>')
                shapes.append(f'<text x="{left + length + 6}" y="{row * _ROW}">{escape(str(figure))}</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    return "\n".join([f'<svg {frame} font-family="sans-serif" font-size="13" fill="#212529">', *shapes, "</svg>\n"])
